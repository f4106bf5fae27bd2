//! Chooses which replays of each graph are recorded node by node.

use rustc_hash::FxHashMap;

use crate::trace::activity::{CorrelationId, Nanos, SECOND};

/// One replay in this many is a sample. It is a prime, so that the samples do not keep meeting work
/// that a job does every 10 or 64 steps. Graphs that are replayed in the same steps get their
/// samples in the same steps.
const PERIOD: u32 = 193;
/// A graph's first replay finds the caches cold, so its second sample follows after only this many.
const FIRST_PERIOD: u32 = 10;
/// A replay is also a sample if its graph has had none for this long. So a rare graph is recorded
/// in full, and a flight recorder's last seconds have samples.
const LONGEST_GAP: Nanos = SECOND;
/// A graph with fewer nodes costs no more to record in full than to mark.
const MIN_NODES: u32 = 64;
/// Further graphs are recorded in full.
const MAX_GRAPHS: usize = 4096;

/// The ways in which a replay can be recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    /// The trace gets its nodes.
    #[default]
    Sample,
    /// CUPTI records its nodes, and the trace gets one slice. With the records off, a graph goes on
    /// writing its times to where those of its last recorded replay went. So a decoy follows each
    /// sample, and has its times overwritten instead.
    Decoy,
    /// The records are off, and the trace gets one slice.
    Unrecorded,
}

/// The graphs that have been replayed, by their ids.
#[derive(Default)]
pub struct Schedule(FxHashMap<u32, GraphState>);

#[derive(Default)]
struct GraphState {
    latest: Replay,
    /// The time of the latest sample. It is `None` until the current session has had one.
    sampled_at: Option<Nanos>,
    replays_since_sample: u32,
    has_second_sample: bool,
    /// This is `None` until the records of a sample have come.
    nodes: Option<u32>,
}

impl Schedule {
    /// Makes each graph's next replay a sample.
    pub fn begin_session(&mut self) {
        self.0.retain(|_, graph| graph.latest == Replay::Unrecorded);
        self.0.values_mut().for_each(|graph| graph.sampled_at = None);
    }

    /// Returns how a replay of `graph` that is launched now should be recorded.
    pub fn next(&self, graph: u32, now: Nanos) -> Replay {
        let Some(graph) = self.0.get(&graph) else { return Replay::Sample };
        let period = if graph.has_second_sample { PERIOD } else { FIRST_PERIOD };
        let is_sample_due =
            graph.sampled_at.is_none_or(|sampled_at| now >= sampled_at + LONGEST_GAP)
                || graph.replays_since_sample + 1 >= period
                || graph.nodes.is_some_and(|nodes| nodes < MIN_NODES);
        match graph.latest {
            _ if is_sample_due => Replay::Sample,
            Replay::Sample => Replay::Decoy,
            Replay::Decoy | Replay::Unrecorded => Replay::Unrecorded,
        }
    }

    /// Notes how a replay of `graph` was recorded.
    pub fn note(&mut self, graph: u32, replay: Replay, now: Nanos) {
        if replay == Replay::Sample && self.0.len() >= MAX_GRAPHS && !self.0.contains_key(&graph) {
            return;
        }
        let graph = self.0.entry(graph).or_default();
        graph.latest = replay;
        graph.replays_since_sample += 1;
        if replay == Replay::Sample {
            graph.has_second_sample = graph.sampled_at.is_some();
            (graph.sampled_at, graph.replays_since_sample) = (Some(now), 0);
        }
    }

    pub fn note_sizes(&mut self, sizes: GraphSizes) {
        for (id, nodes) in sizes.largest {
            if let Some(graph) = self.0.get_mut(&id) {
                graph.nodes = graph.nodes.max(Some(nodes));
            }
        }
    }

    /// Forgets a graph that the program has destroyed.
    pub fn forget(&mut self, graph: u32) {
        self.0.remove(&graph);
    }

    pub fn has_unrecorded_latest_replay(&self) -> bool {
        self.0.values().any(|graph| graph.latest == Replay::Unrecorded)
    }
}

/// Counts the nodes of graphs from their records, since CUDA cannot say how many an executable
/// graph has.
#[derive(Default)]
pub struct GraphSizes {
    /// The most records in a row that one launch of each graph has had.
    largest: FxHashMap<u32, u32>,
    launch: Option<CorrelationId>,
    nodes_of_launch: u32,
}

impl GraphSizes {
    pub fn add_node(&mut self, graph: u32, launch: Option<CorrelationId>) {
        if self.launch != launch {
            (self.launch, self.nodes_of_launch) = (launch, 0);
        }
        self.nodes_of_launch += 1;
        if self.nodes_of_launch <= MIN_NODES {
            let largest = self.largest.entry(graph).or_default();
            *largest = self.nodes_of_launch.max(*largest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::MILLISECOND;

    /// Replays graph 1 at regular times, and returns the numbers of the replays that were samples.
    fn samples(schedule: &mut Schedule, replays: u64, interval: Nanos) -> Vec<u64> {
        let is_sample = |&replay: &u64| {
            let next = schedule.next(1, replay * interval);
            schedule.note(1, next, replay * interval);
            next == Replay::Sample
        };
        (0..replays).filter(is_sample).collect()
    }

    #[test]
    fn a_graph_is_sampled_first_and_then_by_count_or_by_time() {
        assert_eq!(samples(&mut Schedule::default(), 400, MILLISECOND), [0, 10, 203, 396]);
        assert_eq!(samples(&mut Schedule::default(), 9, 300 * MILLISECOND), [0, 4, 8]);
        assert_eq!(samples(&mut Schedule::default(), 3, SECOND), [0, 1, 2]);
    }

    #[test]
    fn a_decoy_follows_every_replay_whose_nodes_are_kept() {
        let mut schedule = Schedule::default();
        for recorded_as in [Replay::Sample, Replay::Decoy, Replay::Unrecorded, Replay::Sample] {
            schedule.note(1, recorded_as, 0);
            assert_eq!(schedule.next(1, 0) == Replay::Decoy, recorded_as == Replay::Sample);
        }
    }

    #[test]
    fn a_new_session_samples_at_once_and_remembers_an_unrecorded_latest_replay() {
        let mut schedule = Schedule::default();
        samples(&mut schedule, 5, MILLISECOND);
        schedule.begin_session();
        assert!(schedule.has_unrecorded_latest_replay());
        assert_eq!(samples(&mut schedule, 1, MILLISECOND), [0]);
        assert!(!schedule.has_unrecorded_latest_replay());
    }
}
