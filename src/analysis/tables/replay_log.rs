//! Finds the graphs that were sampled, and chooses the sample that stands in for each other replay.
//!
//! A graph was sampled if some of its replays were recorded node by node, and others whole. Nothing
//! else in a trace says so.

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::call_tree::StackId;
use super::index::OptionalIndex;
use super::meanings::Meanings;
use super::range_tree::RangeNode;
use super::rows::{ReplayRow, SampledGraphRow, StandInRow, Tables, WorkRow};
use crate::analysis::statistics::quantile;
use crate::trace::activity::{CorrelationId, GraphNames, GraphNode, Interval, Nanos, Work};

/// A sample that takes this many times as long as whole replays do was held up, as by a late rank. The
/// second limit applies if no sample keeps to the first.
const MAX_SLOWDOWNS: [Nanos; 2] = [2, 10];

/// The replays of one recording, with the work of each.
#[derive(Default)]
pub struct ReplayLog {
    replays: Vec<LoggedReplay>,
    indexes: FxHashMap<CorrelationId, usize>,
}

pub struct LoggedReplay {
    graph: u32,
    is_whole: bool,
    /// These are indexes into the tables' work. There are several runs only if some nodes came late.
    runs: SmallVec<[Range<u32>; 1]>,
}

impl ReplayLog {
    /// Takes the work of a graph, which has `index` in the tables.
    #[inline]
    pub fn add(&mut self, work: &Work, node: GraphNode, launch: CorrelationId, index: u32) {
        let replay = *self.indexes.entry(launch).or_insert_with(|| {
            let is_whole = GraphNames::is_one(&work.name);
            self.replays.push(LoggedReplay { graph: node.graph, is_whole, runs: SmallVec::new() });
            self.replays.len() - 1
        });
        let runs = &mut self.replays[replay].runs;
        match runs.last_mut() {
            Some(run) if run.end == index => run.end += 1,
            _ => runs.push(index..index + 1),
        }
    }

    pub fn into_replays(self) -> Vec<LoggedReplay> {
        self.replays
    }
}

impl LoggedReplay {
    fn works(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().cloned().flatten()
    }

    fn first<'t>(&self, tables: &'t Tables) -> &'t WorkRow {
        &tables.works[self.runs[0].start as usize]
    }

    fn time(&self, tables: &Tables) -> Interval {
        let times = self.works().map(|index| tables.works[index as usize].time);
        times.reduce(Interval::union).unwrap_or_default()
    }
}

/// Fills the tables' rows about sampled graphs from the replays of all recordings.
pub fn find_sampled_graphs(tables: &mut Tables, replays: Vec<LoggedReplay>) {
    if !replays.iter().any(|replay| replay.is_whole) {
        return;
    }
    let mut by_graph = BTreeMap::<_, Vec<LoggedReplay>>::new();
    for replay in replays {
        let process = tables.stream_of(replay.first(tables)).process;
        by_graph.entry((process, replay.graph)).or_default().push(replay);
    }
    for mut replays in by_graph.into_values() {
        // Where launches are recorded, nodes without one are not a replay of their own. They are
        // left over from before the recording, or are the body of a conditional node.
        let has_launch = |replay: &LoggedReplay| replay.first(tables).launch.get().is_some();
        if replays.iter().any(has_launch) {
            replays.retain(|replay| replay.is_whole || has_launch(replay));
        }
        replays.sort_by_key(|replay| replay.first(tables).time.start);
        let (wholes, samples): (Vec<_>, Vec<_>) = replays.iter().partition(|it| it.is_whole);
        let typical = typical_samples(tables, &wholes, &samples);
        if !typical.is_empty() {
            add_graph(tables, &wholes, &samples, &typical);
        }
    }
}

/// The lists are in order of time, and none is empty.
fn add_graph(
    tables: &mut Tables,
    wholes: &[&LoggedReplay],
    samples: &[&LoggedReplay],
    typical: &[&LoggedReplay],
) {
    let graph = tables.sampled_graphs.len() as u32;
    let [whole_launch, sampled_launch] = [wholes, samples].map(|replays| {
        let launches = replays.iter().filter_map(|replay| tables.launch_of(replay.first(tables)));
        quantile(launches.map(|launch| launch.time.duration()), 0.5)
    });
    let stand_in = tables.stand_ins.len() as u32;
    tables.sampled_graphs.push(SampledGraphRow { stand_in, whole_launch, sampled_launch });
    tables.replay_of_work.resize(tables.works.len(), OptionalIndex::NONE);

    let starts = Vec::from_iter(typical.iter().map(|sample| sample.first(tables).time.start));
    let mut stand_ins = FxHashMap::default();
    let start_of = |replay: &LoggedReplay| replay.first(tables).time.start;
    let after_samples = samples
        .iter()
        .map(|sample| wholes.partition_point(|whole| start_of(whole) < start_of(sample)));
    let after_samples = FxHashSet::from_iter(after_samples);
    let shortest_slowed_launch =
        whole_launch.midpoint(sampled_launch).max(whole_launch.saturating_mul(3) / 2);
    for (number, replay) in wholes.iter().enumerate() {
        let whole = *replay.first(tables);
        let is_decoy = after_samples.contains(&number)
            && tables
                .launch_of(&whole)
                .is_some_and(|launch| launch.time.duration() > shortest_slowed_launch);
        let sample = nearest(&starts, whole.time.start);
        let (place, first_work) = ((whole.range, whole.stack), replay.runs[0].start);
        let (stand_in, meanings) = *stand_ins.entry((sample, place)).or_insert_with(|| {
            let row = stand_in_for(tables, graph, typical[sample], place);
            let meanings = meanings_of(tables, row.nodes.iter().map(|(_, node)| node));
            tables.stand_ins.push(row);
            (OptionalIndex::new(tables.stand_ins.len() - 1), meanings)
        });
        add_replay(
            tables,
            replay,
            ReplayRow { graph, first_work, whole, meanings, stand_in, is_decoy },
        );
    }
    let work_type = wholes[0].first(tables).work_type;
    for sample in samples {
        let mut whole = WorkRow { time: sample.time(tables), work_type, ..*sample.first(tables) };
        if let Some(launch) = tables.launch_of(&whole) {
            (whole.range, whole.stack) = (launch.range, launch.stack);
        }
        let meanings = meanings_of(tables, sample.works().map(|it| &tables.works[it as usize]));
        let (first_work, stand_in) = (sample.runs[0].start, OptionalIndex::NONE);
        add_replay(
            tables,
            sample,
            ReplayRow { graph, first_work, whole, meanings, stand_in, is_decoy: false },
        );
    }
}

fn add_replay(tables: &mut Tables, replay: &LoggedReplay, row: ReplayRow) {
    for index in replay.works() {
        tables.replay_of_work[index as usize] = OptionalIndex::new(tables.replays.len());
    }
    tables.replays.push(row);
}

/// Returns the samples that may stand in for the whole replays.
///
/// A sample with too few nodes was cut short. A graph's first replay finds the caches cold, so it is
/// taken only if there is no other.
fn typical_samples<'r>(
    tables: &Tables,
    wholes: &[&LoggedReplay],
    samples: &[&'r LoggedReplay],
) -> Vec<&'r LoggedReplay> {
    let (Some(first_whole), Some(&first_sample)) = (wholes.first(), samples.first()) else {
        return Vec::new();
    };
    let mut counts = Vec::from_iter(samples.iter().map(|sample| sample.works().count()));
    counts.sort_unstable();
    let usual_count = counts[counts.len() / 2].max(counts[counts.len() - 1] / 2);
    let mut typical = samples.to_vec();
    typical.retain(|sample| sample.works().count() >= usual_count);

    let length = |replay: &&LoggedReplay| replay.time(tables).duration();
    let long_whole = quantile(wholes.iter().map(length), 0.9);
    let mut limits = MAX_SLOWDOWNS.into_iter().map(|factor| long_whole.saturating_mul(factor));
    let limit = limits.find(|&limit| typical.iter().any(|sample| length(sample) <= limit));
    typical.retain(|sample| Some(length(sample)) <= limit);

    let is_cold = first_sample.first(tables).time.start < first_whole.first(tables).time.start;
    if is_cold && typical.len() > 1 && std::ptr::eq(typical[0], first_sample) {
        typical.remove(0);
    }
    typical
}

/// Returns the index of the one of `starts` that is nearest to `time`. They are in order.
fn nearest(starts: &[Nanos], time: Nanos) -> usize {
    let later = starts.partition_point(|&start| start < time).min(starts.len() - 1);
    let earlier = later.saturating_sub(1);
    if starts[earlier].abs_diff(time) < starts[later].abs_diff(time) { earlier } else { later }
}

/// Copies a sample's nodes, as if the graph had been launched in this range and from this stack.
fn stand_in_for(
    tables: &mut Tables,
    graph: u32,
    sample: &LoggedReplay,
    (range, stack): (RangeNode, StackId),
) -> StandInRow {
    let mut nodes =
        Vec::from_iter(sample.works().map(|index| (index, tables.works[index as usize])));
    nodes.sort_by_key(|(_, node)| node.time.start);
    if let Some(&launch) = tables.launch_of(sample.first(tables)) {
        for (_, node) in &mut nodes {
            if node.stack == launch.stack {
                node.stack = stack;
            }
            if launch.range != range {
                let ranges = &mut tables.ranges;
                let captured = ranges.ancestry(node.range).take_while(|&it| it != launch.range);
                let names = Vec::from_iter(captured.map(|it| ranges.name(it).clone()));
                node.range = names.iter().rfold(range, |outer, name| ranges.child(outer, name));
            }
        }
    }
    StandInRow { graph, time: sample.time(tables), nodes }
}

fn meanings_of<'w>(tables: &Tables, nodes: impl Iterator<Item = &'w WorkRow>) -> Meanings {
    nodes.fold(Meanings::default(), |all, node| all | tables.meanings_of(node))
}
