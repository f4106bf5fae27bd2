//! Takes only the collectives from a trace, for `convert`, which needs no tables.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::rank::Rank;
use crate::analysis::tables::collectives::CollectiveInterner;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Process};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Gathers a [`Rank`] for each GPU of each recording that has collectives.
#[derive(Default)]
pub struct CollectiveScan {
    processes: Vec<Process>,
    ranks: IndexMap<(RecordingId, u32), Rank, FxBuildHasher>,
    interner: CollectiveInterner,
}

impl CollectiveScan {
    /// Returns each rank with the recording that it is from. Those count from 0 as they are opened.
    pub fn into_ranks(self) -> impl Iterator<Item = (RecordingId, Rank)> {
        self.ranks.into_iter().map(|((recording, _), rank)| (recording, rank))
    }
}

impl Recordings for CollectiveScan {
    fn open(&mut self, process: Process) -> RecordingId {
        self.processes.push(process);
        RecordingId(self.processes.len() - 1)
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        if let Item::Work(work, _) = item
            && Collective::is_among(&work.args)
        {
            let gpu = work.device.ordinal;
            let new_rank = || Rank::new(WorkerId::new(&self.processes[recording.0], gpu));
            let rank = self.ranks.entry((recording, gpu)).or_insert_with(new_rank);
            rank.add_kernel(self.interner.intern_kernel(work), work.time);
        }
        None
    }
}
