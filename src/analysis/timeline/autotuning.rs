//! Finds the times in which a compiler has the GPU, to time its candidates for a kernel.

use super::view::{View, WorkList};
use super::waste::MIN_STALL;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::meanings::Meaning;
use crate::trace::activity::Interval;

/// Returns each run of kernels that were all launched from within a compiler. A stall ends a run,
/// since its samples say more about it.
pub fn find(view: &View<'_>, list: &WorkList) -> IntervalMap<()> {
    let tables = view.tables;
    let mut runs: Vec<Interval> = Vec::new();
    let mut is_in_run = false;
    for kernel in view.works_in_scope(list).filter(|work| tables.is_kernel(work)) {
        let is_candidate = tables.stacks.meanings(kernel.stack).has(Meaning::Compilation)
            && !tables.type_of(kernel).is_communication;
        match runs.last_mut() {
            _ if !is_candidate => {}
            Some(run) if is_in_run && kernel.time.start.saturating_sub(run.end) < MIN_STALL => {
                *run = run.union(kernel.time);
            }
            _ => runs.push(kernel.time),
        }
        is_in_run = is_candidate;
    }
    IntervalMap::new(runs.into_iter().map(|run| (run, ())))
}
