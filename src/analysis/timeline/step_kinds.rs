//! Sorts steps into kinds, and gives each its phase.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::phases::{Phase, StepKind};
use super::sampled_steps::{discount, sampling_by_step};
use super::unusual_steps::{find_warm_up, slow_among};
use super::view::{View, WorkList};
use crate::analysis::statistics::quantile;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::rows::WorkRow;
use crate::trace::activity::{Interval, Nanos};

/// A period must be this long, and must come this often, to be believed.
const MIN_PERIOD: usize = 3;
const MIN_PERIODIC_STEPS: usize = 3;

/// One pass of a program's main loop.
#[derive(Clone, Copy)]
pub struct Step {
    /// The time in which the step's calls were made.
    pub on_host: Interval,
    /// The time that counts as the step's own, which lasts until its work has ended.
    pub time: Interval,
    pub phase: Phase,
    /// This is the phase that the step would have if it were neither warm-up nor slow.
    pub kind: Phase,
    /// A slow step keeps the phase of its kind only if slow steps are common.
    pub is_slow: bool,
    /// This is true if the step has a sampled replay of a graph whose other replays are whole.
    pub has_sample: bool,
    /// A sample makes its step longer, so that step's length counts only if it is slow all the
    /// same, or if its kind has no usual step without one.
    pub is_timed: bool,
}

/// Steps that have been sorted into phases.
pub struct SortedSteps {
    pub steps: Vec<Step>,
    /// This many of the first steps are warm-up.
    pub warm_up: usize,
    /// Most steps have this kind.
    pub main_kind: StepKind,
    pub is_serving: bool,
}

/// Takes the time on the host and the own time of each step. There must be at least one.
pub fn sort(view: &View<'_>, list: &WorkList, times: &[(Interval, Interval)]) -> SortedSteps {
    let tables = view.tables;
    let (mut meanings, mut replays) = (vec![Meanings::default(); times.len()], Vec::new());
    for (step, index, work) in works_by_step(view, list, times) {
        meanings[step] |= tables.meanings_of(work);
        if let Some(replay) = tables.replay_of(index) {
            meanings[step] |= replay.meanings;
            replays.push((step, replay));
        }
    }
    // The word "decode" alone does not make a program a language model, and a trainer may have an
    // engine inside it.
    let any = |meaning| meanings.iter().any(|of_step| of_step.has(meaning));
    let is_serving = (any(Meaning::Prefill) || any(Meaning::Serving)) && !any(Meaning::Optimizer);
    let mut kinds = kinds_by_meaning(&meanings, is_serving);
    let mut counts = BTreeMap::<StepKind, usize>::new();
    kinds.iter().for_each(|&kind| *counts.entry(kind).or_default() += 1);
    let most = counts.into_iter().max_by_key(|&(kind, count)| (count, Reverse(kind)));
    let main_kind = most.map_or(StepKind::Plain, |(kind, _)| kind);

    let sampling = sampling_by_step(tables, replays.into_iter(), times.len());
    let mut durations = Vec::from_iter(times.iter().map(|(_, time)| time.duration()));
    discount(&mut durations, &kinds, &sampling);
    let warm_up = find_warm_up(view, list, times, &durations, &kinds, main_kind);
    let main = Vec::from_iter((warm_up..kinds.len()).filter(|&step| kinds[step] == main_kind));
    let slow = slow_among(&main, &durations);
    let median = quantile(main.into_iter().map(|step| durations[step]), 0.5);
    if let Some((period, steps)) = periodic_among(&slow, &durations, median) {
        steps.into_iter().for_each(|step| kinds[step] = StepKind::Periodic(period));
    } else if slow.len() > 1 {
        let rare = rare_work_times(view, list, times);
        let is_unlike =
            |&step: &usize| rare[step] > (median / 4).max((durations[step] - median) / 10);
        let unlike = Vec::from_iter(slow.into_iter().filter(is_unlike));
        if unlike.len() > 1 {
            unlike.into_iter().for_each(|step| kinds[step] = StepKind::WithOtherWork);
        }
    }

    let step = |(number, &(on_host, time)): (usize, _)| {
        let kind = Phase::Steps(kinds[number]);
        let phase = if number < warm_up { Phase::StartUp } else { kind };
        let has_sample = sampling[number].has_sample;
        Step { on_host, time, phase, kind, is_slow: false, has_sample, is_timed: true }
    };
    let mut steps = Vec::from_iter(times.iter().enumerate().map(step));
    // A prefill is as long as its prompts are, so only the other kinds have slow steps.
    for kind in [StepKind::Plain, StepKind::Decode, StepKind::WithOptimizer] {
        mark_slow_steps(&mut steps, &durations, Phase::Steps(kind));
    }
    let usual = steps[warm_up..].iter().filter(|step| !step.has_sample && !step.is_slow);
    let usual_kinds = BTreeSet::from_iter(usual.map(|step| step.kind));
    for step in &mut steps {
        step.is_timed = !step.has_sample || step.is_slow || !usual_kinds.contains(&step.kind);
    }
    SortedSteps { steps, warm_up, main_kind, is_serving }
}

/// Returns the work that is in scope and was launched in a step, after the number of that step and
/// its own index. A sampled replay is one work, as the other replays of its graph are.
fn works_by_step<'a>(
    view: &View<'a>,
    list: &WorkList,
    times: &[(Interval, Interval)],
) -> impl Iterator<Item = (usize, u32, &'a WorkRow)> {
    let mut step = 0;
    let indexes = view.indexes_in_scope(list).filter(|&it| !view.tables.continues_replay(it));
    indexes.filter_map(move |index| {
        let work = view.tables.whole_work(index);
        let launched = view.tables.launch_time(work);
        let holds_launch =
            |(on_host, _): &(Interval, _)| (on_host.start..on_host.end).contains(&launched);
        if !times.get(step).is_some_and(holds_launch) {
            step = times.partition_point(|(on_host, _)| on_host.end <= launched);
        }
        if times.get(step).is_some_and(holds_launch) { Some((step, index, work)) } else { None }
    })
}

/// Slow steps that recur are part of the job's routine, and stay in their phase.
fn mark_slow_steps(steps: &mut [Step], durations: &[Nanos], phase: Phase) {
    let alike = Vec::from_iter((0..steps.len()).filter(|&step| steps[step].phase == phase));
    let mut slow = slow_among(&alike, durations);
    slow.sort_by_key(|&step| Reverse(durations[step]));
    let median = quantile(alike.iter().map(|&step| durations[step]), 0.5);
    let excesses = Vec::from_iter(slow.iter().map(|&step| durations[step] - median));
    let rare = count_rare(&excesses, alike.len());
    slow.iter().for_each(|&step| steps[step].is_slow = true);
    slow[..rare].iter().for_each(|&step| steps[step].phase = Phase::SlowSteps);
}

/// Returns how many of the slowest of `step_count` steps are no part of the routine. `excesses` has
/// the time that each slow step adds, with the longest first.
///
/// Jitter can make slow steps common. A few long pauses among them are still rare, if each adds more
/// time than all the shorter slow steps together, or five times as much as any one of them.
fn count_rare(excesses: &[Nanos], step_count: usize) -> usize {
    let recur = |count: usize| count >= 3 && count * 20 >= step_count;
    if !recur(excesses.len()) {
        return excesses.len();
    }
    let mut shorter: Nanos = 0;
    for count in (1..excesses.len()).rev() {
        shorter = shorter.saturating_add(excesses[count]);
        // The steps are sorted, so nearly any of them adds more time than one shorter step.
        let has_several_shorter = excesses.len() - count > 1;
        let stands_out = excesses[count - 1] > shorter.min(excesses[count].saturating_mul(5));
        if has_several_shorter && stands_out && !recur(count) {
            return count;
        }
    }
    0
}

fn kinds_by_meaning(meanings: &[Meanings], is_serving: bool) -> Vec<StepKind> {
    let with_optimizer = meanings.iter().filter(|of_step| of_step.has(Meaning::Optimizer)).count();
    let accumulates = with_optimizer * 2 <= meanings.len();
    let kind = |of_step: &Meanings| {
        let [is_prefill, is_decode] =
            [Meaning::Prefill, Meaning::Decode].map(|meaning| is_serving && of_step.has(meaning));
        match (is_prefill, is_decode) {
            (true, true) => StepKind::PrefillAndDecode,
            (true, false) => StepKind::Prefill,
            (false, true) => StepKind::Decode,
            _ if accumulates && of_step.has(Meaning::Optimizer) => StepKind::WithOptimizer,
            _ => StepKind::Plain,
        }
    };
    meanings.iter().map(kind).collect()
}

/// Returns the period of the slow steps and the steps that keep to it, if they have one. Those
/// that are only a little slow are jitter, and would hide it.
fn periodic_among(slow: &[usize], durations: &[Nanos], median: Nanos) -> Option<(u32, Vec<usize>)> {
    let excess = |&step: &usize| durations[step] - median;
    let mut excesses = Vec::from_iter(slow.iter().map(excess));
    excesses.sort_by_key(|&excess| Reverse(excess));
    let smallest = excesses.get(MIN_PERIODIC_STEPS - 1)? / 2;
    let longest = Vec::from_iter(slow.iter().copied().filter(|step| excess(step) > smallest));
    let period = quantile(longest.windows(2).map(|pair| pair[1] - pair[0]), 0.5).max(1);
    let offset = quantile(longest.iter().map(|step| step % period), 0.5);
    let steps = Vec::from_iter(slow.iter().copied().filter(|step| step % period == offset));
    let expected = (steps.last()? - steps[0]) / period + 1;
    let is_periodic = period >= MIN_PERIOD
        && steps.len() >= MIN_PERIODIC_STEPS
        && steps.len() * 5 >= longest.len().max(expected) * 4;
    if is_periodic { Some((period as u32, steps)) } else { None }
}

/// Returns for each step the time of the work whose type is in fewer than half of the steps.
fn rare_work_times(view: &View<'_>, list: &WorkList, steps: &[(Interval, Interval)]) -> Vec<Nanos> {
    // For each type, this has the number of steps with it, and the first step not yet counted.
    let mut types = vec![(0, 0); view.tables.work_types.len()];
    for (step, _, work) in works_by_step(view, list, steps) {
        let (count, uncounted) = &mut types[work.work_type as usize];
        if step >= *uncounted {
            (*count, *uncounted) = (*count + 1, step + 1);
        }
    }
    let mut times: Vec<Nanos> = vec![0; steps.len()];
    for (step, _, work) in works_by_step(view, list, steps) {
        if types[work.work_type as usize].0 * 2 < steps.len() {
            times[step] = times[step].saturating_add(work.time.duration());
        }
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_shows_through_jitter_but_not_by_chance() {
        let mut durations = [10; 50];
        for (step, duration) in [(9, 90), (13, 14), (19, 80), (29, 95), (31, 15), (39, 85)] {
            durations[step] = duration;
        }
        let periodic = periodic_among(&[9, 13, 19, 29, 31, 39], &durations, 10);
        assert_eq!(periodic, Some((10, vec![9, 19, 29, 39])));
        durations[13] = 90;
        assert_eq!(periodic_among(&[9, 13, 29], &durations, 10), None);
    }

    #[test]
    fn jitter_does_not_change_which_slow_steps_are_rare() {
        let with_jitter = |pauses: &[Nanos]| count_rare(&[pauses, &[5; 10]].concat(), 170);
        assert_eq!(count_rare(&[345, 283], 170), 2);
        assert_eq!(with_jitter(&[345, 283]), 2);
        assert_eq!(with_jitter(&[300, 300]), 2);
        assert_eq!(with_jitter(&[900, 20]), 1);
        assert_eq!(with_jitter(&[]), 0);
        assert_eq!(with_jitter(&[300; 9]), 0);
        assert_eq!(count_rare(&[309, 308, 307, 306, 305, 304, 303, 302, 301], 170), 0);
    }
}
