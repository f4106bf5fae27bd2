//! The steps of one process on one GPU, and the phases of its run around them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::phases::{Interlude, Phase};
use super::step_kinds::{self, SortedSteps, Step};
use super::step_layout::Layout;
use super::view::{View, WorkList};
use super::{interruptions, step_bounds};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::analysis::tables::rows::ProcessRow;
use crate::trace::activity::{Interval, Name, Nanos};

/// Fewer repeats than this may be chance.
const MIN_REPEATING_STEPS: usize = 3;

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
    /// These fill the recorded time that the steps leave, in order.
    pub interludes: Vec<Interlude>,
    /// This many of the first steps are warm-up.
    pub warm_up: usize,
    /// Most steps lie in this phase.
    pub main_phase: Phase,
    /// The median length of the steps of the main phase.
    pub median: Nanos,
    /// This is true if the steps are those of a language model that answers requests.
    pub is_serving: bool,
    /// The answer of the last search. Callers go through time in order, so it mostly still holds.
    last_found: Cell<usize>,
}

impl Steps {
    /// Tries each way of finding steps in turn. Returns `None` if none of the work is in scope.
    ///
    /// The steps come from the whole trace, because a part of one step may seem to have steps too.
    pub fn find(view: &View<'_>, list: &WorkList) -> Option<Self> {
        let whole = &view.at_all_times();
        for marked in step_bounds::from_ranges(whole, list) {
            if let Some(layout) = lay_out(whole, list, &marked.steps) {
                return Self::in_scope(StepSource::Range(marked.name), layout, view, list);
            }
        }
        let repeating = |view| {
            let layout = lay_out(view, list, &step_bounds::from_repetition(view, list)?)?;
            if layout.steps.len() >= MIN_REPEATING_STEPS { Some(layout) } else { None }
        };
        let reaches_scope = |layout: &Layout| {
            let mut times = layout.steps.iter();
            times.any(|(_, time)| time.intersection(view.time_in_scope).duration() > 0)
        };
        let mut layout = repeating(whole).filter(reaches_scope);
        if layout.is_none() && view.time_in_scope != whole.time_in_scope {
            layout = repeating(view);
        }
        match layout {
            Some(layout) => Self::in_scope(StepSource::Repetition, layout, view, list),
            None => Self::whole_windows(view, list),
        }
    }

    /// Takes all the work of each window as one step. Returns `None` if none of it is in scope.
    pub fn whole_windows(view: &View<'_>, list: &WorkList) -> Option<Self> {
        let all = Vec::from_iter(list.windows().filter_map(|window| {
            let works = view.works_in_window(list, window).filter(|work| view.is_in_scope(work));
            let time = works.map(|work| work.time).reduce(Interval::union)?;
            let time = time.intersection(view.time_in_scope);
            // Windows need not be alike, so none of them is called warm-up or slow.
            Some(Step {
                on_host: window,
                time,
                phase: Phase::Work,
                kind: Phase::Work,
                is_slow: false,
                has_sample: false,
                is_timed: true,
            })
        }));
        if all.is_empty() {
            return None;
        }
        let mut steps = Self::new(StepSource::WholeWindows, all, 0, Phase::Work);
        steps.fill_recorded_time(view, list);
        Some(steps)
    }

    /// Keeps the steps that lie wholly between `--from` and `--to`.
    fn in_scope(
        source: StepSource,
        mut layout: Layout,
        view: &View<'_>,
        list: &WorkList,
    ) -> Option<Self> {
        // The report prints times to the microsecond, and users copy them into the flags.
        let Interval { start, end } = view.time_in_scope;
        let scope = Interval::new(start.saturating_sub(1000), end.saturating_add(1000));
        layout.steps.retain(|&(_, time)| time.intersection(scope) == time);
        if layout.steps.is_empty() {
            return Self::whole_windows(view, list);
        }
        let SortedSteps { steps, warm_up, main_kind, is_serving } =
            step_kinds::sort(view, list, &layout.steps);
        let mut steps =
            Self { is_serving, ..Self::new(source, steps, warm_up, Phase::Steps(main_kind)) };
        let first_steady = steps.all[warm_up].time.start;
        for mut interlude in layout.interludes {
            interlude.time = interlude.time.intersection(view.time_in_scope);
            if interlude.time.duration() > 0 && interlude.time.start >= first_steady {
                steps.interludes.push(interlude);
            }
        }
        steps.fill_recorded_time(view, list);
        Some(steps)
    }

    fn new(source: StepSource, all: Vec<Step>, warm_up: usize, main_phase: Phase) -> Self {
        let main = all[warm_up..].iter().filter(|step| step.kind == main_phase && step.is_timed);
        let median = quantile(main.map(|step| step.time.duration()), 0.5);
        let (interludes, last_found) = (Vec::new(), Cell::new(0));
        Self { source, all, interludes, warm_up, main_phase, median, is_serving: false, last_found }
    }

    /// Adds an interlude for each recorded stretch that has neither a step nor an interlude yet.
    fn fill_recorded_time(&mut self, view: &View<'_>, list: &WorkList) {
        let Some(process) = list.process.map(|process| &view.tables.processes[process]) else {
            return;
        };
        let steps = self.all.iter().map(|step| (step.time, step.on_host));
        let interludes = self.interludes.iter().map(|part| (part.time, part.on_host));
        let mut taken = Vec::from_iter(steps.chain(interludes));
        taken.sort();
        let first_steady = self.all[self.warm_up].time.start;
        let is_starting = self.warm_up > 0 || shows_start_up(view, process, first_steady);
        let taken = IntervalMap::new(taken);
        for window in process.windows.intervals() {
            // This is where on the host the last step or interlude of the window ended.
            let mut host_end = None;
            taken.split(window.intersection(view.time_in_scope), |time, on_host| {
                let phase = match (on_host, host_end) {
                    (Some(on_host), _) => return host_end = Some(on_host.end),
                    _ if is_starting && time.start < first_steady => Phase::StartUp,
                    (None, None) => Phase::BeforeSteps,
                    (None, Some(_)) => Phase::AfterSteps,
                };
                let start = host_end.unwrap_or(time.start).min(time.end);
                self.interludes.push(Interlude {
                    phase,
                    on_host: Interval::new(start, time.end),
                    time,
                });
            });
        }
        self.interludes.sort_by_key(|interlude| interlude.time);
    }

    /// Returns false if whole windows only stand in for steps.
    pub fn were_found(&self) -> bool {
        self.source != StepSource::WholeWindows
    }

    /// Returns the time from the start of the first step to the end of the last.
    pub fn span(&self) -> Interval {
        self.all[0].time.union(self.all[self.all.len() - 1].time)
    }

    /// Returns the phase and the own time of every step and interlude, in no particular order.
    pub fn stretches(&self) -> impl Iterator<Item = (Phase, Interval)> {
        let steps = self.all.iter().map(|step| (step.phase, step.time));
        steps.chain(self.interludes.iter().map(|interlude| (interlude.phase, interlude.time)))
    }

    /// Returns how many steps or interludes each phase has, and their time together.
    pub fn phase_totals(&self) -> BTreeMap<Phase, (usize, Nanos)> {
        let mut totals = BTreeMap::<Phase, (usize, Nanos)>::new();
        for (phase, time) in self.stretches() {
            let (count, total) = totals.entry(phase).or_default();
            (*count, *total) = (*count + 1, total.saturating_add(time.duration()));
        }
        totals
    }

    /// Returns the time of each recorded window, as far as it is in scope.
    pub fn recorded_spans(&self, list: &WorkList) -> Vec<Interval> {
        let mut spans = BTreeMap::<Interval, Interval>::new();
        for (_, time) in self.stretches() {
            let span = spans.entry(list.window_at(time.start)).or_insert(time);
            *span = span.union(time);
        }
        spans.into_values().collect()
    }

    /// Returns the first steady step, if start-up came before it.
    pub fn first_after_start_up(&self) -> Option<&Step> {
        let mut phases = self.stretches().map(|(phase, _)| phase);
        if phases.any(|phase| phase == Phase::StartUp) { self.all.get(self.warm_up) } else { None }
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

    pub fn in_phase(&self, phase: Phase) -> impl DoubleEndedIterator<Item = usize> + Clone {
        self.steady().filter(move |&step| self.all[step].phase == phase)
    }

    /// Returns the last step of `phase` that has the median length.
    pub fn median_step(&self, phase: Phase) -> Option<usize> {
        let mut timed = self.in_phase(phase).filter(|&step| self.all[step].is_timed);
        let median = quantile(timed.clone().map(|step| self.duration(step)), 0.5);
        timed.rfind(|&step| self.duration(step) == median)
    }

    pub fn typical(&self) -> usize {
        self.median_step(self.main_phase).unwrap_or(0)
    }

    /// Returns whether a step counts in the figures "for each step". Warm-up does not, and nor do
    /// slow steps unless they recur.
    #[inline]
    pub fn is_counted(&self, step: usize) -> bool {
        self.all[step].phase.is_steady()
    }

    /// Returns the steps that count. There is at least one, since the median step is not slow.
    pub fn counted(&self) -> impl Iterator<Item = usize> {
        self.steady().filter(|&step| self.is_counted(step))
    }

    /// Returns the mean length of the steps that count, whatever their kind.
    pub fn mean_duration(&self) -> Nanos {
        saturating_sum(self.counted().map(|step| self.duration(step)))
            / self.counted().count() as Nanos
    }

    /// Returns the step in which a call at `time` was made.
    #[inline]
    pub fn step_of_call(&self, time: Nanos) -> Option<usize> {
        let index = self.count_earlier(|step| step.on_host.end <= time);
        if self.all.get(index)?.on_host.start <= time { Some(index) } else { None }
    }

    /// Returns the step in which a call at `time` was made, unless windows only stand in for steps.
    pub fn found_step_of_call(&self, time: Nanos) -> Option<usize> {
        self.step_of_call(time).filter(|_| self.were_found())
    }

    /// Returns the step in which a call at `time` was made, if that step counts.
    #[inline]
    pub fn counted_step_of_call(&self, time: Nanos) -> Option<usize> {
        self.step_of_call(time).filter(|&step| self.is_counted(step))
    }

    /// Returns the phase in which a call at `time` was made.
    #[inline]
    pub fn phase_of_call(&self, time: Nanos) -> Option<Phase> {
        if let Some(step) = self.step_of_call(time) {
            return Some(self.all[step].phase);
        }
        let next = self.interludes.partition_point(|interlude| interlude.on_host.end <= time);
        Some(self.interludes.get(next)?.phase)
    }

    /// Returns whether at most a tenth of the rest of a step lies on one side of `stall`.
    pub fn is_at_edge_of_step(&self, stall: Interval) -> bool {
        let mut is_at_edge = false;
        self.split(stall, |step, part| {
            let time = self.all[step].time;
            let [before, after] = [part.start - time.start, time.end - part.end];
            is_at_edge |= before.min(after) <= (before + after) / 10;
        });
        is_at_edge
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

    /// Does the same with interludes too, and gives the phase. An interlude has no step's index.
    #[inline]
    pub fn split_by_phase(
        &self,
        time: Interval,
        mut visit: impl FnMut(Phase, Option<usize>, Interval),
    ) {
        let mut in_steps = 0;
        self.split(time, |step, part| {
            in_steps += part.duration();
            visit(self.all[step].phase, Some(step), part);
        });
        if in_steps < time.duration() {
            let first = self.interludes.partition_point(|part| part.time.end <= time.start);
            for part in
                self.interludes[first..].iter().take_while(|part| part.time.start < time.end)
            {
                visit(part.phase, None, part.time.intersection(time));
            }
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

/// Returns `None` if none of `steps` launched work on this GPU.
fn lay_out(view: &View<'_>, list: &WorkList, steps: &[Interval]) -> Option<Layout> {
    let layout = Layout::new(view, list, steps, &interruptions::find(view, list, steps));
    if layout.steps.is_empty() { None } else { Some(layout) }
}

/// Returns whether the process allocated memory or loaded code, in scope and before `time`.
fn shows_start_up(view: &View<'_>, process: &ProcessRow, time: Nanos) -> bool {
    let before = view.time_in_scope.start..time;
    let mut calls = process.calls.iter().take_while(|call| call.time.start < time);
    let mut loads = process.overheads.iter().filter(|overhead| overhead.is_module_load);
    calls.any(|call| {
        before.contains(&call.time.start) && view.tables.call_type_of(call).setup.is_some()
    }) || loads.any(|load| before.contains(&load.time.start))
}
