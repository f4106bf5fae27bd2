//! Takes from the tables what is needed to compare each worker with the others.

use std::collections::BTreeMap;

use super::rank::{MIN_HANG, Rank, StepStats};
use super::step_breakdown::StepBreakdown;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::collectives::CollectiveInterner;
use crate::analysis::tables::index::OptionalIndex;
use crate::analysis::tables::rows::{CollectiveRecord, CollectiveRow, ProcessRow};
use crate::analysis::timeline::overlap::Overlap;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::suspect::Suspect;
use crate::analysis::timeline::view::{View, WorkList};
use crate::analysis::timeline::waste::WasteTotals;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::trace::activity::{Interval, Nanos, Operation};

/// Returns a rank for each process on each GPU. That includes the ones out of scope, because the
/// others wait for them all the same. `wastes` has an entry for each of `workers`.
pub fn ranks_in(
    view: &View<'_>,
    workers: &[Worker<'_>],
    wastes: &[WasteTotals],
    names: &ShortNames,
) -> Vec<Rank> {
    let tables = view.tables;
    let in_scope = workers.iter().zip(wastes).map(|(worker, waste)| (worker.id, (worker, waste)));
    let in_scope = BTreeMap::from_iter(in_scope);
    let mut busiest_last = Vec::from_iter(view.workers.iter());
    busiest_last.sort_by_key(|list| list.works.len());
    let main_gpus = BTreeMap::from_iter(busiest_last.iter().map(|list| (list.process, list.gpu)));
    let mut ranks = Vec::new();
    for list in view.workers.iter() {
        let Some(index) = list.process else { continue };
        let process = &tables.processes[index];
        let mut rank = Rank::new(WorkerId::in_view(view, index, list.gpu));
        let worker = in_scope.get(&rank.id).copied();
        let mut calls = process.calls.iter();
        if let Some(call) =
            calls.rfind(|call| !call.is_nested && tables.thread_of(call).launches_kernels)
        {
            let name = Suspect::of_call(call).name(tables, names);
            rank.last_call = Some((name, tables.stacks.user_source(call.stack).cloned()));
        }
        if !process.collectives.is_empty() {
            add_kernels(&mut rank, view, list, process, worker.map(|(worker, _)| worker));
        }
        // A range does not say which GPU waits with it, so it goes to its process's main one.
        if process.has_host_collectives && main_gpus[&list.process] == list.gpu {
            add_host_collectives(&mut rank, view, list, process, worker.map(|(worker, _)| worker));
        }
        if let Some((worker, waste)) = worker {
            rank.steps = Some(step_stats(&worker.steps));
            if !rank.kernels.is_empty() {
                rank.breakdown = StepBreakdown::of(view, worker, waste, names);
            }
        }
        ranks.push(rank);
    }
    ranks
}

/// `worker` is `None` if the rank is out of scope.
fn add_kernels(
    rank: &mut Rank,
    view: &View<'_>,
    list: &WorkList,
    process: &ProcessRow,
    worker: Option<&Worker<'_>>,
) {
    let tables = view.tables;
    let overlap = Overlap::of(view, view.all_works(list));
    let source = |stack: StackId| tables.stacks.user_source(stack).cloned().map(Box::new);
    let mut stand_in_counts = BTreeMap::<u32, u32>::new();
    for (stand_in, count) in tables.stand_in_counts(view.indexes_in_scope(list)) {
        for (index, _) in stand_in.nodes.iter().filter(|it| tables.type_of(&it.1).is_communication)
        {
            *stand_in_counts.entry(*index).or_default() += count as u32;
        }
    }
    for CollectiveRow { record, collective } in &process.collectives {
        match *record {
            CollectiveRecord::Kernel(index) => {
                let work = &tables.works[index as usize];
                if tables.stream_of(work).gpu != list.gpu {
                    continue;
                }
                let time = collective.time(work.time);
                let kernel = rank.add_kernel(collective.clone(), time);
                let step =
                    worker.and_then(|worker| worker.steps.step_of_call(tables.launch_time(work)));
                kernel.step = step.map_or(OptionalIndex::NONE, OptionalIndex::new);
                kernel.is_in_scope = view.is_in_scope(work);
                kernel.is_counted = kernel.is_in_scope
                    && worker.zip(step).is_some_and(|(worker, step)| worker.steps.is_counted(step));
                kernel.is_sampled = tables.replay_of(index).is_some();
                kernel.stands_in_for = stand_in_counts.get(&index).copied().unwrap_or(0);
                kernel.exposed = overlap.exposed_time(time);
                if time.duration() >= MIN_HANG {
                    kernel.source = source(work.stack);
                }
            }
            CollectiveRecord::Launch(call) => {
                let call = &process.calls[call as usize];
                // A launch does not say which GPU it is for, so it goes to its process's main one.
                if call.work.get().is_none() && worker.is_some_and(|worker| worker.is_main) {
                    let time = Interval::new(call.time.start, call.time.start);
                    rank.add_kernel(collective.clone(), time).source = source(call.stack);
                }
            }
        }
    }
}

/// Adds the ranges such as `gloo:all_reduce`. `worker` is `None` if the rank is out of scope.
fn add_host_collectives(
    rank: &mut Rank,
    view: &View<'_>,
    list: &WorkList,
    process: &ProcessRow,
    worker: Option<&Worker<'_>>,
) {
    let tables = view.tables;
    let kernels = view.all_works(list).filter(|work| tables.is_kernel(work));
    let busy = IntervalMap::new(kernels.map(|kernel| (kernel.time, ())));
    let (mut interner, mut last_end) = (CollectiveInterner::default(), 0);
    for range in process.ranges.iter().filter(|range| range.has_ended) {
        let name = tables.ranges.name(range.node);
        let Some(operation) = Operation::on_host(name) else { continue };
        // Gloo runs several at once. They all wait for the same rank, and that must count once.
        let time =
            Interval::new(range.time.start.max(last_end).min(range.time.end), range.time.end);
        last_end = last_end.max(time.end);
        let collective = rank.add_kernel(interner.intern_range(name, operation), time);
        let step = worker.and_then(|worker| worker.steps.step_of_call(range.time.start));
        collective.step = step.map_or(OptionalIndex::NONE, OptionalIndex::new);
        collective.is_in_scope = step.is_some() && time.intersection(view.time_in_scope) == time;
        collective.is_on_host = true;
        busy.split(time, |part, kernel| {
            if kernel.is_none() {
                collective.exposed += part.duration();
            }
        });
    }
}

fn step_stats(steps: &Steps) -> StepStats {
    let steady_time = saturating_sum(steps.steady().map(|step| steps.duration(step)));
    StepStats {
        were_found: steps.were_found(),
        count: steps.all.len(),
        warm_up: steps.warm_up,
        mean_ns: steady_time / steps.steady().len() as Nanos,
    }
}
