//! Keeps the names of kernels. A dispatch record has only the kernel's id, and the SDK gives the
//! name for that id only once, when the kernel is loaded.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Records of a kernel can arrive after it is unloaded, so this many unloaded kernels are kept.
const MAX_UNLOADED: usize = 16 << 10;

/// A kernel's mangled name, and the number of vector registers that each of its threads uses.
#[derive(Clone)]
pub struct KernelSymbol {
    pub name: Arc<[u8]>,
    pub registers: u32,
}

/// The kernels that are loaded, or were unloaded recently.
#[derive(Default)]
pub struct KernelSymbols {
    by_id: FxHashMap<u64, KernelSymbol>,
    unloaded: VecDeque<u64>,
}

impl KernelSymbols {
    pub fn load(&mut self, id: u64, name: &[u8], registers: u32) {
        // The SDK names the kernel's descriptor, whose symbol is the kernel's name plus ".kd".
        let name = name.strip_suffix(b".kd").unwrap_or(name);
        self.by_id.insert(id, KernelSymbol { name: name.into(), registers });
    }

    pub fn unload(&mut self, id: u64) {
        self.unloaded.push_back(id);
        if self.unloaded.len() > MAX_UNLOADED
            && let Some(oldest) = self.unloaded.pop_front()
        {
            self.by_id.remove(&oldest);
        }
    }

    pub fn get(&self, id: u64) -> Option<KernelSymbol> {
        self.by_id.get(&id).cloned()
    }
}
