//! How many of a worker's replays were sampled, and what that was measured to cost. The names of the
//! fields are keys of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::view::View;
use super::worker::{Worker, WorkerId};
use crate::analysis::statistics::quantile;
use crate::analysis::tables::rows::ReplayRow;
use crate::trace::activity::Nanos;

/// The replays in scope of one worker's sampled graphs.
#[derive(Debug, Serialize)]
pub struct GraphSampling {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub graphs: usize,
    pub replays: usize,
    pub sampled_replays: usize,
    /// This compares the steady steps that have a sampled replay with those that have none.
    pub step: Option<SamplingCost>,
    /// This compares the calls that launched the two kinds of replay, without those of start-up.
    pub launch: Option<SamplingCost>,
}

/// How much longer something takes with a sample than its like does without.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct SamplingCost {
    /// This many with a sample were compared.
    pub count: usize,
    /// These two are medians over those. Noise can make the cost negative.
    pub unsampled_ns: Nanos,
    pub cost_ns: i64,
}

impl GraphSampling {
    /// Returns `None` if no replay of a sampled graph is in scope.
    pub fn of(view: &View<'_>, worker: &Worker<'_>) -> Option<Self> {
        let replays = Vec::from_iter(view.replays_in_scope(worker.list).map(|(_, replay)| replay));
        if replays.is_empty() {
            return None;
        }
        let launches = replays.iter().filter_map(|replay| {
            let time = view.tables.launch_of(&replay.whole)?.time;
            let phase = worker.steps.phase_of_call(time.start)?;
            let launch = (replay.graph, replay.is_slowed(), time.duration());
            if phase.is_steady() { Some(launch) } else { None }
        });
        Some(Self {
            worker: worker.id,
            graphs: BTreeSet::from_iter(replays.iter().map(|replay| replay.graph)).len(),
            replays: replays.len(),
            sampled_replays: replays.iter().filter(|replay| replay.is_sampled()).count(),
            step: cost_in_steps(view, worker, &replays),
            launch: SamplingCost::of(launches),
        })
    }
}

/// A server has a graph for each batch size, and samples the rarer ones more often. So steps are
/// alike only if they replay the same graphs.
fn cost_in_steps(
    view: &View<'_>,
    worker: &Worker<'_>,
    replays: &[&ReplayRow],
) -> Option<SamplingCost> {
    let steps = &worker.steps;
    let mut graphs_by_step = BTreeMap::<usize, Vec<u32>>::new();
    for replay in replays {
        let step = steps.found_step_of_call(view.tables.launch_time(&replay.whole));
        if let Some(step) = step.filter(|&step| steps.is_counted(step)) {
            graphs_by_step.entry(step).or_default().push(replay.graph);
        }
    }
    let lengths = graphs_by_step.into_iter().map(|(step, graphs)| (steps.all[step], graphs));
    SamplingCost::of(
        lengths.map(|(step, graphs)| ((step.kind, graphs), step.has_sample, step.time.duration())),
    )
}

impl SamplingCost {
    /// Takes lengths, each after its key and whether it has a sample. Only those with the same key
    /// are compared. Returns `None` if no key has both kinds.
    fn of<K: Ord>(lengths: impl Iterator<Item = (K, bool, Nanos)>) -> Option<Self> {
        let mut by_key = BTreeMap::<K, [Vec<Nanos>; 2]>::new();
        for (key, has_sample, length) in lengths {
            by_key.entry(key).or_default()[usize::from(has_sample)].push(length);
        }
        let mut pairs = Vec::new();
        for [unsampled, sampled] in by_key.into_values().filter(|[it, _]| !it.is_empty()) {
            let usual = quantile(unsampled.into_iter(), 0.5);
            pairs.extend(sampled.into_iter().map(|length| (usual, length.wrapping_sub(usual))));
        }
        if pairs.is_empty() {
            return None;
        }
        Some(Self {
            count: pairs.len(),
            unsampled_ns: quantile(pairs.iter().map(|&(usual, _)| usual), 0.5),
            cost_ns: quantile(pairs.iter().map(|&(_, cost)| cost.cast_signed()), 0.5),
        })
    }
}
