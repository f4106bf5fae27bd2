//! The tables about the run itself: its phases, its steps and its ranges' latencies.

use std::cmp::Reverse;

use gpufetto::command_line::reading::{Diagnosis, Phase, PhaseTime, Report, StepTimes};
use gpufetto::command_line::text;
use gpufetto::command_line::text::{moment, nanos};

use super::table::{Table, largest_in_order, share};

/// Returns the diagnosis of a report whose inputs have stacks and nothing else to tell of.
pub fn only_stacks(report: &Report) -> Option<&Diagnosis> {
    report.hang.as_ref().filter(|_| report.phases.is_empty() && report.memory.is_empty())
}

pub fn why_saved(report: &Report) -> Option<String> {
    if report.saved_for.is_empty() {
        return None;
    }
    Some(format!("This is what `record --last` saved on: {}.", report.saved_for.join(", ")))
}

/// Returns a table for the main worker, and if `all` is set also for the first of the others.
pub fn phases(report: &Report, top: usize, all: bool) -> Vec<Table> {
    let mut workers = Vec::from_iter(report.phases.chunk_by(|one, next| one.worker == next.worker));
    let (count, main) = (workers.len(), report.main_worker());
    workers.sort_by_key(|times| Some(times[0].worker) != main);
    workers.truncate(if all { top } else { 1 });
    let table = |times: &&[PhaseTime]| {
        let whole: u64 = times.iter().map(|time| time.total_ns).sum();
        let others = if count > 1 { format!(", one of {count}") } else { String::new() };
        let title = format!("Where the {} went ({}{others})", nanos(whole), times[0].worker.name());
        // A profiler's window begins and ends a little outside its steps, which says nothing.
        let is_edge = |phase| matches!(phase, Phase::BeforeSteps | Phase::AfterSteps);
        let shown =
            || times.iter().filter(|time| !is_edge(time.phase) || time.total_ns > whole / 1000);
        Table::new(title, ["time", "share", "GPU idle", "count", "phase"], shown(), |time| {
            // The GPU may have run work that was launched before the recording, and is not in it.
            let is_unknown = time.phase == Phase::BeforeSteps && time.idle_ns == time.total_ns;
            let idle = if is_unknown { "?".to_owned() } else { share(time.idle_ns, time.total_ns) };
            let count = if time.count == 0 { String::new() } else { time.count.to_string() };
            [nanos(time.total_ns), share(time.total_ns, whole), idle, count, time.title.clone()]
        })
        .with_bars(shown().map(|time| time.total_ns))
    };
    workers.iter().map(table).collect()
}

/// Returns the steps of the `top` slowest workers, in the report's own order.
pub fn shown_steps(report: &Report, top: usize) -> Vec<&StepTimes> {
    largest_in_order(&report.steps, top, |steps| steps.main.median_ns)
}

pub fn steps(report: &Report, top: usize) -> Table {
    let workers = shown_steps(report, top).into_iter();
    let kinds = workers.flat_map(|steps| steps.kinds.iter().map(move |kind| (steps, kind)));
    let header =
        ["median", "p10", "p90", "longest", "count", "process, kind, and what marks the steps"];
    Table::new("Steps after the warm-up", header, kinds, |(steps, kind)| {
        let mut words = format!("{}: {}", steps.worker.name(), kind.phase.title(true));
        if kind.phase == steps.kinds[0].phase {
            words += &match &steps.range {
                Some(range) => format!(", by the range {}", text::name(range)),
                None => ", by repeating kernels".to_owned(),
            };
        }
        let lengths = kind.lengths;
        let [median, p10, p90, longest] =
            [lengths.median_ns, lengths.p10_ns, lengths.p90_ns, lengths.max_ns].map(nanos);
        [median, p10, p90, longest, kind.count.to_string(), words]
    })
}

/// Shows the main process's ranges. By default that is only for a server, whose users wait for them.
pub fn latencies(report: &Report, top: usize, all: bool) -> Table {
    let is_shown = all || report.phases.iter().any(|time| time.phase.is_serving());
    let pid = report.main_worker().map(|worker| worker.pid);
    let rows = report.latencies.iter().filter(|latency| is_shown && Some(latency.pid) == pid);
    let title = "Latency by range, from its start to the end of its GPU work";
    Table::new(title, ["median", "p99", "calls", "range"], rows.take(top), |latency| {
        [
            nanos(latency.median_ns),
            nanos(latency.p99_ns),
            latency.calls.to_string(),
            text::name(&latency.name),
        ]
    })
}

pub fn slow_steps(report: &Report, top: usize) -> Table {
    let workers = report.steps.iter();
    let mut slow = Vec::from_iter(
        workers.flat_map(|steps| steps.outliers.iter().map(move |step| (steps.worker, step))),
    );
    slow.sort_by_key(|(_, step)| Reverse(step.span.duration_ns));
    let header = ["time", "at", "step", "process"];
    Table::new("Slow steps", header, slow.into_iter().take(top), |(worker, slow)| {
        [
            nanos(slow.span.duration_ns),
            moment(slow.span.at_ns),
            slow.step.to_string(),
            worker.name(),
        ]
    })
}

pub fn critical_path(report: &Report, top: usize) -> Table {
    let title =
        if report.steps.is_empty() { "Critical path" } else { "Critical path of a typical step" };
    let header = ["compute", "communication", "copies", "host", "waiting", "at", "process"];
    Table::new(title, header, report.critical_path.iter().take(top), |path| {
        let part = |time| format!("{} ({})", nanos(time), share(time, path.span.duration_ns));
        let [compute, communication, copies, host, waiting] =
            [path.compute_ns, path.communication_ns, path.copies_ns, path.host_ns, path.waiting_ns]
                .map(part);
        [compute, communication, copies, host, waiting, moment(path.span.at_ns), path.worker.name()]
    })
}
