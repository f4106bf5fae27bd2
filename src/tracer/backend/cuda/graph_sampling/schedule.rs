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
/// An unrecorded replay writes its timestamps into the slots of the graph's last decoy. CUPTI reuses
/// those slots for other work 200,000 records later, as measured with 13.0 and 13.5. So a graph is
/// sampled again long before that.
const MAX_RECORDS_SINCE_SAMPLE: u32 = 50_000;
/// A graph is taken to have this many nodes until its records have come.
const ASSUMED_NODES: u32 = 1000;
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

/// One launch of a graph.
#[derive(Clone, Copy)]
pub struct GraphLaunch {
    pub graph: u32,
    /// CUPTI numbers all calls in order, so this also bounds how many launches came before.
    pub correlation: u32,
    pub time: Nanos,
}

/// The graphs that have been replayed, by their ids.
#[derive(Default)]
pub struct Schedule {
    graphs: FxHashMap<u32, GraphState>,
    /// The nodes of all recorded replays so far. This wraps around, as correlation ids do.
    recorded_nodes: u32,
}

#[derive(Default)]
struct GraphState {
    latest: Replay,
    /// The time of the latest sample. It is `None` until the current session has had one.
    sampled_at: Option<Nanos>,
    replays_since_sample: u32,
    /// The value of [`Schedule::records_before`] at the latest sample.
    records_before_sample: u32,
    has_second_sample: bool,
    /// This is `None` until the records of a sample have come.
    nodes: Option<u32>,
}

impl Schedule {
    /// Makes each graph's next replay a sample.
    pub fn begin_session(&mut self) {
        self.graphs.retain(|_, graph| graph.latest == Replay::Unrecorded);
        self.graphs.values_mut().for_each(|graph| graph.sampled_at = None);
    }

    /// Returns how the replay of `launch` should be recorded.
    pub fn plan(&self, launch: GraphLaunch) -> Replay {
        let Some(graph) = self.graphs.get(&launch.graph) else { return Replay::Sample };
        let period = if graph.has_second_sample { PERIOD } else { FIRST_PERIOD };
        let records = self.records_before(launch).wrapping_sub(graph.records_before_sample);
        let is_sample_due =
            graph.sampled_at.is_none_or(|sampled_at| launch.time >= sampled_at + LONGEST_GAP)
                || graph.replays_since_sample + 1 >= period
                || records > MAX_RECORDS_SINCE_SAMPLE
                || graph.nodes.is_some_and(|nodes| nodes < MIN_NODES);
        match graph.latest {
            _ if is_sample_due => Replay::Sample,
            Replay::Sample => Replay::Decoy,
            Replay::Decoy | Replay::Unrecorded => Replay::Unrecorded,
        }
    }

    /// Notes how the replay of `launch` was recorded.
    pub fn note(&mut self, launch: GraphLaunch, replay: Replay) {
        let (records_before, known) = (self.records_before(launch), self.graphs.get(&launch.graph));
        if replay != Replay::Unrecorded {
            let nodes = known.and_then(|graph| graph.nodes).unwrap_or(ASSUMED_NODES);
            self.recorded_nodes = self.recorded_nodes.wrapping_add(nodes);
            if known.is_none() && self.graphs.len() >= MAX_GRAPHS {
                return;
            }
        }
        let graph = self.graphs.entry(launch.graph).or_default();
        graph.latest = replay;
        graph.replays_since_sample += 1;
        if replay == Replay::Sample {
            graph.has_second_sample = graph.sampled_at.is_some();
            (graph.sampled_at, graph.replays_since_sample) = (Some(launch.time), 0);
            graph.records_before_sample = records_before;
        }
    }

    /// Returns a number that grows at least as fast as that of CUPTI's records of work.
    fn records_before(&self, launch: GraphLaunch) -> u32 {
        launch.correlation.wrapping_add(self.recorded_nodes)
    }

    pub fn note_sizes(&mut self, sizes: GraphSizes) {
        for (id, nodes) in sizes.largest {
            if let Some(graph) = self.graphs.get_mut(&id) {
                graph.nodes = graph.nodes.max(Some(nodes));
            }
        }
    }

    /// Forgets a graph that the program has destroyed.
    pub fn forget(&mut self, graph: u32) {
        self.graphs.remove(&graph);
    }

    pub fn has_unrecorded_latest_replay(&self) -> bool {
        self.graphs.values().any(|graph| graph.latest == Replay::Unrecorded)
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
        let largest = self.largest.entry(graph).or_default();
        *largest = self.nodes_of_launch.max(*largest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::MILLISECOND;

    const FIRST: GraphLaunch = GraphLaunch { graph: 1, correlation: u32::MAX, time: 0 };

    /// Replays graph 1 at regular times, and returns the numbers of the replays that were samples.
    fn samples(schedule: &mut Schedule, replays: u64, interval: Nanos) -> Vec<u64> {
        let is_sample = |&replay: &u64| {
            let launch = GraphLaunch { time: replay * interval, ..FIRST };
            let planned = schedule.plan(launch);
            schedule.note(launch, planned);
            planned == Replay::Sample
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
            schedule.note(FIRST, recorded_as);
            assert_eq!(schedule.plan(FIRST) == Replay::Decoy, recorded_as == Replay::Sample);
        }
    }

    #[test]
    fn a_graph_is_sampled_before_other_work_gets_the_places_of_its_times() {
        let mut schedule = Schedule::default();
        samples(&mut schedule, 3, 0);
        let after_launches = |correlation| schedule.plan(GraphLaunch { correlation, ..FIRST });
        assert_eq!([40_000, 50_000].map(after_launches), [Replay::Unrecorded, Replay::Sample]);
        for _ in 0..50 {
            schedule.note(GraphLaunch { graph: 2, ..FIRST }, Replay::Sample);
        }
        assert_eq!(schedule.plan(FIRST), Replay::Sample);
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
