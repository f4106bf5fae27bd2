//! Takes only the collectives from a trace, for `convert`, which needs no tables.

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::rank::Rank;
use crate::analysis::tables::collective_parts::{Joined, PartJoiner};
use crate::analysis::tables::collectives::CollectiveInterner;
use crate::analysis::tables::job_ranks::{RankEvidence, correct_ranks};
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, GraphNames, Interval, Process};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Gathers a [`Rank`] for each GPU of each recording that has collectives.
#[derive(Default)]
pub struct CollectiveScan {
    processes: Vec<Process>,
    ranks: IndexMap<(RecordingId, u32), (Rank, PartJoiner), FxBuildHasher>,
    interner: CollectiveInterner,
    /// These graphs have replays that were recorded whole.
    whole_graphs: FxHashSet<(RecordingId, u32)>,
    /// Each collective of a graph has that graph here, with the indexes of its rank and its kernel.
    nodes: Vec<((RecordingId, u32), usize, usize)>,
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
    pub fn into_ranks(mut self) -> impl Iterator<Item = (RecordingId, Rank)> {
        for (graph, rank, kernel) in self.nodes {
            self.ranks[rank].0.kernels[kernel].is_sampled = self.whole_graphs.contains(&graph);
        }
        self.ranks.into_iter().map(|((recording, _), (rank, _))| (recording, rank))
    }
}

impl Recordings for CollectiveScan {
    fn open(&mut self, process: Process) -> RecordingId {
        self.processes.push(process);
        RecordingId(self.processes.len() - 1)
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let Item::Work(work, _) = item else { return None };
        let graph = work.graph.map(|node| (recording, node.graph));
        if graph.is_some() && GraphNames::is_one(&work.name) {
            self.whole_graphs.extend(graph);
        }
        if Collective::is_among(&work.args) {
            let gpu = work.device.ordinal;
            let id = WorkerId::new(&self.processes[recording.0], gpu);
            let new_rank = || (Rank::new(id), PartJoiner::default());
            let entry = self.ranks.entry((recording, gpu));
            let (index, (rank, parts)) = (entry.index(), entry.or_insert_with(new_rank));
            match parts.add(work, rank.kernels.len(), &mut self.interner) {
                Joined::New(collective) => {
                    self.nodes.extend(graph.map(|graph| (graph, index, rank.kernels.len())));
                    rank.add_kernel(collective, work.time);
                }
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
