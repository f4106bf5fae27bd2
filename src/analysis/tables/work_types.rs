//! Finds the type of each work quickly, without hashing a long kernel name every time.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::index::Interner;
use super::kinds::WorkType;
use crate::trace::activity::{Collective, KernelPatterns, Name, SharedArgs, Value, Work, WorkKind};

const CAPACITY: usize = 64 << 10;

/// Readers give all launches of one kernel the same allocations for its name and its args, so the
/// addresses of those two stand for their content.
#[derive(Default)]
pub struct WorkTypeCache(FxHashMap<WorkAddresses, Cached>);

#[derive(PartialEq, Eq, Hash)]
struct WorkAddresses {
    name_address: usize,
    args_address: usize,
    kind: WorkKind,
    is_collective: bool,
}

struct Cached {
    work_type: u32,
    blocks: u32,
    /// These are held so that nothing else is allocated at their addresses.
    _name_and_args: (Name, Option<SharedArgs>),
}

impl WorkTypeCache {
    /// Returns the index of the work's type in `types`, which gets it if it is new, and the
    /// number of blocks in its grid.
    #[inline]
    pub fn type_and_blocks(
        &mut self,
        work: &Work,
        communication: &KernelPatterns,
        types: &mut Interner<WorkType>,
    ) -> (u32, u32) {
        if self.0.len() == CAPACITY {
            self.0.clear();
        }
        let key = WorkAddresses {
            name_address: Arc::as_ptr(&work.name).addr(),
            args_address: work.args.shared.as_ref().map_or(0, |args| Arc::as_ptr(args).addr()),
            kind: work.kind,
            is_collective: Collective::is_among(&work.args),
        };
        let cached = self.0.entry(key).or_insert_with(|| Cached {
            work_type: types.insert_full(WorkType::of(work, communication)).0 as u32,
            blocks: blocks_of(work),
            _name_and_args: (work.name.clone(), work.args.shared.clone()),
        });
        (cached.work_type, cached.blocks)
    }
}

/// Returns 0 unless the size is among the shared args, since only those are part of the cache's
/// key.
fn blocks_of(work: &Work) -> u32 {
    let mut shared = work.args.shared.as_deref().unwrap_or_default().iter();
    match shared.find(|arg| *arg.name == *"grid_size").map(|arg| &arg.value) {
        Some(&Value::Uint(blocks)) => blocks.try_into().unwrap_or(u32::MAX),
        _ => 0,
    }
}
