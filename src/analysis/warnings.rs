//! What is wrong with the data, and so may be wrong with the figures.

use std::collections::BTreeSet;

use serde::Serialize;

use super::kernels::metrics::sharing::sign_of_sharing;
use super::short_names::ShortNames;
use super::tables::range_tree::MAX_RANGE_DEPTH;
use super::tables::rows::WorkRow;
use super::timeline::view::{View, WorkList};
use super::timeline::worker::WorkerId;
use crate::text;
use crate::trace::activity::{Count, Counts, GraphNames, Interval, MILLISECOND, Nanos, Role};

/// Vendors let the kernels of one stream overlap by microseconds, but never by this much.
const IMPOSSIBLE_OVERLAP: Nanos = MILLISECOND;

/// A reason to doubt a report. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Warning {
    pub kind: WarningKind,
    /// This is safe to print.
    pub message: String,
}

/// The manual's page on `report` explains each kind. Programs rely on their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    Input,
    Losses,
    LaunchesWithoutWork,
    ImpossibleDuration,
    WholeGraphs,
    DeepRanges,
    UnalignedRanks,
    KernelMetrics,
    Steps,
}

impl Warning {
    /// Returns a warning for each message from reading the inputs, and one for any records lost.
    pub fn from_reading(messages: &[String], counts: &Counts) -> Vec<Self> {
        let about_input =
            |message: &String| Self { kind: WarningKind::Input, message: text::printable(message) };
        let mut warnings = Vec::from_iter(messages.iter().map(about_input));
        if let Some(losses) = text::losses(counts) {
            let message = format!("{losses}; time that seems idle may have had work in it");
            warnings.push(Self { kind: WarningKind::Losses, message });
        }
        if let lost @ 1.. = counts[Count::DroppedKernelMetrics] {
            let lost = text::count(
                lost as f64,
                "sample of kernel metrics was",
                "samples of kernel metrics were",
            );
            let message = format!("{lost} lost; the figures come from the others");
            warnings.push(Self { kind: WarningKind::KernelMetrics, message });
        }
        warnings
    }

    /// Returns a warning if there are ranks whose collectives could not be lined up with others'.
    pub fn of_unaligned_ranks(ranks: &BTreeSet<WorkerId>) -> Option<Self> {
        if ranks.is_empty() {
            return None;
        }
        let names = Vec::from_iter(ranks.iter().map(|id| text::process(id.rank, id.pid)));
        let message = format!(
            "the files do not number their collectives, and some of those of {} do not line up \
             with another rank's, so they are not paired; record the same steps on all ranks",
            text::list(&names)
        );
        Some(Self { kind: WarningKind::UnalignedRanks, message })
    }
}

/// What is wrong with the records themselves. Those of several tables can be added up.
#[derive(Default)]
pub struct RecordProblems {
    kernel_launches: u64,
    graph_launches: u64,
    launches_without_work: u64,
    has_graph_without_work: bool,
    first_launch_without_work: Option<Nanos>,
    overruns: usize,
    worst_overrun: Option<Overrun>,
    whole_replays: usize,
    has_deep_ranges: bool,
    /// This has a message for each GPU whose kernel metrics may include other processes.
    shared_gpus: BTreeSet<String>,
}

/// A kernel that ends long after a later kernel of its own stream.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Overrun {
    by: Nanos,
    time: Interval,
    kernel: String,
}

impl RecordProblems {
    /// `short_names` is called only if a kernel has to be named.
    pub fn find<'n>(view: &View<'_>, short_names: impl FnOnce() -> &'n ShortNames) -> Self {
        let tables = view.tables;
        let overruns =
            Vec::from_iter(view.streams.iter().flat_map(|stream| overruns(view, stream)));
        let worst_overrun = overruns.iter().max_by_key(|(by, _)| by).map(|&(by, work)| Overrun {
            by,
            time: work.time,
            kernel: short_names().get(&tables.type_of(work).name),
        });
        let mut problems = Self {
            overruns: overruns.len(),
            worst_overrun,
            whole_replays: count_whole_replays(view),
            has_deep_ranges: tables.ranges.was_too_deep(),
            shared_gpus: view.gpus.iter().filter_map(|gpu| sign_of_sharing(view, gpu)).collect(),
            ..Self::default()
        };
        for (process, row) in tables.processes.iter().enumerate() {
            for call in row.calls.iter().filter(|call| view.is_call_in_scope(process, call)) {
                let role = tables.call_type_of(call).role;
                if call.lacks_work || call.work.get().is_some() {
                    problems.kernel_launches += u64::from(role == Role::LaunchKernel);
                    problems.graph_launches += u64::from(role == Role::LaunchGraph);
                }
                if call.lacks_work {
                    problems.has_graph_without_work |= role == Role::LaunchGraph;
                    problems.launches_without_work += 1;
                    problems.note_launch_without_work(call.time.start);
                }
            }
        }
        problems
    }

    fn note_launch_without_work(&mut self, time: Nanos) {
        let first = self.first_launch_without_work.get_or_insert(time);
        *first = time.min(*first);
    }

    pub fn add(&mut self, other: Self) {
        self.kernel_launches += other.kernel_launches;
        self.graph_launches += other.graph_launches;
        self.launches_without_work += other.launches_without_work;
        self.has_graph_without_work |= other.has_graph_without_work;
        if let Some(time) = other.first_launch_without_work {
            self.note_launch_without_work(time);
        }
        self.overruns += other.overruns;
        self.worst_overrun = self.worst_overrun.take().max(other.worst_overrun);
        self.whole_replays += other.whole_replays;
        self.has_deep_ranges |= other.has_deep_ranges;
        self.shared_gpus.extend(other.shared_gpus);
    }

    /// The times in the messages count from `first_event`.
    pub fn into_warnings(self, first_event: Nanos) -> Vec<Warning> {
        let mut warnings = Vec::new();
        let mut warn = |kind, message| warnings.push(Warning { kind, message });
        let moment = |time: Nanos| text::moment(time.saturating_sub(first_event));
        if let Some(first) = self.first_launch_without_work {
            // The launches of graphs are part of the total only if some of them lack their work.
            let graphs = if self.has_graph_without_work { self.graph_launches } else { 0 };
            let message = format!(
                "{} of {} launches have no work in the trace, the first at {}; the GPU did more \
                 than the figures show",
                self.launches_without_work,
                self.kernel_launches + graphs,
                moment(first)
            );
            warn(WarningKind::LaunchesWithoutWork, message);
        }
        if let Some(Overrun { by, time, kernel }) = self.worst_overrun {
            let others = match self.overruns - 1 {
                0 => String::new(),
                others => {
                    format!(", and so {}", text::count(others as f64, "other does", "others do"))
                }
            };
            let message = format!(
                "`{kernel}` at {} ends {} after the next kernels of its stream{others}; its \
                 duration of {} cannot be true, and the figures include it",
                moment(time.start),
                text::nanos(by),
                text::nanos(time.duration())
            );
            warn(WarningKind::ImpossibleDuration, message);
        }
        if self.whole_replays > 0 {
            let message = format!(
                "{} recorded whole. Each counts as one kernel, so the idle time, copies and \
                 communication inside it do not show",
                text::count(self.whole_replays as f64, "graph replay was", "graph replays were")
            );
            warn(WarningKind::WholeGraphs, message);
        }
        if self.has_deep_ranges {
            let message = format!(
                "ranges nest deeper than the limit of {MAX_RANGE_DEPTH}, so the deeper ones are \
                 shown side by side; the program may begin ranges that it never ends"
            );
            warn(WarningKind::DeepRanges, message);
        }
        self.shared_gpus.into_iter().for_each(|message| warn(WarningKind::KernelMetrics, message));
        warnings
    }
}

fn count_whole_replays(view: &View<'_>) -> usize {
    let types = view.tables.work_types.iter();
    let is_whole_replay =
        Vec::from_iter(types.map(|work_type| GraphNames::is_one(&work_type.name)));
    if !is_whole_replay.contains(&true) {
        return 0;
    }
    view.weighted_works().filter(|it| is_whole_replay[it.work.work_type as usize]).count()
}

/// Returns each kernel that ends long after the kernel of a later launch, and by how much it does.
fn overruns<'a>(view: &View<'a>, stream: &WorkList) -> Vec<(Nanos, &'a WorkRow)> {
    let tables = view.tables;
    let is_ordered_kernel =
        |work: &&WorkRow| tables.is_kernel(work) && tables.stream_of(work).is_ordered;
    let kernels = || view.all_works(stream).filter(is_ordered_kernel);
    let mut overruns = Vec::new();
    for (kernel, next) in kernels().zip(kernels().skip(1)) {
        // The branches of one graph do run side by side, so they are not compared.
        let is_later_launch =
            kernel.launch.get().is_some() && kernel.launch.get() < next.launch.get();
        let by = kernel.time.end.saturating_sub(next.time.end);
        if is_later_launch && by >= IMPOSSIBLE_OVERLAP && view.is_in_scope(kernel) {
            overruns.push((by, kernel));
        }
    }
    overruns
}
