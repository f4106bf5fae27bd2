//! The FLOP/s that each worker achieves over its steps.

use std::collections::BTreeMap;

use serde::Serialize;

use super::operator_calls::{OperatorSum, operator_works};
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, WorkerId};

/// The arithmetic of one worker's main kind of step, over the whole length of those steps. The
/// names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Throughput {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub flops_per_s: f64,
    pub share_of_peak_flops: Option<f64>,
    pub is_upper_bound: bool,
    /// This share of the time of products, convolutions and attention has had its FLOPs counted.
    pub share_counted: f64,
}

/// Returns a row for each worker whose steps have operators with known arithmetic.
pub fn throughputs(view: &View<'_>, workers: &[Worker<'_>]) -> Vec<Throughput> {
    let tables = view.tables;
    let is_in_main_phase = |worker: &Worker<'_>, work: &WorkRow| {
        let steps = &worker.steps;
        let phase = tables.launch_of(work).and_then(|call| steps.phase_of_call(call.time.start));
        phase == Some(steps.main_phase)
    };
    let mut sums = BTreeMap::from_iter(
        workers.iter().map(|it| ((it.process, it.id.gpu), (it, OperatorSum::default(), 0.0))),
    );
    for (_, work, part) in operator_works(tables) {
        let stream = tables.stream_of(work);
        if part.counted_time > 0
            && let Some((worker, sum, counted)) = sums.get_mut(&(stream.process, stream.gpu))
            && view.is_in_scope(work)
            && is_in_main_phase(worker, work)
        {
            sum.add(part);
            if tables.class_of(work).multiplies_matrices() {
                *counted += part.time as f64;
            }
        }
    }
    let row = |(worker, sum, counted): (&Worker<'_>, OperatorSum, f64)| {
        let &(_, time) = worker.steps.phase_totals().get(&worker.steps.main_phase)?;
        let flops_per_s = sum.rates(time)[0]?;
        let indexes = view.indexes_in_scope(worker.list);
        let indexes = indexes.filter(|&it| is_in_main_phase(worker, &tables.works[it as usize]));
        let works = tables.weigh(indexes);
        let products = works.filter(|it| tables.class_of(it.work).multiplies_matrices());
        let all = saturating_sum(products.map(|product| product.time())) as f64;
        Some(Throughput {
            worker: worker.id,
            flops_per_s,
            share_of_peak_flops: sum.shares_of_peak(time)[0],
            is_upper_bound: sum.is_upper_bound,
            share_counted: if all > 0.0 { counted / all } else { 1.0 },
        })
    };
    sums.into_values().filter_map(row).collect()
}
