//! Kernel names. Dispatch records have only an id, which is announced once, at load.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// Records of a kernel can arrive after it is unloaded, so its name lingers.
const UNLOADED_KEPT: usize = 16 << 10;

#[derive(Clone)]
pub struct Symbol {
    pub name: Arc<[u8]>,
    pub registers: u32,
}

#[derive(Default)]
pub struct Symbols {
    by_id: FxHashMap<u64, Symbol>,
    unloaded: VecDeque<u64>,
}

impl Symbols {
    pub fn load(&mut self, id: u64, name: &[u8], registers: u32) {
        // The symbol is that of the kernel's descriptor.
        let name = name.strip_suffix(b".kd").unwrap_or(name);
        self.by_id.insert(id, Symbol { name: name.into(), registers });
    }

    pub fn unload(&mut self, id: u64) {
        self.unloaded.push_back(id);
        if self.unloaded.len() > UNLOADED_KEPT {
            self.unloaded.pop_front().and_then(|oldest| self.by_id.remove(&oldest));
        }
    }

    pub fn get(&self, id: u64) -> Option<Symbol> {
        self.by_id.get(&id).cloned()
    }
}
