//! One process's steps on one GPU: where each lies, and which are warm-up or slow.
//!
//! A step ends when the host has left it and the GPU has finished its work, and the next begins
//! there. So steps are true however far the host runs ahead, and no time falls between them.

use crate::analysis::tables::range_tree::StepMarker;
use crate::analysis::tables::rows::{RangeRow, WorkRow};
use crate::analysis::timeline::repetition;
use crate::analysis::timeline::view::{Lane, View};
use crate::trace::activity::{Interval, Name, Nanos};

#[derive(Clone, Copy)]
pub struct Step {
    /// When its calls were made.
    pub host: Interval,
    pub time: Interval,
}

#[derive(Clone, PartialEq, Eq)]
pub enum FoundBy {
    Range(Name),
    Repetition,
    /// All the work stands as one step.
    Nothing,
}

pub struct Steps {
    pub found_by: FoundBy,
    /// Never empty.
    pub all: Vec<Step>,
    /// How many of them are warm-up. The others are steady.
    pub warm_up: usize,
    /// Of the steady steps.
    pub median: Nanos,
    slow_over: Nanos,
    /// Whether slow steps are so common that they are part of the routine.
    pub do_slow_ones_recur: bool,
}

impl Steps {
    /// None if none of the lane's work is asked about.
    pub fn find(view: &View<'_>, lane: &Lane) -> Option<Self> {
        let marked =
            marked(view, lane).into_iter().map(|(name, ends)| (FoundBy::Range(name), ends));
        let repeated = std::iter::once_with(|| Some((FoundBy::Repetition, repeated(view, lane)?)));
        let found = marked.chain(repeated.flatten()).find_map(|(found_by, bounds)| {
            let mut steps = on_gpu(view, lane, &bounds);
            steps.retain(|step| step.host.intersection(view.window) == step.host);
            let steps = (!steps.is_empty()).then(|| Self::judge(found_by, steps))?;
            // What repeats within one graph's launch is layers, and at no steady pace is chance.
            let is_regular = steps.all.len() >= 3 && steps.steady().len() >= 2;
            (steps.found_by != FoundBy::Repetition || is_regular).then_some(steps)
        });
        found.or_else(|| Self::whole(view, lane))
    }

    pub fn whole(view: &View<'_>, lane: &Lane) -> Option<Self> {
        let mut span = None;
        view.works_in(lane).for_each(|work| work.time.widen(&mut span));
        let step = Step { host: Interval::new(0, Nanos::MAX), time: span? };
        Some(Self::judge(FoundBy::Nothing, vec![step]))
    }

    fn judge(found_by: FoundBy, all: Vec<Step>) -> Self {
        let durations = Vec::from_iter(all.iter().map(|step| step.time.duration()));
        let warm_up = warm_up(&durations);
        let steady = &durations[warm_up..];
        let median = quantile(steady.iter().copied(), 0.5);
        let deviation = quantile(steady.iter().map(|time| time.abs_diff(median)), 0.5);
        let slow_over = median.saturating_add(deviation.saturating_mul(7).max(median / 4));
        let slow = steady.iter().filter(|&&time| time > slow_over).count();
        let do_slow_ones_recur = slow >= 3 && slow * 20 >= steady.len();
        Self { found_by, all, warm_up, median, slow_over, do_slow_ones_recur }
    }

    pub fn span(&self) -> Interval {
        self.all[0].time.union(self.all[self.all.len() - 1].time)
    }

    pub fn steady(&self) -> std::ops::Range<usize> {
        self.warm_up..self.all.len()
    }

    pub fn steady_span(&self) -> Interval {
        Interval::new(self.all[self.warm_up].time.start, self.span().end)
    }

    pub fn duration(&self, step: usize) -> Nanos {
        self.all[step].time.duration()
    }

    pub fn is_slow(&self, step: usize) -> bool {
        step >= self.warm_up && self.duration(step) > self.slow_over
    }

    /// Whether figures "for each step" are means over this one too.
    #[inline]
    pub fn is_counted(&self, step: usize) -> bool {
        self.steady().contains(&step) && (self.do_slow_ones_recur || !self.is_slow(step))
    }

    /// Never empty, since the median step is not slow.
    pub fn counted(&self) -> impl Iterator<Item = usize> {
        self.steady().filter(|&step| self.is_counted(step))
    }

    pub fn mean(&self, of: impl Fn(usize) -> Nanos) -> Nanos {
        self.counted().map(of).sum::<Nanos>() / self.counted().count() as Nanos
    }

    pub fn mean_duration(&self) -> Nanos {
        self.mean(|step| self.duration(step))
    }

    /// The step in which a call at `time` was made.
    #[inline]
    pub fn on_host(&self, time: Nanos) -> Option<usize> {
        let index = self.all.partition_point(|step| step.host.end <= time);
        (self.all.get(index)?.host.start <= time).then_some(index)
    }

    /// The same, unless that step is left out of the means.
    #[inline]
    pub fn counted_on_host(&self, time: Nanos) -> Option<usize> {
        self.on_host(time).filter(|&step| self.is_counted(step))
    }

    /// Calls `visit` with each step that `time` on the GPU reaches into, and with that part of it.
    #[inline]
    pub fn split(&self, time: Interval, mut visit: impl FnMut(usize, Interval)) {
        let first = self.all.partition_point(|step| step.time.end <= time.start);
        for (index, step) in
            (first..).zip(&self.all[first..]).take_while(|it| it.1.time.start < time.end)
        {
            visit(index, step.time.intersection(time));
        }
    }
}

/// The smallest value that at least `share` of them do not exceed. 0 if there are none.
pub fn quantile<T: Ord + Copy + Default>(values: impl Iterator<Item = T>, share: f64) -> T {
    let mut values = Vec::from_iter(values);
    let rank = ((values.len() as f64 * share).ceil() as usize).saturating_sub(1);
    if values.is_empty() { T::default() } else { *values.select_nth_unstable(rank).1 }
}

/// Up to the last unusual step before which most were unusual, by the measure of the last third.
/// The first steps are slow while caches fill, and fast while a queue of input empties.
fn warm_up(durations: &[Nanos]) -> usize {
    let (early, late) = durations.split_at(durations.len() * 2 / 3);
    let [low, median, high] =
        [0.1, 0.5, 0.9].map(|share| quantile(late.iter().copied(), share) as f64);
    let usual = (median / 1.5).min(low / 1.2)..=(median * 1.5).max(high * 1.2);
    let (mut unusual, mut warm_up) = (0, 0);
    for (count, &duration) in (1..).zip(early) {
        if !usual.contains(&(duration as f64)) {
            unusual += 1;
            warm_up = if unusual * 2 >= count { count } else { warm_up };
        }
    }
    warm_up
}

/// For each kind of range that marks steps, the best first: its name, and the times on the host
/// at which the first step begins and each one ends.
fn marked(view: &View<'_>, lane: &Lane) -> Vec<(Name, Vec<Nanos>)> {
    let tree = &view.tables.ranges;
    let ranges = lane.process.map_or(&[][..], |process| &view.tables.processes[process].ranges);
    let bounds_of = |is_wanted: &dyn Fn(&RangeRow) -> bool, fewest: usize, is_whole_step: bool| {
        let name = tree.name(ranges.iter().find(|range| is_wanted(range))?.node);
        let mut bounds = Vec::new();
        for range in
            ranges.iter().filter(|it| it.has_ended && is_wanted(it) && tree.name(it.node) == name)
        {
            match bounds.last() {
                None if is_whole_step => bounds.extend([range.time.start, range.time.end]),
                // It lies inside another of its name.
                Some(&end) if range.time.start < end => {}
                _ => bounds.push(range.time.end),
            }
        }
        (bounds.len() > fewest).then(|| (name.clone(), bounds))
    };
    let is = |marker| move |range: &RangeRow| tree.marker(range.node) == Some(marker);
    let found = [
        bounds_of(&|range| range.is_chosen_step, 1, true),
        bounds_of(&is(StepMarker::ProfilerStep), 1, true),
        bounds_of(&is(StepMarker::Step), 2, true),
        bounds_of(&is(StepMarker::Optimizer), 2, false),
    ];
    found.into_iter().flatten().collect()
}

fn repeated(view: &View<'_>, lane: &Lane) -> Option<Vec<Nanos>> {
    let tables = view.tables;
    // Streams interleave differently from step to step, but launches do not.
    let mut launched = lane.works.clone();
    launched.retain(|&index| view.has(&tables.works[index as usize]));
    launched.sort();
    let work = |place: usize| &tables.works[launched[place] as usize];
    let cuts =
        repetition::cuts(&Vec::from_iter((0..launched.len()).map(|place| work(place).work_type)))?;
    let after = |work: &WorkRow| tables.launch_time(work) + 1;
    let ends = cuts[1..].iter().map(|&cut| after(work(cut - 1)));
    let mut bounds = Vec::from_iter([tables.launch_time(work(cuts[0]))].into_iter().chain(ends));
    bounds.sort();
    Some(bounds)
}

/// A stretch of the host's time with no work in it becomes part of the next step.
fn on_gpu(view: &View<'_>, lane: &Lane, bounds: &[Nanos]) -> Vec<Step> {
    let tables = view.tables;
    // Work with no launch is left over from before the trace, unless no work has one.
    let has_launches = view.all_in(lane).any(|work| work.launch.get().is_some());
    let mut work_ends = vec![None; bounds.len() - 1];
    let (mut busy_until, mut first_start) = (0, None);
    for work in view.all_in(lane) {
        let launched = tables.launch_time(work);
        let step = bounds.partition_point(|&bound| bound <= launched).checked_sub(1);
        match step.and_then(|step| work_ends.get_mut(step)) {
            Some(end) if view.has(work) && work.launch.get().is_some() == has_launches => {
                *end = Some(work.time.end).max(*end);
                first_start.get_or_insert(busy_until.min(work.time.start));
            }
            _ => busy_until = work.time.end.max(busy_until),
        }
    }
    let (mut host_start, mut start) = (bounds[0], bounds[0].max(first_start.unwrap_or(0)));
    let mut steps = Vec::new();
    for (&host_end, work_end) in bounds[1..].iter().zip(work_ends) {
        let Some(work_end) = work_end else { continue };
        let end = host_end.max(work_end).max(start);
        steps.push(Step {
            host: Interval::new(host_start, host_end),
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
        assert_eq!(warm_up(&[900, 10, 40, 10, 10, 10, 10, 90, 10, 10, 10, 10, 10]), 3);
        assert_eq!(warm_up(&[50, 50, 50, 50, 50, 50, 10, 10, 10]), 6);
        assert_eq!(warm_up(&[900, 10, 10, 50, 50, 50, 50, 50, 50]), 3);
        assert_eq!(warm_up(&[10, 50].repeat(6)), 0);
        assert_eq!(warm_up(&[10]), 0);
    }
}
