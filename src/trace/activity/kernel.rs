//! A kernel's names and launch settings, as the args that Perfetto's UI reads.

use std::hash::BuildHasher;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use wildmatch::WildMatch;

use super::name::significant_part;
use super::{Arg, Name, NameCache, SharedArgs, name_from_bytes};

/// This arg has a kernel's whole name. Its slice shows only a short form.
pub const FULL_NAME: &str = "kernel_demangled_name";

/// The dimensions and resources that a kernel was launched with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchConfig {
    /// The size of the grid, in blocks and not in threads.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub registers_per_thread: Option<u32>,
    pub static_shared_bytes: Option<u32>,
    pub dynamic_shared_bytes: Option<u32>,
}

impl LaunchConfig {
    /// Converts the dimensions of a vendor that counts the grid in threads.
    pub fn from_threads(threads: [u32; 3], block: [u32; 3]) -> Self {
        let grid = [0, 1, 2].map(|axis| threads[axis].div_ceil(block[axis].max(1)));
        Self { grid, block, ..Self::default() }
    }

    pub fn blocks(&self) -> u64 {
        volume(self.grid)
    }

    pub fn threads_per_block(&self) -> u64 {
        volume(self.block)
    }

    pub fn append_args(&self, args: &mut Vec<Arg>) {
        for (name, sizes) in [("grid_size", self.grid), ("workgroup_size", self.block)] {
            for (axis, size) in ["x", "y", "z"].into_iter().zip(sizes) {
                args.push(Arg::new(&format!("launch.{name}.{axis}"), size));
            }
            args.push(Arg::new(name, volume(sizes)));
        }
        args.push(Arg::new("thread_count", self.blocks().saturating_mul(self.threads_per_block())));
        let resources = [
            ("registers_per_thread", self.registers_per_thread),
            ("shared_mem_static", self.static_shared_bytes),
            ("shared_mem_dynamic", self.dynamic_shared_bytes),
        ];
        args.extend(resources.into_iter().filter_map(|(name, value)| Some(Arg::new(name, value?))));
    }
}

fn volume(sizes: [u32; 3]) -> u64 {
    sizes.into_iter().fold(1, |product, size| product.saturating_mul(size.into()))
}

/// A kernel's name and the args that are the same each time that it is launched the same way.
#[derive(Clone)]
pub struct Kernel {
    pub name: Name,
    pub args: SharedArgs,
}

impl Kernel {
    pub fn new(
        symbol: Name,
        name: Name,
        launch: Option<LaunchConfig>,
        more_args: impl FnOnce(&mut Vec<Arg>),
    ) -> Self {
        let mut args = vec![Arg::new("kernel_name", symbol), Arg::new(FULL_NAME, name.clone())];
        if let Some(launch) = launch {
            launch.append_args(&mut args);
        }
        more_args(&mut args);
        Self { name, args: args.into() }
    }
}

/// Demangles each symbol once and builds each launch's args once.
#[derive(Default)]
pub struct KernelCache {
    /// Each symbol as a name, and its demangled form.
    names: NameCache<(Name, Name)>,
    kernels: HashTable<CachedKernel>,
    bytes: usize,
}

struct CachedKernel {
    key: (Box<[u8]>, Option<LaunchConfig>, u64),
    kernel: Kernel,
}

type KernelKey<'a> = (&'a [u8], Option<LaunchConfig>, u64);

impl KernelCache {
    const BUDGET: usize = 4 << 20;
    const BYTES_PER_ARG: usize = 80;

    /// Returns the kernel for a symbol and a launch. `more_args` must give the same args whenever
    /// `variant` is the same.
    #[inline]
    pub fn get(
        &mut self,
        symbol: &[u8],
        launch: Option<LaunchConfig>,
        variant: u64,
        more_args: impl FnOnce(&mut Vec<Arg>),
    ) -> Kernel {
        let key = (significant_part(symbol), launch, variant);
        match self.kernels.find(hash(key), |cached| cached.key() == key) {
            Some(cached) => cached.kernel.clone(),
            None => self.insert(key, more_args),
        }
    }

    #[cold]
    fn insert(&mut self, key: KernelKey<'_>, more_args: impl FnOnce(&mut Vec<Arg>)) -> Kernel {
        let (bytes, launch, variant) = key;
        let (symbol, name) = self.names.get_or_make(bytes, |bytes| {
            let symbol = name_from_bytes(if bytes.is_empty() { b"(unnamed)" } else { bytes });
            (symbol.clone(), demangle(&symbol).unwrap_or(symbol))
        });
        if self.bytes > Self::BUDGET {
            self.kernels.clear();
            self.bytes = 0;
        }
        self.bytes += bytes.len() + symbol.len() + name.len();
        let kernel = Kernel::new(symbol, name, launch, more_args);
        self.bytes += kernel.args.len() * Self::BYTES_PER_ARG;
        let cached = CachedKernel { key: (bytes.into(), launch, variant), kernel: kernel.clone() };
        self.kernels.insert_unique(hash(key), cached, |cached| hash(cached.key()));
        kernel
    }
}

impl CachedKernel {
    #[inline]
    fn key(&self) -> KernelKey<'_> {
        (&self.key.0, self.key.1, self.key.2)
    }
}

/// Hashes a key, but leaves out what seldom differs between launches of one kernel with one grid.
#[inline]
fn hash((symbol, launch, variant): KernelKey<'_>) -> u64 {
    let LaunchConfig { grid: [x, y, z], dynamic_shared_bytes, .. } = launch.unwrap_or_default();
    FxBuildHasher.hash_one((symbol, x, y, z, dynamic_shared_bytes, variant))
}

/// Patterns with which the user has picked out kernels by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelPatterns(Vec<WildMatch>);

impl KernelPatterns {
    /// Adds parts of names, separated by commas. They may have `*` and `?`.
    pub fn add(&mut self, list: &str) -> Result<(), &'static str> {
        if list.split(',').any(str::is_empty) {
            return Err("write parts of kernels' names, as in my_allreduce,moe::*dispatch");
        }
        self.0.extend(list.split(',').map(|part| WildMatch::new(&format!("*{part}*"))));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(name))
    }
}

/// Returns the readable form of a C++ symbol, or `None` if `symbol` is not one.
pub fn demangle(symbol: &str) -> Option<Name> {
    demangle_with(symbol, DemangleOptions::new())
}

/// Does what [`demangle`] does, and leaves out the function's parameters and its return type.
pub fn demangle_function(symbol: &str) -> Option<Name> {
    demangle_with(symbol, DemangleOptions::new().no_params().no_return_type())
}

fn demangle_with(symbol: &str, options: DemangleOptions) -> Option<Name> {
    // This is deep enough for PyTorch's nested lambdas, and shallow enough for the stack of a
    // vendor's thread.
    const DEPTH: u32 = 192;
    // Without the prefix, a kernel named `f` would come out as `float`.
    if !symbol.starts_with("_Z") {
        return None;
    }
    let parsed = Symbol::new_with_options(symbol, &ParseOptions::default().recursion_limit(DEPTH));
    let text = parsed.ok()?.demangle_with_options(&options.recursion_limit(DEPTH));
    Some(name_from_bytes(text.ok()?.as_bytes()))
}
