//! What a rank spends a step on, and what it spends more on than the other ranks do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::{add_saturating, quantile};
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::analysis::tables::index::Interner;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::analysis::timeline::suspect::{Suspect, SuspectName};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::{Blame, HostActivity, Waste, WasteTotals};
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Interval, Nanos};

/// A rank keeps this many of its largest time sinks. Smaller ones could not explain any lateness.
const MAX_TIME_SINKS: usize = 64;
/// It also keeps this many of its longest stalls one by one.
const MAX_STALLS: usize = 512;

/// Where the time of one rank's mean steady step goes.
#[derive(Default)]
pub struct StepBreakdown {
    by_use: BTreeMap<TimeUse, Nanos>,
    by_sink: FxHashMap<TimeSink, Nanos>,
    /// Each stall has an index into `stall_sinks`.
    stalls: Vec<(Interval, usize)>,
    stall_sinks: Vec<TimeSink>,
    compute_by_step: Vec<Nanos>,
}

/// What some of a step's time is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TimeUse {
    Compute,
    Waste(Waste),
}

/// One thing, at one place in the program, that takes time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimeSink {
    pub time_use: TimeUse,
    pub suspect: SuspectName,
    /// This is what the samples of a stall show the host to be doing.
    pub activity: Option<HostActivity>,
    /// This is false for time in which the host made no call and was not sampled.
    pub has_own_line: bool,
    /// For a stall with no line of its own, this is the line of the first call after it.
    pub source: Option<SourceLine>,
    /// For a stall, this is the line of the last call before it.
    pub after: Option<SourceLine>,
}

/// What one rank spends more of a step on than the median rank does.
#[derive(Debug)]
pub struct Excess {
    pub sink: TimeSink,
    /// How much more the rank spends on everything with the same use as `sink`.
    pub in_use: Nanos,
    /// How much more the rank spends in `sink` itself.
    pub in_sink: Nanos,
}

/// A [`TimeSink`] by its indexes in the tables.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct SinkKey {
    time_use: TimeUse,
    suspect: Suspect,
    /// These are `source` and `after`.
    lines: [Option<LineId>; 2],
    activity: Option<HostActivity>,
    has_own_line: bool,
}

impl SinkKey {
    fn of_blame(blame: &Blame, tables: &Tables) -> Self {
        let activity = blame.sample.and_then(|sample| sample.activity);
        Self {
            time_use: TimeUse::Waste(blame.waste),
            suspect: blame.suspect,
            lines: [blame.stack, blame.stack_before].map(|stack| tables.stacks.telling_line(stack)),
            activity: if blame.waste == Waste::HostStall { activity } else { None },
            has_own_line: blame.sampled_stack().is_some()
                || matches!(blame.suspect, Suspect::Call { .. } | Suspect::Work { .. }),
        }
    }

    fn of_kernel(kernel: &WorkRow, tables: &Tables) -> Self {
        Self {
            time_use: TimeUse::Compute,
            suspect: Suspect::of_work(kernel),
            lines: [tables.stacks.telling_line(kernel.stack), None],
            activity: None,
            has_own_line: true,
        }
    }
}

impl TimeSink {
    fn named(key: SinkKey, tables: &Tables, names: &ShortNames) -> Self {
        let SinkKey { time_use, suspect, lines, activity, has_own_line } = key;
        let [source, after] = lines.map(|line| Some(tables.stacks.source(line?).clone()));
        Self {
            time_use,
            suspect: suspect.name(tables, names),
            activity,
            has_own_line,
            source,
            after,
        }
    }

    /// Returns the sink that stands for all kernels together.
    fn all_compute() -> Self {
        Self {
            time_use: TimeUse::Compute,
            suspect: SuspectName::default(),
            activity: None,
            has_own_line: true,
            source: None,
            after: None,
        }
    }

    /// Returns the line of the call, the work or the sampled code that takes the time.
    pub fn own_line(&self) -> Option<&SourceLine> {
        if self.has_own_line { self.source.as_ref() } else { None }
    }
}

impl StepBreakdown {
    pub fn of(
        view: &View<'_>,
        worker: &Worker<'_>,
        waste: &WasteTotals,
        names: &ShortNames,
    ) -> Self {
        let mut times = Vec::from_iter(time_by_sink(view, worker, waste));
        times.sort_by_key(|&(key, time)| (Reverse(time), key));

        let (tables, mut breakdown) = (view.tables, Self::default());
        for (key, time) in times {
            let time = time / worker.steps.steady().len() as Nanos;
            add_saturating(breakdown.by_use.entry(key.time_use).or_default(), time);
            if breakdown.by_sink.len() < MAX_TIME_SINKS {
                let sink = TimeSink::named(key, tables, names);
                add_saturating(breakdown.by_sink.entry(sink).or_default(), time);
            }
        }
        breakdown.keep_longest_stalls(waste, tables, names);
        breakdown.compute_by_step = compute_by_step(view, worker);
        breakdown
    }

    fn keep_longest_stalls(&mut self, waste: &WasteTotals, tables: &Tables, names: &ShortNames) {
        let mut stalls = Vec::from_iter(&waste.stalls);
        stalls.sort_by_key(|(time, ..)| Reverse(time.duration()));
        let mut keys = Interner::<SinkKey>::default();
        for &(time, blame) in stalls.into_iter().take(MAX_STALLS) {
            let (sink, _) = keys.insert_full(SinkKey::of_blame(&blame, tables));
            if sink < MAX_TIME_SINKS {
                self.stalls.push((time, sink));
            }
        }
        let keys = keys.into_iter().take(MAX_TIME_SINKS);
        self.stall_sinks = keys.map(|key| TimeSink::named(key, tables, names)).collect();
    }

    /// Returns the stalls during `time`, and all the compute of `step`.
    pub fn time_in(&self, time: Interval, step: Option<usize>) -> BTreeMap<TimeSink, Nanos> {
        let compute = step.and_then(|step| self.compute_by_step.get(step));
        let mut times = BTreeMap::from_iter(compute.map(|&time| (TimeSink::all_compute(), time)));
        for &(stall, sink) in &self.stalls {
            let part = stall.intersection(time).duration();
            if part > 0 {
                add_saturating(times.entry(self.stall_sinks[sink].clone()).or_default(), part);
            }
        }
        times
    }

    /// Finds the use of time with the largest excess, and then the sink with the largest in it.
    pub fn largest_excess_over(&self, others: &[&Self]) -> Option<Excess> {
        let excess = |own: Nanos, time_in: &dyn Fn(&Self) -> Option<&Nanos>| {
            let times = others.iter().map(|other| time_in(other).copied().unwrap_or(0));
            own.saturating_sub(quantile(times, 0.5))
        };
        let uses = self.by_use.iter();
        let (in_use, time_use) = uses
            .map(|(time_use, &own)| (excess(own, &|other| other.by_use.get(time_use)), *time_use))
            .max()?;
        let sinks = self.by_sink.iter().filter(|(sink, _)| sink.time_use == time_use);
        let (in_sink, sink) = sinks
            .map(|(sink, &own)| (excess(own, &|other| other.by_sink.get(sink)), sink))
            .max()?;
        Some(Excess { sink: sink.clone(), in_use, in_sink })
    }
}

/// Adds up the waste and the compute of all the steady steps.
fn time_by_sink(
    view: &View<'_>,
    worker: &Worker<'_>,
    waste: &WasteTotals,
) -> FxHashMap<SinkKey, Nanos> {
    let tables = view.tables;
    let mut times = FxHashMap::default();
    let mut add_time = |key, time| add_saturating(times.entry(key).or_default(), time);
    for (blame, &time) in &waste.time_by_activity {
        add_time(SinkKey::of_blame(blame, tables), time);
    }
    for work in view.works_in_scope(worker.list) {
        if tables.is_kernel(work) && !tables.type_of(work).is_communication {
            let time = work.time.intersection(worker.steps.steady_span()).duration();
            add_time(SinkKey::of_kernel(work, tables), time);
        }
    }
    times
}

fn compute_by_step(view: &View<'_>, worker: &Worker<'_>) -> Vec<Nanos> {
    let (tables, mut times) = (view.tables, vec![0; worker.steps.all.len()]);
    for work in view.works_in_scope(worker.list) {
        if tables.is_kernel(work) && !tables.type_of(work).is_communication {
            worker
                .steps
                .split(work.time, |step, part| add_saturating(&mut times[step], part.duration()));
        }
    }
    times
}
