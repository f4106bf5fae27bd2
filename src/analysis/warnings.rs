//! What is wrong with the data, and so may be with the figures.

use serde::Serialize;

use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::timeline::view::{Lane, View};
use crate::text::{self, count, duration, moment};
use crate::trace::activity::{Counts, GraphNames, Interval, MILLISECOND, Nanos, Role};

/// Vendors let one stream's kernels overlap by microseconds, but not by this much.
const IMPOSSIBLE_OVERLAP: Nanos = MILLISECOND;

#[derive(Debug, Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub message: String,
}

/// What was found while the trace was read.
pub fn on_reading(messages: &[String], counts: &Counts) -> Vec<Warning> {
    let messages =
        messages.iter().map(|message| Warning { kind: "input", message: text::printable(message) });
    let losses = text::losses(counts).map(|losses| Warning {
        kind: "losses",
        message: format!("{losses}; time that seems idle may have had work in it"),
    });
    messages.chain(losses).collect()
}

/// What is wrong with the records themselves.
#[derive(Default)]
pub struct Faults {
    launches: u64,
    launches_without_work: u64,
    /// They count among the launches only if some of them have no work.
    graph_launches: u64,
    is_graph_without_work: bool,
    first_without_work: Option<Nanos>,
    overruns: usize,
    /// By how much, with the kernel's time and name.
    worst_overrun: Option<(Nanos, Interval, String)>,
    whole_replays: usize,
}

impl Faults {
    pub fn find(view: &View<'_>, names: &ShortNames) -> Self {
        let tables = view.tables;
        let overruns = Vec::from_iter(view.streams.iter().flat_map(|lane| overruns(view, lane)));
        let worst = overruns.iter().max_by_key(|(by, _)| by);
        let mut faults = Self {
            overruns: overruns.len(),
            worst_overrun: worst
                .map(|&(by, work)| (by, work.time, names.get(&tables.type_of(work).name))),
            whole_replays: whole_replays(view),
            ..Self::default()
        };
        for (process, row) in tables.processes.iter().enumerate() {
            for call in row.calls.iter().filter(|call| view.has_call(process, call)) {
                let role = tables.call_type_of(call).role;
                if call.lacks_work || call.work.get().is_some() {
                    faults.launches += u64::from(role == Role::LaunchKernel);
                    faults.graph_launches += u64::from(role == Role::LaunchGraph);
                }
                if call.lacks_work {
                    faults.is_graph_without_work |= role == Role::LaunchGraph;
                    faults.launches_without_work += 1;
                    faults.note_launch_without_work(Some(call.time.start));
                }
            }
        }
        faults
    }

    fn note_launch_without_work(&mut self, time: Option<Nanos>) {
        self.first_without_work = self.first_without_work.into_iter().chain(time).min();
    }

    pub fn add(&mut self, other: Self) {
        self.launches += other.launches;
        self.launches_without_work += other.launches_without_work;
        self.graph_launches += other.graph_launches;
        self.is_graph_without_work |= other.is_graph_without_work;
        self.note_launch_without_work(other.first_without_work);
        self.overruns += other.overruns;
        self.whole_replays += other.whole_replays;
        self.worst_overrun = self.worst_overrun.take().max(other.worst_overrun);
    }

    /// `origin` is the time of the first event.
    pub fn warnings(self, origin: Nanos) -> impl Iterator<Item = Warning> {
        let Self { mut launches, launches_without_work: lacking, overruns, .. } = self;
        if self.is_graph_without_work {
            launches += self.graph_launches;
        }
        let without_work = self.first_without_work.map(|first| Warning {
            kind: "launches_without_work",
            message: format!(
                "{lacking} of {launches} launches have no work in the trace, the first at {}; \
                 the GPU did more than the figures show",
                moment(first.saturating_sub(origin))
            ),
        });
        let others = match overruns.saturating_sub(1) {
            0 => String::new(),
            others => format!(", and so {}", count(others as f64, "other does", "others do")),
        };
        let impossible = self.worst_overrun.map(|(by, time, name)| Warning {
            kind: "impossible_duration",
            message: format!(
                "`{name}` at {} ends {} after the next kernels of its stream{others}; its duration \
                 of {} cannot be true, and the figures include it",
                moment(time.start.saturating_sub(origin)),
                duration(by as f64),
                duration(time.duration() as f64)
            ),
        });
        let whole_graphs = (self.whole_replays > 0).then(|| Warning {
            kind: "whole_graphs",
            message: format!(
                "{} recorded whole. Each counts as one kernel, so the idle time, copies and \
                 communication inside it do not show",
                count(self.whole_replays as f64, "graph replay was", "graph replays were")
            ),
        });
        without_work.into_iter().chain(impossible).chain(whole_graphs)
    }
}

fn whole_replays(view: &View<'_>) -> usize {
    let is_whole =
        Vec::from_iter(view.tables.work_types.iter().map(|it| GraphNames::is_one(&it.name)));
    if !is_whole.contains(&true) {
        return 0;
    }
    let works = view.streams.iter().flat_map(|lane| view.all_in(lane));
    works.filter(|work| is_whole[work.work_type as usize] && view.has(work)).count()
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
