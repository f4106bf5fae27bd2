//! Keeps the cost of sampling a graph's replay from making its step seem unlike the others.
//!
//! A step with a sampled replay cannot simply be passed over. The first replay after a long pause is
//! always sampled, so the slowest steps are the likeliest to have one.

use std::collections::BTreeMap;

use super::graph_cost::most_tracing_of_graph;
use super::phases::StepKind;
use crate::analysis::statistics::{add_saturating, quantile};
use crate::analysis::tables::rows::{ReplayRow, Tables};
use crate::trace::activity::Nanos;

/// What sampling did to one step.
#[derive(Clone, Copy, Default)]
pub struct StepSampling {
    /// A sample's decoy counts too, since it costs as much.
    pub has_sample: bool,
    /// Sampling may have made the step longer by up to this much.
    allowance: Nanos,
}

/// Takes each replay of a sampled graph after the number of its step, and returns an entry for each
/// of `step_count` steps.
pub fn sampling_by_step<'a>(
    tables: &Tables,
    replays: impl Iterator<Item = (usize, &'a ReplayRow)>,
    step_count: usize,
) -> Vec<StepSampling> {
    // A graph that communicates waits for the other ranks, which may sample other replays.
    let waits_for_others = Vec::from_iter(tables.sampled_graphs.iter().map(|graph| {
        let mut nodes = tables.stand_ins[graph.stand_in as usize].nodes.iter();
        let communicates = nodes.any(|(_, node)| tables.type_of(node).is_communication);
        if communicates { graph.sampled_launch.saturating_sub(graph.whole_launch) } else { 0 }
    }));
    let mut steps = vec![StepSampling::default(); step_count];
    for (step, replay) in replays {
        let most = most_tracing_of_graph(tables.sample_of(replay).nodes.len());
        let for_others = waits_for_others[replay.graph as usize];
        let allowance = if replay.is_slowed() { most } else { most.min(for_others) };
        steps[step].has_sample |= replay.is_slowed();
        add_saturating(&mut steps[step].allowance, allowance);
    }
    steps
}

/// Shortens each step by as much as sampling may explain, but not below the median of the steps of
/// its kind that have no sample.
pub fn discount(durations: &mut [Nanos], kinds: &[StepKind], sampling: &[StepSampling]) {
    let mut unsampled = BTreeMap::<StepKind, Vec<Nanos>>::new();
    for step in (0..durations.len()).filter(|&step| !sampling[step].has_sample) {
        unsampled.entry(kinds[step]).or_default().push(durations[step]);
    }
    let medians = unsampled.into_iter().map(|(kind, all)| (kind, quantile(all.into_iter(), 0.5)));
    let medians = BTreeMap::from_iter(medians);
    for (step, duration) in durations.iter_mut().enumerate() {
        if let Some(&median) = medians.get(&kinds[step]) {
            *duration -= duration.saturating_sub(median).min(sampling[step].allowance);
        }
    }
}
