//! All that a report says about the memory of one process on one GPU.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;

use super::failure::LastFailure;
use super::growth::{Growth, comparable_steps};
use super::holders::{HeldByLine, HeldByOrigin};
use super::retries::Retries;
use crate::analysis::tables::memory::{MemoryRows, ProfileRow};
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::text;
use crate::trace::activity::memory::{MemoryCounter, Origin};
use crate::trace::activity::{GpuCounter, Interval, Nanos};

/// The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct MemoryUsage {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub measure: Measure,
    pub peak_bytes: u64,
    /// The moment of the peak, with its step and the ranges that were open.
    #[serde(flatten)]
    pub span: TimeSpan,
    pub step: Option<usize>,
    pub range: Option<String>,
    /// What PyTorch had reserved at the peak, and how much of that was not allocated.
    pub reserved_bytes: Option<u64>,
    pub unused_bytes: Option<u64>,
    /// What else was in use on the GPU at the peak: the context, and any other process.
    pub rest_bytes: Option<u64>,
    pub capacity_bytes: Option<u64>,
    /// This is 0 if nothing grows steadily, and `None` if there are too few steps to tell.
    pub growth_bytes_per_step: Option<u64>,
    /// This is true if what was allocated before the recording is not counted.
    pub is_since_start: bool,
    /// This is true if events were lost, so that the peak and its lines may be wrong.
    pub is_uncertain: bool,
    /// The lines and origins are those of this many bytes. That is the peak, unless the trace was
    /// cut before its profile, or the scope leaves that out.
    pub profiled_bytes: Option<u64>,
    pub lines: Vec<HeldByLine>,
    pub origins: Vec<HeldByOrigin>,
    #[serde(skip)]
    pub growth: Option<Growth>,
    /// How much was in use on the GPU at the last high, as far as that is known.
    #[serde(skip)]
    pub last_used_bytes: u64,
    #[serde(skip)]
    pub failure: Option<LastFailure>,
    #[serde(skip)]
    pub retries: Option<Retries>,
}

/// What the peak and the growth are figures of. Programs rely on the names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// The bytes that PyTorch's allocator has handed out.
    Pytorch,
    /// The bytes that the process holds from the driver.
    Driver,
    /// The bytes in use on the whole GPU, according to its counter.
    Gpu,
}

/// What the tables have about the memory of one process on one GPU, within the scope.
pub struct MemoryInScope<'v> {
    view: &'v View<'v>,
    process: usize,
    gpu: u32,
    measure: Measure,
    /// The values of the measure, at all times.
    series: Cow<'v, [(Nanos, u64)]>,
    pub rows: Option<&'v MemoryRows>,
    profiles: Vec<&'v ProfileRow>,
    /// The failure of which the process died before it could list the holders.
    fatal_failure: Option<&'v ProfileRow>,
}

impl MemoryUsage {
    /// Returns the one that failed first, or else grows fastest, or else has the highest peak.
    pub fn most_pressing(all: &[Self]) -> Option<&Self> {
        all.iter().min_by_key(|usage| {
            let failure = usage.failure.as_ref().map(|it| (!it.went_on, Reverse(it.time)));
            Reverse((failure, usage.growth_bytes_per_step.unwrap_or(0), usage.peak_bytes))
        })
    }
}

impl<'v> MemoryInScope<'v> {
    /// Returns one for each process and GPU that the tables say anything about.
    pub fn all_of(view: &'v View<'v>) -> impl Iterator<Item = Self> {
        let with_rows = view
            .tables
            .processes
            .iter()
            .enumerate()
            .flat_map(|(index, process)| process.memory.keys().map(move |&gpu| (index, gpu)));
        let with_work = view.workers.iter().filter_map(|list| Some((list.process?, list.gpu)));
        let pairs = BTreeSet::from_iter(with_rows.chain(with_work)).into_iter();
        pairs.filter_map(|(process, gpu)| Self::of(view, process, gpu))
    }

    fn of(view: &'v View<'v>, process: usize, gpu: u32) -> Option<Self> {
        let row = &view.tables.processes[process];
        let rows = row.memory.get(&gpu);
        let counter = |counter| rows?.counters.get(&counter).map(|it| Cow::Borrowed(&it.0[..]));
        let profiles = rows.map_or(&[][..], |rows| &rows.profiles);
        let of_driver = || Some((Measure::Driver, counter(MemoryCounter::Held)?));
        let of_gpu = || Some((Measure::Gpu, used_by_one_process(view, gpu)?.into()));
        // A program may fail at its first allocation.
        let of_nothing = || profiles.first().map(|_| (Measure::Driver, Cow::default()));
        let (measure, series) = match counter(MemoryCounter::PyTorchAllocated) {
            Some(series) => (Measure::Pytorch, series),
            None if row.has_joined_mid_run && profiles.is_empty() => of_gpu().or_else(of_driver)?,
            None => of_driver().or_else(of_gpu).or_else(of_nothing)?,
        };
        let is_comparable = |it: &&ProfileRow| it.cache.is_some() == (measure == Measure::Pytorch);
        let is_in_scope = |it: &&ProfileRow| is_in_scope(view, process, it.time);
        let in_scope = profiles.iter().filter(is_in_scope);
        let fatal_failure = in_scope.clone().rfind(|it| it.lacks_holders);
        let profiles = in_scope.filter(is_comparable).filter(|it| !it.lacks_holders).collect();
        Some(Self { view, process, gpu, measure, series, rows, profiles, fatal_failure })
    }

    fn process(&self) -> &'v ProcessRow {
        &self.view.tables.processes[self.process]
    }

    /// Returns the first of the highest profiles.
    pub fn highest_profile(&self) -> Option<&'v ProfileRow> {
        self.profiles.iter().copied().min_by_key(|it| (Reverse(it.allocated), it.is_end))
    }

    /// Returns the values of the measure that are in scope.
    pub fn points(&self) -> impl Iterator<Item = (Nanos, u64)> {
        self.series.iter().copied().filter(|&(time, _)| is_in_scope(self.view, self.process, time))
    }

    /// Returns `None` if nothing about the memory is in scope.
    pub fn usage(&self, workers: &[Worker<'_>]) -> Option<MemoryUsage> {
        let (tables, process) = (self.view.tables, self.process());
        let worker = workers.iter().find(|it| (it.process, it.id.gpu) == (self.process, self.gpu));
        let profile = self.highest_profile();
        let earlier =
            profile.filter(|it| it.cache.is_none()).map_or(0, |it| it.bytes_of(is_earlier));
        let highest_point = self.points().min_by_key(|&(_, bytes)| Reverse(bytes));
        let of_profile = profile.map(|profile| (profile.time, profile.allocated));
        let of_points = highest_point.map(|(time, bytes)| (time, bytes.saturating_add(earlier)));
        let (time, peak_bytes) = match (of_profile, of_points) {
            // A counter that starts mid-run stops at 0, so only a rise above that says anything.
            (Some(profile), Some(point)) if point.1 > profile.1.max(earlier) => point,
            _ => of_profile.or(of_points).or(self.fatal_failure.map(|it| (it.time, 0)))?,
        };
        let at_peak = profile.filter(|profile| profile.time == time);
        let reserved_bytes = match at_peak {
            Some(profile) => profile.cache.map(|cache| cache.reserved),
            None => self.reserved_at(time),
        };
        let lines = profile.map(|profile| HeldByLine::all_of(&profile.holders, &tables.stacks));
        let lines = lines.unwrap_or_default();
        let steps = worker.and_then(comparable_steps);
        let growth = steps.as_ref().and_then(|steps| self.growth(steps));
        let all_profiles = Vec::from_iter(self.profiles.iter().copied().chain(self.fatal_failure));
        Some(MemoryUsage {
            worker: WorkerId::in_view(self.view, self.process, self.gpu),
            measure: self.measure,
            peak_bytes,
            span: TimeSpan::new(Interval::new(time, time)),
            step: worker.and_then(|worker| worker.steps.found_step_of_call(time)),
            range: range_at(tables, process, time, at_peak.and_then(|profile| profile.thread)),
            reserved_bytes,
            unused_bytes: reserved_bytes.map(|reserved| reserved.saturating_sub(peak_bytes)),
            rest_bytes: profile.and_then(|profile| profile.rest_bytes),
            capacity_bytes: tables.gpus.get(&self.gpu).and_then(|gpu| gpu.model.memory_bytes),
            growth_bytes_per_step: steps.map(|_| growth.as_ref().map_or(0, |it| it.bytes_per_step)),
            is_since_start: self.measure == Measure::Driver
                && process.has_joined_mid_run
                && earlier == 0,
            is_uncertain: all_profiles.iter().any(|profile| profile.is_uncertain),
            profiled_bytes: profile.map(|profile| profile.allocated),
            origins: HeldByOrigin::all_of(&lines),
            lines,
            last_used_bytes: self.last_used_bytes(growth.as_ref()),
            growth,
            failure: LastFailure::among(&all_profiles, (tables, process, self.gpu), worker),
            retries: worker.and_then(|worker| Retries::of(self.view, worker)),
        })
    }

    fn reserved_at(&self, time: Nanos) -> Option<u64> {
        self.rows?.counters.get(&MemoryCounter::PyTorchReserved)?.value_at(time)
    }

    /// Returns the faster of two growths: that of the measure, and that of what libraries take from
    /// the driver beside PyTorch.
    fn growth(&self, steps: &[Interval]) -> Option<Growth> {
        let tree = &self.view.tables.stacks;
        let is_direct = |origin: &Origin| matches!(origin, Origin::Driver(_));
        let growth_of = |series: &[(Nanos, u64)], is_counted: &dyn Fn(&Origin) -> bool| {
            Some(Growth::of(series, steps)?.with_keeper(&self.profiles, is_counted, tree))
        };
        if self.measure != Measure::Pytorch {
            return growth_of(&self.series, &is_direct);
        }
        let direct =
            Vec::from_iter(self.profiles.iter().map(|it| (it.time, it.bytes_of(is_direct))));
        let beside =
            growth_of(&direct, &is_direct).map(|it| Growth { is_beside_pytorch: true, ..it });
        let both = [growth_of(&self.series, &Origin::is_pytorch), beside];
        both.into_iter().flatten().max_by_key(|growth| growth.bytes_per_step)
    }

    /// Returns the most that was in use on the GPU up to the end of `growth`. PyTorch gives its
    /// cache back before it fails, so the unused part of that is left out.
    fn last_used_bytes(&self, growth: Option<&Growth>) -> u64 {
        let Some(Growth { time, .. }) = growth else { return 0 };
        let is_within = |at: Nanos| (time.start..=time.end).contains(&at);
        let measured = self.points().filter(|point| is_within(point.0)).map(|point| point.1).max();
        let beside = self.profiles.iter().rfind(|it| is_within(it.time)).map_or(0, |profile| {
            let is_beside: fn(&Origin) -> bool =
                if profile.cache.is_some() { |origin| !origin.is_pytorch() } else { is_earlier };
            profile.bytes_of(is_beside).saturating_add(profile.rest_bytes.unwrap_or(0))
        });
        measured.unwrap_or(0).saturating_add(beside)
    }
}

fn is_earlier(origin: &Origin) -> bool {
    *origin == Origin::EarlierDriver
}

fn is_in_scope(view: &View<'_>, process: usize, time: Nanos) -> bool {
    view.is_host_time_in_scope(process, Interval::new(time, time))
}

/// Returns the samples of the memory in use on a GPU, unless several processes are known to share
/// it.
fn used_by_one_process(view: &View<'_>, gpu: u32) -> Option<Vec<(Nanos, u64)>> {
    let counters = &view.tables.gpus.get(&gpu)?.counters;
    let mut counts = counters.get(&GpuCounter::Processes).into_iter().flat_map(|series| &series.0);
    if view.shared_gpu(gpu).is_some() || counts.any(|&(_, count)| count > 1.0) {
        return None;
    }
    let samples = counters.get(&GpuCounter::MemoryUsed)?.0.iter();
    Some(samples.map(|&(time, bytes)| (time, bytes as u64)).collect())
}

/// Returns the ranges that were open at `time` on `thread`. A thread of autograd's, or one that is
/// not known, is taken to be in those of any thread.
fn range_at(
    tables: &Tables,
    process: &ProcessRow,
    time: Nanos,
    thread: Option<u32>,
) -> Option<String> {
    let thread = thread.filter(|&thread| !tables.threads[thread as usize].is_autograd);
    let begun = &process.ranges[..process.ranges.partition_point(|it| it.time.start <= time)];
    let innermost = begun
        .iter()
        .rfind(|range| time <= range.time.end && thread.is_none_or(|it| it == range.thread))?;
    Some(tables.ranges.path(innermost.node).join(text::RANGE_SEPARATOR))
}
