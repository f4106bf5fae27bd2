//! What is wrong with the data, and so may be with the figures.

use serde::Serialize;

use super::short_names::ShortNames;
use super::tables::WorkRow;
use super::view::{Lane, View};
use super::words::{self, count, duration, moment};
use crate::activity::{Counts, MILLISECOND, Nanos, Role};

/// Vendors let one stream's kernels overlap by microseconds, but not by this much.
const IMPOSSIBLE_OVERLAP: Nanos = MILLISECOND;

#[derive(Debug, Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub message: String,
}

/// What was found while the trace was read.
pub fn on_reading(messages: &[String], counts: &Counts) -> Vec<Warning> {
    let messages = messages
        .iter()
        .map(|message| Warning { kind: "input", message: words::printable(message) });
    let losses = words::losses(counts).map(|losses| Warning {
        kind: "losses",
        message: format!("{losses}; time that seems idle may have had work in it"),
    });
    messages.chain(losses).collect()
}

pub fn on_records(view: &View<'_>, names: &ShortNames) -> Vec<Warning> {
    let found = [
        ("launches_without_work", launches_without_work(view)),
        ("impossible_duration", impossible_durations(view, names)),
    ];
    found
        .into_iter()
        .filter_map(|(kind, message)| Some(Warning { kind, message: message? }))
        .collect()
}

fn launches_without_work(view: &View<'_>) -> Option<String> {
    let tables = view.tables;
    let (mut launches, mut lacking, mut first) = (0, 0, Nanos::MAX);
    for (process, row) in tables.processes.iter().enumerate() {
        for call in row.calls.iter().filter(|call| view.has_call(process, call)) {
            let is_launch = tables.call_type_of(call).role == Role::LaunchKernel;
            launches += u64::from(is_launch && (call.lacks_work || call.work.get().is_some()));
            if call.lacks_work {
                (lacking, first) = (lacking + 1, call.time.start.min(first));
            }
        }
    }
    (lacking > 0).then(|| {
        format!(
            "{lacking} of {launches} launches have no work in the trace, the first at {}; \
             the GPU did more than the figures show",
            moment(tables.since_start(first))
        )
    })
}

fn impossible_durations(view: &View<'_>, names: &ShortNames) -> Option<String> {
    let overruns = Vec::from_iter(view.streams.iter().flat_map(|lane| overruns(view, lane)));
    let &(by, work) = overruns.iter().max_by_key(|(by, _)| by)?;
    let others = match overruns.len() - 1 {
        0 => String::new(),
        others => format!(", and so {}", count(others as f64, "other does", "others do")),
    };
    Some(format!(
        "`{}` at {} ends {} after the next kernels of its stream{others}; its duration of {} \
         cannot be true, and the figures include it",
        names.get(&view.tables.type_of(work).name),
        moment(view.tables.since_start(work.time.start)),
        duration(by as f64),
        duration(work.time.duration() as f64)
    ))
}

/// The kernels that end long after a later launch's on the same stream, and by how much.
fn overruns<'a>(view: &View<'a>, lane: &Lane) -> Vec<(Nanos, &'a WorkRow)> {
    let tables = view.tables;
    let kernels = || {
        view.all_in(lane).filter(|work| tables.is_kernel(work) && tables.stream_of(work).is_ordered)
    };
    let overrun = |(work, next): (&'a WorkRow, &WorkRow)| {
        // A graph's branches do run side by side.
        let is_later_launch = work.launch.get().is_some() && work.launch.get() < next.launch.get();
        let by = work.time.end.saturating_sub(next.time.end);
        (is_later_launch && by >= IMPOSSIBLE_OVERLAP && view.has(work)).then_some((by, work))
    };
    kernels().zip(kernels().skip(1)).filter_map(overrun).collect()
}
