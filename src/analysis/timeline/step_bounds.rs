//! Finds the times on the host at which steps were made, from ranges or from repetition.

use super::layers::are_layers;
use super::optimizers::steps_between_optimizers;
use super::repetition;
use super::view::{View, WorkList};
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::range_names::StepMarker;
use crate::analysis::tables::rows::{RangeRow, Tables, WorkRow};
use crate::trace::activity::{Direction, GraphNames, Interval, Name, Nanos};

/// The search for repeats puts about this many kernels in place of the replays of sampled graphs.
const MAX_REPLAYED_KERNELS: usize = 2_000_000;

/// The steps that one kind of range marks.
pub struct MarkedSteps {
    /// The name that most of the ranges have.
    pub name: Name,
    pub steps: Vec<Interval>,
}

/// Returns the steps that each kind of range marks, the most reliable kind first.
pub fn from_ranges<'a>(
    view: &'a View<'_>,
    list: &'a WorkList,
) -> impl Iterator<Item = MarkedSteps> + 'a {
    #[derive(Clone, Copy, PartialEq)]
    enum Candidate {
        Chosen,
        Numbered,
        Marked(StepMarker),
    }
    use Candidate::*;
    let tree = &view.tables.ranges;
    let ranges = list.process.map_or(&[][..], |process| &view.tables.processes[process].ranges);
    // A name such as "step" may mean something else, so it must come twice to be believed.
    let candidates = [
        (Chosen, 1),
        (Numbered, 1),
        (Marked(StepMarker::ForwardPass), 1),
        (Marked(StepMarker::EngineStep), 1),
        (Marked(StepMarker::ProfilerStep), 1),
        (Marked(StepMarker::Step), 2),
        (Marked(StepMarker::Optimizer), 2),
        (Marked(StepMarker::PrefillOrDecode), 2),
    ];
    candidates.into_iter().filter_map(move |(candidate, fewest_steps)| {
        let is_candidate = |range: &&RangeRow| match candidate {
            Chosen => range.is_chosen_step,
            Numbered => range.is_numbered_step,
            Marked(marker) => tree.step_marker(range.node) == Some(marker),
        };
        let mut found = Vec::from_iter(ranges.iter().filter(is_candidate));
        // A program may have both "batch" and "step", or may number two different loops.
        if matches!(candidate, Numbered | Marked(StepMarker::Step)) {
            let first = tree.name(found.first()?.node);
            found.retain(|range| tree.name(range.node) == first);
        }
        found.retain(|range| range.has_ended);
        found.dedup_by(|later, earlier| later.time.start < earlier.time.end);

        let mut names = Vec::from_iter(found.iter().map(|range| tree.name(range.node)));
        names.sort();
        let name = names.chunk_by(PartialEq::eq).max_by_key(|alike| alike.len())?[0].clone();
        let steps = match candidate {
            Marked(StepMarker::Optimizer) => steps_between_optimizers(view, list, &found),
            _ => found.iter().map(|range| range.time).collect(),
        };
        // An autoencoder or a reader of images may have a range called "decode" too.
        let is_doubtful = candidate == Marked(StepMarker::PrefillOrDecode)
            && !holds_most_launches(view, list, &steps);
        if steps.len() < fewest_steps || is_doubtful {
            None
        } else {
            Some(MarkedSteps { name, steps })
        }
    })
}

/// Returns whether `steps` hold most of the launches between the first of them and the last.
fn holds_most_launches(view: &View<'_>, list: &WorkList, steps: &[Interval]) -> bool {
    let (mut inside, mut between) = (0, 0);
    for work in view.all_works(list) {
        let launched = view.tables.launch_time(work);
        let next = steps.partition_point(|step| step.end <= launched);
        match steps.get(next) {
            Some(step) if step.start <= launched => inside += 1,
            Some(_) if next > 0 => between += 1,
            _ => {}
        }
    }
    inside > between
}

/// Returns the steps that show in the order in which kernels were launched.
pub fn from_repetition(view: &View<'_>, list: &WorkList) -> Option<Vec<Interval>> {
    let tables = view.tables;
    // Streams interleave differently from step to step, but launches do not.
    let mut launched = view.indexes_by_launch(list);
    launched.retain(|&index| !tables.continues_replay(index));
    let work = |position: usize| tables.whole_work(launched[position]);
    let is_whole_replay =
        Vec::from_iter(tables.work_types.iter().map(|work| GraphNames::is_one(&work.name)));
    let is_replay = |work: &WorkRow| is_whole_replay[work.work_type as usize];
    let time_of = |positions: &[u32]| {
        saturating_sum(positions.iter().map(|&position| work(position as usize).time.duration()))
    };
    // Copies repeat while a program sets itself up, so only kernels count. A graph that was recorded
    // whole is only one kernel, and must not be outnumbered by the kernels around it. It is opaque if
    // it has no sample.
    let mut kernels = Vec::from_iter(0..launched.len() as u32);
    kernels.retain(|&position| tables.is_kernel(work(position as usize)));
    let mut replays = kernels.clone();
    replays.retain(|&position| is_replay(work(position as usize)));
    let mut opaque = replays.clone();
    opaque.retain(|&position| tables.replay_of(launched[position as usize]).is_none());
    let is_mostly_opaque = time_of(&opaque) > time_of(&kernels) / 2;
    if is_mostly_opaque {
        kernels = replays;
    }

    let mut cuts = if is_mostly_opaque || tables.replays.is_empty() {
        repetition::cuts(&Vec::from_iter(kernels.iter().map(|&it| work(it as usize).work_type)))?
    } else {
        cuts_by_nodes(tables, &Vec::from_iter(kernels.iter().map(|&it| launched[it as usize])))?
    };
    // One launch of a graph cannot be cut in two, so a cut inside it moves to its end.
    let launch_of = |kernel: usize| work(*kernels.get(kernel)? as usize).launch.get();
    let mut earliest = 0;
    for cut in &mut cuts {
        *cut = earliest.max(*cut);
        while *cut > 0 && launch_of(*cut).is_some() && launch_of(*cut) == launch_of(*cut - 1) {
            *cut += 1;
        }
        earliest = *cut;
    }
    cuts.dedup();
    let (first, last) = (cuts[0], cuts[cuts.len() - 1]);
    // What is followed by more work than it has itself only prepared that work.
    if time_of(&kernels[last..]) > time_of(&kernels[first..last]) {
        return None;
    }
    let positions = |cuts: &[usize]| {
        let (start, mut end) = (kernels[cuts[0]] as usize, kernels[cuts[1] - 1] as usize + 1);
        // A step ends with reading its results. A large copy may be the result of the whole loop.
        let is_read = |work: &WorkRow| {
            tables.type_of(work).copies(Direction::DeviceToHost) && !work.is_large()
        };
        while end < launched.len() && is_read(work(end)) {
            end += 1;
        }
        start..end
    };
    let repeats = Vec::from_iter(cuts.windows(2).map(positions));
    if are_layers(tables, list, &launched, &repeats) {
        return None;
    }
    // Several threads may launch, and then the launches need not be in order of time.
    let mut latest: Nanos = 0;
    let step = |positions: std::ops::Range<usize>| {
        let start = tables.launch_time(work(positions.start)).max(latest);
        latest = tables.launch_time(work(positions.end - 1)).saturating_add(1).max(start);
        Interval::new(start, latest)
    };
    Some(repeats.into_iter().map(step).collect())
}

/// Returns the cuts among the kernels at `indexes`, as a recording of all nodes would have them.
///
/// Each replay of a sampled graph counts as the kernels of a sample, and a cut inside it moves to its
/// end. In a long trace it counts as only the first and the last of them.
fn cuts_by_nodes(tables: &Tables, indexes: &[u32]) -> Option<Vec<usize>> {
    let replays = indexes.iter().filter(|&&index| tables.replay_of(index).is_some()).count();
    let at_each_end = (MAX_REPLAYED_KERNELS / replays.max(1) / 2).max(1);
    let by_graph = Vec::from_iter(tables.sampled_graphs.iter().map(|graph| {
        let nodes = tables.stand_ins[graph.stand_in as usize].nodes.iter().map(|(_, node)| node);
        let kernels = nodes.filter(|node| tables.is_kernel(node));
        let mut types = Vec::from_iter(kernels.map(|kernel| kernel.work_type));
        if types.len() > 2 * at_each_end {
            types.drain(at_each_end..types.len() - at_each_end);
        }
        types
    }));
    let (mut types, mut starts) = (Vec::new(), Vec::new());
    for &index in indexes {
        starts.push(types.len());
        match tables.replay_of(index) {
            Some(replay) => types.extend(&by_graph[replay.graph as usize]),
            None => types.push(tables.works[index as usize].work_type),
        }
    }
    let cuts = repetition::cuts(&types)?.into_iter();
    Some(cuts.map(|cut| starts.partition_point(|&start| start < cut)).collect())
}
