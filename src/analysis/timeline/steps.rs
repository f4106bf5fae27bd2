//! The steps of one process on one GPU: where each lies, and which are warm-up or slow.
//!
//! A step ends when the host has left it and the GPU has finished its work, and the next begins
//! there. So steps are true however far the host runs ahead, and the only time that falls between
//! two of them is a pause in the recording.

use std::cell::Cell;
use std::ops::Range;

use super::step_bounds::{self, StepBounds};
use super::view::{View, WorkList};
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::trace::activity::{Interval, Name, Nanos};

/// One pass of a program's main loop.
#[derive(Clone, Copy)]
pub struct Step {
    /// The time in which the step's calls were made.
    pub on_host: Interval,
    /// The time that counts as the step's own, which lasts until its work has ended.
    pub time: Interval,
}

/// How steps were found.
#[derive(Clone, PartialEq, Eq)]
pub enum StepSource {
    Range(Name),
    Repetition,
    /// No steps were found, so all the work of each recorded window stands as one step.
    WholeWindows,
}

/// All the steps of one worker. Those after the warm-up are called steady.
pub struct Steps {
    pub source: StepSource,
    /// There is at least one step.
    pub all: Vec<Step>,
    /// This many of the first steps are warm-up.
    pub warm_up: usize,
    /// The median length of the steady steps.
    pub median: Nanos,
    /// This is true if slow steps are so common that they are part of the job's routine.
    pub slow_steps_recur: bool,
    /// A steady step that is longer than this is slow.
    slow_threshold: Nanos,
    /// The answer of the last search. Callers go through time in order, so it mostly still holds.
    last_found: Cell<usize>,
}

impl Steps {
    /// Tries each way of finding steps in turn. Returns `None` if none of the work is in scope.
    pub fn find(view: &View<'_>, list: &WorkList) -> Option<Self> {
        for (name, bounds) in step_bounds::from_ranges(view, list) {
            if let Some(steps) = Self::from_bounds(StepSource::Range(name), &bounds, view, list) {
                return Some(steps);
            }
        }
        // Repeats inside the launch of one graph are layers, and leave too few steps here. Repeats
        // at irregular intervals are a coincidence, and leave too few steady ones.
        if let Some(bounds) = step_bounds::from_repetition(view, list)
            && let Some(steps) = Self::from_bounds(StepSource::Repetition, &bounds, view, list)
            && steps.all.len() >= 3
            && steps.steady().len() >= 2
        {
            return Some(steps);
        }
        Self::whole_windows(view, list)
    }

    /// Takes all the work of each window as one step. Returns `None` if none of it is in scope.
    pub fn whole_windows(view: &View<'_>, list: &WorkList) -> Option<Self> {
        let all = Vec::from_iter(list.windows().filter_map(|window| {
            let works = view.works_in_window(list, window).filter(|work| view.is_in_scope(work));
            Some(Step {
                on_host: window,
                time: works.map(|work| work.time).reduce(Interval::union)?,
            })
        }));
        if all.is_empty() {
            return None;
        }
        // Windows need not be alike, so none of them is called warm-up or slow.
        Some(Self {
            source: StepSource::WholeWindows,
            median: quantile(all.iter().map(|step| step.time.duration()), 0.5),
            all,
            warm_up: 0,
            slow_steps_recur: false,
            slow_threshold: Nanos::MAX,
            last_found: Cell::new(0),
        })
    }

    fn from_bounds(
        source: StepSource,
        bounds: &StepBounds,
        view: &View<'_>,
        list: &WorkList,
    ) -> Option<Self> {
        let mut all =
            Vec::from_iter(bounds.iter().flat_map(|bounds| extend_to_gpu(view, list, bounds)));
        all.retain(|step| step.on_host.intersection(view.time_in_scope) == step.on_host);
        if all.is_empty() {
            return None;
        }
        let durations = Vec::from_iter(all.iter().map(|step| step.time.duration()));
        let warm_up = count_warm_up(&durations);
        let steady = &durations[warm_up..];
        let median = quantile(steady.iter().copied(), 0.5);
        let deviation = quantile(steady.iter().map(|time| time.abs_diff(median)), 0.5);
        let slow_threshold = median.saturating_add(deviation.saturating_mul(7).max(median / 4));
        let slow = steady.iter().filter(|&&time| time > slow_threshold).count();
        let slow_steps_recur = slow >= 3 && slow * 20 >= steady.len();
        Some(Self {
            source,
            all,
            warm_up,
            median,
            slow_steps_recur,
            slow_threshold,
            last_found: Cell::new(0),
        })
    }

    /// Returns false if whole windows only stand in for steps.
    pub fn were_found(&self) -> bool {
        self.source != StepSource::WholeWindows
    }

    /// Returns the time from the start of the first step to the end of the last.
    pub fn span(&self) -> Interval {
        self.all[0].time.union(self.all[self.all.len() - 1].time)
    }

    /// Returns the time of each run of steps that follow each other with no pause.
    pub fn unbroken_spans(&self) -> impl Iterator<Item = Interval> {
        let runs = self.all.chunk_by(|step, next| step.time.end == next.time.start);
        runs.map(|run| run[0].time.union(run[run.len() - 1].time))
    }

    pub fn steady(&self) -> Range<usize> {
        self.warm_up..self.all.len()
    }

    pub fn steady_span(&self) -> Interval {
        Interval::new(self.all[self.warm_up].time.start, self.span().end)
    }

    pub fn duration(&self, step: usize) -> Nanos {
        self.all[step].time.duration()
    }

    pub fn is_slow(&self, step: usize) -> bool {
        step >= self.warm_up && self.duration(step) > self.slow_threshold
    }

    /// Returns whether a step counts in the figures "for each step". Warm-up does not, and nor do
    /// slow steps unless they recur.
    #[inline]
    pub fn is_counted(&self, step: usize) -> bool {
        self.steady().contains(&step) && (self.slow_steps_recur || !self.is_slow(step))
    }

    /// Returns the steps that count. There is at least one, since the median step is not slow.
    pub fn counted(&self) -> impl Iterator<Item = usize> {
        self.steady().filter(|&step| self.is_counted(step))
    }

    /// Returns the mean of `time_in` over the steps that count.
    pub fn mean(&self, time_in: impl Fn(usize) -> Nanos) -> Nanos {
        saturating_sum(self.counted().map(time_in)) / self.counted().count() as Nanos
    }

    pub fn mean_duration(&self) -> Nanos {
        self.mean(|step| self.duration(step))
    }

    /// Returns the step in which a call at `time` was made.
    #[inline]
    pub fn step_of_call(&self, time: Nanos) -> Option<usize> {
        let index = self.count_earlier(|step| step.on_host.end <= time);
        if self.all.get(index)?.on_host.start <= time { Some(index) } else { None }
    }

    /// Returns the step in which a call at `time` was made, if that step counts.
    #[inline]
    pub fn counted_step_of_call(&self, time: Nanos) -> Option<usize> {
        self.step_of_call(time).filter(|&step| self.is_counted(step))
    }

    /// Calls `visit` with each step that `time` on the GPU reaches into, and with that part of it.
    #[inline]
    pub fn split(&self, time: Interval, mut visit: impl FnMut(usize, Interval)) {
        let first = self.count_earlier(|step| step.time.end <= time.start);
        for (index, step) in (first..).zip(&self.all[first..]) {
            if step.time.start >= time.end {
                break;
            }
            visit(index, step.time.intersection(time));
        }
    }

    /// Returns the index of the first step for which `is_earlier` is false.
    #[inline]
    fn count_earlier(&self, is_earlier: impl Fn(&Step) -> bool) -> usize {
        let (before, after) = self.all.split_at(self.last_found.get());
        if !before.last().is_none_or(&is_earlier) || after.first().is_some_and(&is_earlier) {
            self.last_found.set(self.all.partition_point(is_earlier));
        }
        self.last_found.get()
    }
}

/// Counts the warm-up steps: the longest prefix that ends in an outlier and is mostly outliers,
/// compared with the last third of the run.
///
/// An outlier may be on either side. The first steps are slow while caches fill, and fast while a
/// queue of input empties.
fn count_warm_up(durations: &[Nanos]) -> usize {
    let (early, late) = durations.split_at(durations.len() * 2 / 3);
    let [low, median, high] =
        [0.1, 0.5, 0.9].map(|share| quantile(late.iter().copied(), share) as f64);
    let usual = (median / 1.5).min(low / 1.2)..=(median * 1.5).max(high * 1.2);
    let (mut outliers, mut warm_up) = (0, 0);
    for (count, &duration) in (1..).zip(early) {
        if !usual.contains(&(duration as f64)) {
            outliers += 1;
            if outliers * 2 >= count {
                warm_up = count;
            }
        }
    }
    warm_up
}

/// Turns one window's bounds on the host into steps, each of which lasts until its work has ended.
/// Time between two bounds in which no work was launched becomes part of the next step.
fn extend_to_gpu(view: &View<'_>, list: &WorkList, bounds: &[Nanos]) -> Vec<Step> {
    let works = || view.works_in_window(list, list.window_at(bounds[0]));
    // Work with no launch is left over from before the recording, unless no work has a launch.
    let has_launches = works().any(|work| work.launch.get().is_some());
    let mut work_ends = vec![None; bounds.len() - 1];
    // The first step cannot begin while the GPU is still busy with earlier work.
    let (mut earlier_work_end, mut earliest_start) = (0, None);
    for work in works() {
        let launched = view.tables.launch_time(work);
        let step = bounds.partition_point(|&bound| bound <= launched).checked_sub(1);
        match step.and_then(|step| work_ends.get_mut(step)) {
            Some(end) if view.is_in_scope(work) && work.launch.get().is_some() == has_launches => {
                *end = Some(work.time.end).max(*end);
                earliest_start.get_or_insert(earlier_work_end.min(work.time.start));
            }
            _ => earlier_work_end = work.time.end.max(earlier_work_end),
        }
    }
    let (mut host_start, mut start) = (bounds[0], bounds[0].max(earliest_start.unwrap_or(0)));
    let mut steps = Vec::new();
    for (&host_end, work_end) in bounds[1..].iter().zip(work_ends) {
        let Some(work_end) = work_end else { continue };
        let end = host_end.max(work_end).max(start);
        steps.push(Step {
            on_host: Interval::new(host_start, host_end),
            time: Interval::new(start, end),
        });
        (host_start, start) = (host_end, end);
    }
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_up_is_an_unusual_start_and_no_later_hiccup() {
        assert_eq!(count_warm_up(&[900, 10, 40, 10, 10, 10, 10, 90, 10, 10, 10, 10, 10]), 3);
        assert_eq!(count_warm_up(&[50, 50, 50, 50, 50, 50, 10, 10, 10]), 6);
        assert_eq!(count_warm_up(&[900, 10, 10, 50, 50, 50, 50, 50, 50]), 3);
        assert_eq!(count_warm_up(&[10, 50].repeat(6)), 0);
        assert_eq!(count_warm_up(&[10]), 0);
    }
}
