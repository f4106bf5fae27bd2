//! What it costs when an allocator has to give its cache back and try again.

use crate::analysis::interval_map::IntervalMap;
use crate::analysis::statistics::{add_saturating, saturating_sum};
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::timeline::idle;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Interval, Nanos};

/// The retries of one process after its start-up.
#[derive(Debug)]
pub struct Retries {
    pub count: usize,
    /// The time that they took on the host, and the part of it in which the GPU ran no kernel.
    pub host_ns: Nanos,
    pub idle_ns: Nanos,
    /// The length of the run after its start-up, and how many steps that has.
    pub run_ns: Nanos,
    pub steps: usize,
    /// These describe the longest retry.
    pub longest: Interval,
    pub requested_bytes: u64,
    pub source: Option<SourceLine>,
}

impl Retries {
    /// A retry does not say which GPU it was for, so all count for the process's main one.
    pub fn of(view: &View<'_>, worker: &Worker<'_>) -> Option<Self> {
        let (process, steps) = (&view.tables.processes[worker.process], &worker.steps);
        let retries = Vec::from_iter(process.retries.iter().filter(|retry| {
            worker.is_main
                && view.is_host_time_in_scope(worker.process, retry.time)
                && steps.phase_of_call(retry.time.start) != Some(Phase::StartUp)
        }));
        let longest = retries.iter().max_by_key(|retry| retry.time.duration())?;
        let times = IntervalMap::new(retries.iter().map(|retry| (retry.time, ())));
        let mut idle_ns = 0;
        for gap in idle::gaps_between_kernels(view, worker.list) {
            times.split(gap.time, |part, retry| {
                add_saturating(&mut idle_ns, retry.map_or(0, |()| part.duration()));
            });
        }
        let first = process.calls.partition_point(|call| call.time.start < longest.time.start);
        let calls = process.calls[first..].iter().take_while(|it| it.time.start < longest.time.end);
        let line = calls
            .filter(|call| call.thread == longest.thread)
            .find_map(|call| view.tables.stacks.telling_line(call.stack));
        let after_start_up = steps.stretches().filter(|&(phase, _)| phase != Phase::StartUp);
        Some(Self {
            count: retries.len(),
            host_ns: saturating_sum(retries.iter().map(|retry| retry.time.duration())),
            idle_ns,
            run_ns: saturating_sum(after_start_up.map(|(_, time)| time.duration())),
            steps: steps.steady().len(),
            longest: longest.time,
            requested_bytes: longest.bytes,
            source: line.map(|line| view.tables.stacks.source(line).clone()),
        })
    }
}
