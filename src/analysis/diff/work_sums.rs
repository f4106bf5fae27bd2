//! Adds up the work of each compared step, by its type, its ranges and its line.
//!
//! A replay that was not sampled adds the work of the sample that stands in for it.

use std::collections::BTreeMap;
use std::iter;

use rustc_hash::FxHashMap;

use super::compared_steps::{ComparedSteps, StepSums};
use super::noise::{Samples, Total};
use crate::analysis::tables::call_tree::LineId;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{StandInRow, Tables, WorkRow};

/// One of the things that some work counts for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WorkKey {
    Type(u32),
    Range(RangeNode),
    Line(LineId),
}

/// The work of a sample that stands in for replays of the compared steps.
struct StandInSums {
    totals: FxHashMap<WorkKey, Total>,
    replays: f64,
}

/// Takes the index of each work after the number of its step, in the order of the steps. A key may
/// come several times in the result.
pub fn work_samples(
    tables: &Tables,
    steps: &ComparedSteps<'_>,
    works: impl Iterator<Item = (usize, u32)>,
) -> Vec<(WorkKey, Samples)> {
    let mut sums: StepSums<'_, WorkKey> = steps.sums();
    let mut stand_ins = BTreeMap::<usize, StandInSums>::new();
    for (step, index) in works {
        if let Some(stand_in) = tables.stand_in_index(index) {
            let new_sums = || StandInSums::of(tables, &tables.stand_ins[stand_in]);
            let stand_in = stand_ins.entry(stand_in).or_insert_with(new_sums);
            stand_in.replays += 1.0;
            stand_in.totals.iter().for_each(|(&key, &total)| sums.add_total(key, step, total));
        } else {
            let work = &tables.works[index as usize];
            keys_of(tables, work).for_each(|key| sums.add(key, step, work.time.duration()));
        }
    }
    let mut by_graph = BTreeMap::<u32, Vec<StandInSums>>::new();
    for (stand_in, sums) in stand_ins {
        by_graph.entry(tables.stand_ins[stand_in].graph).or_default().push(sums);
    }
    sums.into_samples().chain(by_graph.values().flat_map(|it| sampling_errors(it))).collect()
}

#[inline]
fn keys_of(tables: &Tables, work: &WorkRow) -> impl Iterator<Item = WorkKey> {
    let ranges = tables.ranges.ancestry(work.range).map(WorkKey::Range);
    let line = tables.stacks.user_line(work.stack).map(WorkKey::Line);
    iter::once(WorkKey::Type(work.work_type)).chain(ranges).chain(line)
}

/// Returns the noise that the samples of one graph add. A sample that stands in for a hundred replays
/// repeats its own error a hundred times, where the errors of a hundred replays would mostly cancel.
fn sampling_errors(stand_ins: &[StandInSums]) -> impl Iterator<Item = (WorkKey, Samples)> {
    let mut moments = FxHashMap::<WorkKey, [f64; 2]>::default();
    for (&key, total) in stand_ins.iter().flat_map(|stand_in| &stand_in.totals) {
        let [sum, sum_of_squares] = moments.entry(key).or_default();
        (*sum, *sum_of_squares) = (*sum + total.time, *sum_of_squares + total.time.powi(2));
    }
    let count = stand_ins.len() as f64;
    let repeats: f64 = stand_ins.iter().map(|it| it.replays * (it.replays - 1.0)).sum();
    moments.into_iter().map(move |(key, [sum, sum_of_squares])| {
        let variance = (sum_of_squares - sum * sum / count).max(0.0) / (count - 1.0).max(1.0);
        (key, Samples::error_of_estimate(variance * repeats))
    })
}

impl StandInSums {
    fn of(tables: &Tables, stand_in: &StandInRow) -> Self {
        let mut totals = FxHashMap::<_, Total>::default();
        for (_, node) in &stand_in.nodes {
            for key in keys_of(tables, node) {
                *totals.entry(key).or_default() += Total::once(node.time.duration());
            }
        }
        Self { totals, replays: 0.0 }
    }
}
