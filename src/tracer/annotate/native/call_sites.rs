//! One thread's cache of what lies at each return address: its module, and its unwind rule.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, path};

use rustc_hash::FxHashMap;

use super::loader::{Fingerprint, Loader};
use super::rule::UnwindRule;
use crate::os::loaded_object::{self, LoadedObject};
use crate::trace::activity::{CodeAddress, Module, name_from_bytes};

/// The cache starts over when it holds this many call sites, which take under 1 MiB.
const MAX_CALL_SITES: usize = 8 << 10;
/// The file names of our library and of the vendors' tracing libraries start so.
const TRACING_LIBRARIES: [&str; 3] = ["libgpufetto", "libcupti", "librocprofiler"];

/// A module in the cache has been unloaded.
pub struct Unloaded;

/// What a module has to do with tracing.
#[derive(Clone, Copy)]
pub struct ModuleKind {
    /// This is true of the program itself, if it was linked with us.
    pub holds_this_code: bool,
    /// Whether the module is in a stack only because the program is being traced.
    pub is_tracer: bool,
}

#[derive(Default)]
pub struct CallSites {
    sites: Vec<CallSite>,
    /// The values are indexes into `sites`.
    by_return_address: FxHashMap<usize, u32>,
    modules: Vec<KnownModule>,
    /// The index of the site that the current walk has come to.
    current: Option<u32>,
    /// The number of the current walk.
    walk: u64,
    /// The loader's count of unloads when the cache was empty.
    unloads: u64,
}

struct CallSite {
    return_address: usize,
    rule: UnwindRule,
    /// This is an index into `modules`, or `None` for an address that is in no module.
    module: Option<u32>,
    /// The site that followed this one in the latest walk through it. Most functions have one
    /// caller, and checking that one is several times as fast as a look-up by hash.
    likely_caller: u32,
}

struct KnownModule {
    module: Arc<Module>,
    base: usize,
    kind: ModuleKind,
    /// This is `None` if the module need not be checked, or cannot be.
    fingerprint: Option<Fingerprint>,
    /// The latest walk that has found the module to be still loaded.
    checked_in: u64,
}

impl CallSites {
    pub fn new(loader: &Loader) -> Self {
        Self { unloads: loader.unloads(), ..Self::default() }
    }

    /// Returns whether the cache has to start over, because it is full or a module was unloaded.
    #[inline]
    pub fn is_stale(&self, loader: &Loader) -> bool {
        self.unloads != loader.unloads() || self.sites.len() >= MAX_CALL_SITES
    }

    pub fn begin_walk(&mut self) {
        (self.walk, self.current) = (self.walk + 1, None);
    }

    /// Returns what is at the next return address of the current walk, or `None` if no module is.
    /// A module that has to be checked for an unload is added to `checked`.
    #[inline]
    pub fn next(
        &mut self,
        return_address: usize,
        loader: &Loader,
        checked: &mut Vec<(Fingerprint, usize)>,
    ) -> Result<Option<(ModuleKind, UnwindRule)>, Unloaded> {
        let likely = self.current.map_or(0, |callee| self.sites[callee as usize].likely_caller);
        let index = match self.sites.get(likely as usize) {
            Some(site) if site.return_address == return_address => likely,
            _ => self.look_up(return_address, loader),
        };
        self.current = Some(index);
        let CallSite { rule, module: Some(module), .. } = self.sites[index as usize] else {
            return Ok(None);
        };
        let known = &mut self.modules[module as usize];
        if let Some(fingerprint) = &known.fingerprint
            && known.checked_in != self.walk
        {
            if !loader.is_loaded(fingerprint, return_address) {
                return Err(Unloaded);
            }
            known.checked_in = self.walk;
            checked.push((*fingerprint, return_address));
        }
        Ok(Some((known.kind, rule)))
    }

    /// Returns the address of the call that returns to an address of the latest walk.
    pub fn code_address(&self, return_address: usize) -> Option<CodeAddress> {
        let site = &self.sites[*self.by_return_address.get(&return_address)? as usize];
        let KnownModule { module, base, .. } = &self.modules[site.module? as usize];
        let offset = (return_address - 1).wrapping_sub(*base) as u64;
        Some(CodeAddress { module: module.clone(), offset })
    }

    /// Returns the index of a site, and makes it the likely caller of the current one.
    #[inline(never)]
    fn look_up(&mut self, return_address: usize, loader: &Loader) -> u32 {
        let index = match self.by_return_address.get(&return_address) {
            Some(&index) => index,
            None => self.insert(return_address, loader),
        };
        if let Some(callee) = self.current {
            self.sites[callee as usize].likely_caller = index;
        }
        index
    }

    #[cold]
    fn insert(&mut self, return_address: usize, loader: &Loader) -> u32 {
        // A call that never returns may be the last instruction of its function.
        let address = return_address.wrapping_sub(1);
        let mut site =
            CallSite { return_address, rule: UnwindRule::Unknown, module: None, likely_caller: 0 };
        loaded_object::for_each_object(|object| {
            if object.contains(address) {
                site.module = Some(self.module_index(object, address, loader) as u32);
                site.rule = UnwindRule::at(address, object);
            }
        });
        let index = self.sites.len() as u32;
        self.sites.push(site);
        self.by_return_address.insert(return_address, index);
        index
    }

    fn module_index(
        &mut self,
        object: &LoadedObject<'_>,
        address: usize,
        loader: &Loader,
    ) -> usize {
        let is_it = |known: &KnownModule| {
            known.base == object.base && *known.module.build_id == *object.build_id()
        };
        if let Some(index) = self.modules.iter().position(is_it) {
            return index;
        }
        let module = Arc::new(describe(object));
        let name = module.file_name();
        let kind = ModuleKind {
            holds_this_code: object.contains((describe as *const ()).addr()),
            is_tracer: TRACING_LIBRARIES.iter().any(|start| name.starts_with(start)),
        };
        let is_needed_by_us = kind.holds_this_code || kind.is_tracer || name.starts_with("libc.so");
        let may_be_unloaded = !is_needed_by_us && !is_executable(object);
        let fingerprint = if may_be_unloaded { loader.fingerprint(address, object) } else { None };
        self.modules.push(KnownModule {
            module,
            base: object.base,
            kind,
            fingerprint,
            checked_in: 0,
        });
        self.modules.len() - 1
    }
}

fn describe(object: &LoadedObject<'_>) -> Module {
    let code = object.code_segment();
    Module {
        path: name_from_bytes(path_of(object).as_os_str().as_bytes()),
        build_id: object.build_id().into(),
        code_offset: code.map_or(0, |code| code.p_offset),
        load_bias: code.map_or(0, |code| code.p_vaddr.saturating_sub(code.p_offset)),
    }
}

fn is_executable(object: &LoadedObject<'_>) -> bool {
    object.path.as_os_str().is_empty()
}

/// Returns the absolute path of a module. This touches no disk, which might be slow.
fn path_of(object: &LoadedObject<'_>) -> PathBuf {
    if !is_executable(object) {
        return path::absolute(object.path).unwrap_or_else(|_| object.path.into());
    }
    let path = fs::read_link("/proc/self/exe").unwrap_or_else(|_| "/proc/self/exe".into());
    match path.to_str().and_then(|path| path.strip_suffix(" (deleted)")) {
        // Only a build id keeps a newer file at this path from being taken for the program.
        Some(original) if !object.build_id().is_empty() => original.into(),
        _ => path,
    }
}
