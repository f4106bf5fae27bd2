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

/// The cache starts over when it holds this many call sites, which take 1 MiB.
const MAX_CALL_SITES: usize = 14 << 10;
/// The file names of the vendors' tracing libraries start so.
const TRACING_LIBRARIES: [&str; 2] = ["libcupti", "librocprofiler"];

/// The cache is no longer valid, usually because a module in it has been unloaded.
pub struct StaleCache;

/// What a module has to do with tracing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModuleKind {
    /// The module holds this code.
    Own,
    /// The module is a vendor's tracing library, which is in a stack only because we are.
    Tracing,
    Other,
}

#[derive(Default)]
pub struct CallSites {
    /// The value is `None` for an address that is in no module.
    by_return_address: FxHashMap<usize, Option<CallSite>>,
    modules: Vec<KnownModule>,
    /// The number of the current walk.
    walk: u64,
    /// The loader's count of unloads at the first walk.
    unloads: Option<u64>,
}

#[derive(Clone, Copy)]
struct CallSite {
    rule: UnwindRule,
    /// This is an index into `modules`.
    module: u32,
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
    #[inline]
    pub fn begin_walk(&mut self, loader: &Loader) -> Result<(), StaleCache> {
        self.walk += 1;
        let unloads = loader.unloads();
        let is_valid = *self.unloads.get_or_insert(unloads) == unloads;
        if is_valid && self.by_return_address.len() < MAX_CALL_SITES {
            Ok(())
        } else {
            Err(StaleCache)
        }
    }

    /// Returns what is at a return address of the current walk, or `None` if no module is.
    #[inline]
    pub fn get(
        &mut self,
        return_address: usize,
        loader: &Loader,
    ) -> Result<Option<(ModuleKind, UnwindRule)>, StaleCache> {
        let site = match self.by_return_address.get(&return_address) {
            Some(&site) => site,
            None => self.insert(return_address, loader),
        };
        let Some(CallSite { rule, module }) = site else { return Ok(None) };
        let known = &mut self.modules[module as usize];
        if let Some(fingerprint) = &known.fingerprint
            && known.checked_in != self.walk
        {
            if !loader.is_loaded(fingerprint, return_address) {
                return Err(StaleCache);
            }
            known.checked_in = self.walk;
        }
        Ok(Some((known.kind, rule)))
    }

    /// Returns the address of the call that returns to an address of the latest walk.
    pub fn code_address(&self, return_address: usize) -> Option<CodeAddress> {
        let site = (*self.by_return_address.get(&return_address)?)?;
        let KnownModule { module, base, .. } = &self.modules[site.module as usize];
        let offset = (return_address - 1).wrapping_sub(*base) as u64;
        Some(CodeAddress { module: module.clone(), offset })
    }

    #[cold]
    fn insert(&mut self, return_address: usize, loader: &Loader) -> Option<CallSite> {
        // A call that never returns may be the last instruction of its function.
        let address = return_address.wrapping_sub(1);
        let mut site = None;
        loaded_object::for_each_object(|object| {
            if object.contains(address) {
                let module = self.module_index(object, address, loader) as u32;
                site = Some(CallSite { rule: UnwindRule::at(address, object), module });
            }
        });
        self.by_return_address.insert(return_address, site);
        site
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
        let kind = if object.contains((describe as *const ()).addr()) {
            ModuleKind::Own
        } else if TRACING_LIBRARIES.iter().any(|name| module.file_name().starts_with(name)) {
            ModuleKind::Tracing
        } else {
            ModuleKind::Other
        };
        let may_be_unloaded = kind == ModuleKind::Other && !is_executable(object);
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
