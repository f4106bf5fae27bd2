//! How long the program's own ranges take, from their start on the host to the end of their GPU
//! work. The names of the fields are keys of `--json`.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::view::{View, WorkList};
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::analysis::tables::rows::RangeRow;
use crate::trace::activity::{Name, Nanos};

/// Each launch is compared with the ranges that are open, so only this many of them are followed.
const MAX_OPEN: usize = 64;

/// All the openings of the ranges of one name in one process.
#[derive(Debug, Serialize)]
pub struct RangeLatency {
    pub rank: Option<u32>,
    pub pid: u32,
    pub name: Name,
    /// This counts only the openings that launched work.
    pub calls: usize,
    pub median_ns: Nanos,
    pub p99_ns: Nanos,
}

/// Returns for each process the `top` names that take the most time, in that order.
pub fn range_latencies(view: &View<'_>, top: usize) -> Vec<RangeLatency> {
    let mut lists_by_process = vec![Vec::new(); view.tables.processes.len()];
    for list in view.workers.iter() {
        if let Some(process) = list.process {
            lists_by_process[process].push(list);
        }
    }
    let mut rows = Vec::new();
    for (index, process) in view.tables.processes.iter().enumerate() {
        if !process.ranges.iter().any(|range| range.is_annotation) {
            continue;
        }
        let mut by_name = Vec::from_iter(latencies_by_name(view, index, &lists_by_process[index]));
        by_name.sort_by_cached_key(|(name, times)| {
            (Reverse(saturating_sum(times.iter().flatten().copied())), *name)
        });
        for (name, [unsampled, sampled]) in by_name.into_iter().take(top) {
            // Sampling a replay makes it longer, and comes just often enough to set the p99.
            let times = if unsampled.is_empty() { &sampled } else { &unsampled };
            let [median_ns, p99_ns] =
                [0.5, 0.99].map(|share| quantile(times.iter().copied(), share));
            let (rank, pid) = (process.identity.rank, process.identity.pid);
            rows.push(RangeLatency {
                rank,
                pid,
                name: name.clone(),
                calls: unsampled.len() + sampled.len(),
                median_ns,
                p99_ns,
            });
        }
    }
    rows
}

/// `index` is that of a process, and `lists` has its work on each GPU. For each name, the openings
/// with no sampled replay come first, and then those with one.
fn latencies_by_name<'v>(
    view: &View<'v>,
    index: usize,
    lists: &[&WorkList],
) -> FxHashMap<&'v Name, [Vec<Nanos>; 2]> {
    let (tables, process) = (view.tables, &view.tables.processes[index]);
    let mut work_ends = vec![0; process.calls.len()];
    for work in lists.iter().flat_map(|list| view.all_works(list)) {
        if let Some(call) = work.launch.get() {
            work_ends[call] = work.time.end.max(work_ends[call]);
        }
    }

    let replays = lists.iter().flat_map(|list| view.replays_in_scope(list));
    let samples = replays.filter(|(_, replay)| replay.is_slowed());
    let mut samples = Vec::from_iter(samples.map(|(_, replay)| tables.launch_time(&replay.whole)));
    samples.sort();

    let mut by_name = FxHashMap::<_, [Vec<Nanos>; 2]>::default();
    let mut close = |(range, work_end): (&RangeRow, Nanos)| {
        if work_end > range.time.start && view.is_host_time_in_scope(index, range.time) {
            let next = samples.get(samples.partition_point(|&time| time < range.time.start));
            let has_sample = next.is_some_and(|&time| time < range.time.end);
            let times = by_name.entry(tables.ranges.name(range.node)).or_default();
            times[usize::from(has_sample)].push(work_end - range.time.start);
        }
    };
    let mut coming =
        process.ranges.iter().filter(|range| range.is_annotation && range.has_ended).peekable();
    let mut open: Vec<(&RangeRow, Nanos)> = Vec::new();
    for (call, work_end) in process.calls.iter().zip(work_ends).filter(|&(_, end)| end > 0) {
        let now = call.time.start;
        open.extract_if(.., |(range, _)| range.time.end <= now).for_each(&mut close);
        while let Some(range) = coming.next_if(|range| range.time.start <= now) {
            if range.time.end > now && open.len() < MAX_OPEN {
                open.push((range, 0));
            }
        }
        // Autograd's threads launch on behalf of the thread that called `backward()`.
        let is_autograd = tables.thread_of(call).is_autograd;
        for (range, end) in &mut open {
            if range.thread == call.thread || is_autograd {
                *end = work_end.max(*end);
            }
        }
    }
    open.into_iter().for_each(close);
    by_name
}
