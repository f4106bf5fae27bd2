//! Estimates the waste inside the replays that were not sampled, from the samples that stand in for
//! them.
//!
//! Only what a graph does at each replay is scaled up. A late host or a kernel that was held back
//! belongs to the one replay that had it.

use std::collections::BTreeMap;

use super::idle::{Gap, GapExplainer, IdleCause, MIN_HELD_BACK};
use super::overlap::Overlap;
use super::view::View;
use super::waste::{Blame, Waste, WasteTotals};
use super::worker::Worker;
use crate::analysis::tables::rows::StandInRow;
use crate::trace::activity::{Coverage, Interval};

pub fn add_replayed_waste<'v>(
    view: &View<'v>,
    worker: &Worker<'_>,
    explainer: &GapExplainer<'v, '_>,
    totals: &mut WasteTotals,
) {
    let tables = view.tables;
    if tables.replays.is_empty() {
        return;
    }
    let mut by_phase = BTreeMap::<_, Vec<u32>>::new();
    for (index, replay) in view.replays_in_scope(worker.list) {
        if let Some(phase) = worker.steps.phase_of_call(tables.launch_time(&replay.whole)) {
            by_phase.entry(phase).or_default().push(index);
        }
    }
    let overlap = Overlap::of(view, view.all_works(worker.list));
    for (phase, indexes) in by_phase {
        for (stand_in, count) in tables.stand_in_counts(indexes.into_iter()) {
            let mut add = |part, blame| totals.add_estimate(phase, part, blame, count);
            for (time, node) in overlap.communication_in(stand_in) {
                let blame = Blame::on_work(Waste::ExposedCommunication, node);
                overlap.for_each_exposed(time, |part| add(part, blame));
            }
            blame_gaps(view, worker, explainer, stand_in, add);
        }
    }
}

/// Calls `visit` with each wasted part of the gaps between a sample's kernels.
fn blame_gaps<'v>(
    view: &View<'v>,
    worker: &Worker<'_>,
    explainer: &GapExplainer<'v, '_>,
    sample: &StandInRow,
    mut visit: impl FnMut(Interval, Blame),
) {
    let tables = view.tables;
    let mut busy = Coverage::since(Some(sample.time.start));
    let works = view.works_in_window(worker.list, sample.time);
    let kernels = works.filter(|work| tables.is_kernel(work)).map(|work| (work.time, Some(work)));
    let end = Interval::new(sample.time.end, sample.time.end);
    for (time, next) in kernels.chain([(end, None)]) {
        let Some(time) = busy.add(time) else { continue };
        explainer.explain(Gap { time, next }, |part, cause| match (cause, next) {
            (IdleCause::Copy(Some(copy)), _) if !tables.type_of(copy).is_transfer() => {}
            (IdleCause::Copy(Some(copy)), _) if copy.is_large() => {
                visit(part, Blame::on_large_copy(tables, copy));
            }
            (IdleCause::Copy(_) | IdleCause::OtherStream | IdleCause::Latency, Some(next))
                if part.duration() < MIN_HELD_BACK =>
            {
                visit(part, Blame::on_work(Waste::ShortGaps, next));
            }
            _ => {}
        });
    }
}
