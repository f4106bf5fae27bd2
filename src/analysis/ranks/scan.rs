//! Takes only the collectives from a trace, for `convert`, which needs no tables.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::rank::Rank;
use crate::analysis::tables::collective_parts::{Joined, PartJoiner};
use crate::analysis::tables::collectives::CollectiveInterner;
use crate::analysis::tables::job_ranks::{RankEvidence, correct_ranks};
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Interval, Process};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Gathers a [`Rank`] for each GPU of each recording that has collectives.
#[derive(Default)]
pub struct CollectiveScan {
    processes: Vec<Process>,
    ranks: IndexMap<(RecordingId, u32), (Rank, PartJoiner), FxBuildHasher>,
    interner: CollectiveInterner,
}

impl CollectiveScan {
    /// Corrects the ranks that the recordings claim, as the report does, and returns the process of
    /// each recording. `extents` has the time that each of them covers.
    pub fn correct_ranks(&mut self, extents: &[Option<Interval>]) -> &[Process] {
        let recordings = self.processes.iter().zip(extents);
        let mut evidence =
            Vec::from_iter(recordings.map(|(process, &extent)| RankEvidence::new(process, extent)));
        for ((recording, _), (rank, _)) in &self.ranks {
            for kernel in &rank.kernels {
                evidence[recording.0].add_collective(&kernel.description);
            }
        }
        correct_ranks(self.processes.iter_mut(), &evidence);
        for ((recording, _), (rank, _)) in &mut self.ranks {
            rank.id.rank = self.processes[recording.0].rank;
        }
        &self.processes
    }

    /// Returns each rank with the recording that it is from. Those count from 0 as they are opened.
    pub fn into_ranks(self) -> impl Iterator<Item = (RecordingId, Rank)> {
        self.ranks.into_iter().map(|((recording, _), (rank, _))| (recording, rank))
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
            let id = WorkerId::new(&self.processes[recording.0], gpu);
            let new_rank = || (Rank::new(id), PartJoiner::default());
            let (rank, parts) = self.ranks.entry((recording, gpu)).or_insert_with(new_rank);
            match parts.add(work, rank.kernels.len(), &mut self.interner) {
                Joined::New(collective) => _ = rank.add_kernel(collective, work.time),
                Joined::Continues { row, is_finished } => {
                    let kernel = &mut rank.kernels[row];
                    (kernel.time, kernel.is_finished) = (kernel.time.union(work.time), is_finished);
                }
                Joined::Stray => {}
            }
        }
        None
    }
}
