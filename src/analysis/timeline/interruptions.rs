//! Finds the times on the host in which a program left its loop, to evaluate, to save a checkpoint
//! or to wait for requests.

use super::phases::Phase;
use super::suspect::Suspect;
use super::view::{View, WorkList};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::statistics::quantile;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::meanings::{Meaning, Meanings};
use crate::analysis::tables::rows::{ProcessRow, Tables};
use crate::trace::activity::{Coverage, Interval, MILLISECOND, Nanos};

/// A checkpoint may be saved from within an evaluation, so it comes first.
const PHASES: [(Meaning, Phase); 3] = [
    (Meaning::Checkpoint, Phase::Checkpoints),
    (Meaning::Evaluation, Phase::Evaluation),
    (Meaning::WaitingForRequests, Phase::WaitingForRequests),
];
/// A server is between requests only if it pauses for this long, and for this many times as long as
/// it does between two steps of decoding.
const MIN_PAUSE: Nanos = 5 * MILLISECOND;
const MIN_PAUSE_OVER_USUAL: Nanos = 10;

/// `steps` has the times on the host of the worker's steps, in order.
pub fn find(view: &View<'_>, list: &WorkList, steps: &[Interval]) -> IntervalMap<Phase> {
    let tables = view.tables;
    let Some(process) = list.process.map(|process| &tables.processes[process]) else {
        return IntervalMap::new([]);
    };
    let mut found = from_ranges_and_functions(tables, process);
    if process.function_calls.is_empty() && !tables.stacks.is_empty() {
        found.extend(from_stacks(tables, process));
    }
    // What a program does in most of its steps is its work, and no interruption of it.
    for phase in [Phase::Checkpoints, Phase::Evaluation] {
        let mut times = Vec::from_iter(found.iter().copied().filter(|&(_, of)| of == phase));
        times.sort();
        let times = IntervalMap::new(times);
        if steps.iter().filter(|&&step| times.overlaps(step)).count() * 2 > steps.len() {
            found.retain(|&(_, of)| of != phase);
        }
    }
    if !found.iter().any(|&(_, phase)| phase == Phase::WaitingForRequests) {
        found.extend(pauses_before_prefills(view, list, steps));
    }
    found.sort();
    IntervalMap::new(found)
}

fn phase_of(meanings: Meanings) -> Option<Phase> {
    PHASES.into_iter().find(|&(meaning, _)| meanings.has(meaning)).map(|(_, phase)| phase)
}

fn from_ranges_and_functions(tables: &Tables, process: &ProcessRow) -> Vec<(Interval, Phase)> {
    Suspect::host_spans(process)
        .filter(|&(_, thread, _)| tables.threads[thread as usize].launches_kernels)
        .filter_map(|(time, _, span)| Some((time, phase_of(span.own_meanings(tables))?)))
        .collect()
}

/// A stack says where the host was only during its call or its sample. So a phase is taken to last
/// from the stack before its first to the stack after its last, or to the next range if that comes
/// sooner.
fn from_stacks(tables: &Tables, process: &ProcessRow) -> Vec<(Interval, Phase)> {
    let mut found: Vec<(Interval, Phase)> = Vec::new();
    let (mut current, mut last_end) = (None, None);
    for (seen, stack) in stacks_in_order(tables, process) {
        let phase = phase_of(tables.stacks.meanings(stack));
        let mut start = last_end.unwrap_or(seen.start);
        if let (Some(_), Some((time, _))) = (current, found.last_mut()) {
            let later = process.ranges.partition_point(|range| range.time.start < time.end);
            let next_range = process.ranges.get(later).map_or(Nanos::MAX, |row| row.time.start);
            start = seen.start.min(next_range).max(time.end);
            time.end = if phase == current { seen.end.max(time.end) } else { start };
        }
        if let Some(phase) = phase
            && Some(phase) != current
        {
            found.push((Interval::new(start.min(seen.start), seen.end), phase));
        }
        (current, last_end) = (phase, Some(seen.end));
    }
    found
}

/// Returns the stacks of the launching threads' calls and samples, by their starts.
fn stacks_in_order(
    tables: &Tables,
    process: &ProcessRow,
) -> impl Iterator<Item = (Interval, StackId)> {
    let counts = |&(_, thread, stack): &(Interval, u32, StackId)| {
        stack != StackId::ROOT && tables.threads[thread as usize].launches_kernels
    };
    let calls = process.calls.iter().map(|row| (row.time, row.thread, row.stack));
    let samples = process.samples.iter().map(|row| (row.time, row.thread, row.stack));
    let (mut calls, mut samples) =
        (calls.filter(counts).peekable(), samples.filter(counts).peekable());
    let mut previous = StackId::ROOT;
    std::iter::from_fn(move || {
        let next_call = calls.peek().map_or(Nanos::MAX, |(time, ..)| time.start);
        // A sample may have been taken after a call that begins within its time. One that has only
        // the outer frames of the previous stack may have lost the rest to a race.
        let says_nothing = |&(time, _, stack): &(Interval, u32, StackId)| {
            let is_outer =
                stack != previous && tables.stacks.common_caller(stack, previous) == stack;
            time.start < next_call && (time.end > next_call || is_outer)
        };
        while samples.next_if(says_nothing).is_some() {}
        let (time, _, stack) =
            samples.next_if(|(time, ..)| time.start < next_call).or_else(|| calls.next())?;
        previous = stack;
        Some((time, stack))
    })
}

/// Most servers have no range for the time in which they have no request. What shows is a long
/// pause before a prefill, outside the range of any step.
fn pauses_before_prefills(
    view: &View<'_>,
    list: &WorkList,
    steps: &[Interval],
) -> Vec<(Interval, Phase)> {
    let tables = view.tables;
    let is_prefill = |work| tables.meanings_of(work).has(Meaning::Prefill);
    // A trainer that generates text in its steps does not wait for requests.
    let trains = |work| tables.meanings_of(work).has(Meaning::Optimizer);
    if !view.all_works(list).any(is_prefill) || view.all_works(list).any(trains) {
        return Vec::new();
    }
    // For each step, this has the longest time before it in which the GPU had nothing to do.
    let mut pauses = vec![Interval::default(); steps.len()];
    let mut has_prefill = vec![false; steps.len()];
    let mut busy = Coverage::default();
    for work in view.all_works(list) {
        let launched = tables.launch_time(work);
        let step = steps.partition_point(|step| step.end <= launched);
        let gap = busy.add(work.time);
        if step == 0 || step == steps.len() {
            continue;
        }
        has_prefill[step] |= is_prefill(work);
        let between = Interval::new(steps[step - 1].end, steps[step].start.min(launched));
        if let Some(pause) = gap.map(|gap| gap.intersection(between))
            && pause.duration() > pauses[step].duration()
        {
            pauses[step] = pause;
        }
    }
    let pauses_before = |prefill: bool| {
        let steps = pauses.iter().zip(&has_prefill).skip(1);
        steps.filter(move |&(_, &has_prefill)| has_prefill == prefill).map(|(&pause, _)| pause)
    };
    let usual = quantile(pauses_before(false).map(Interval::duration), 0.5);
    let shortest = MIN_PAUSE.max(usual.saturating_mul(MIN_PAUSE_OVER_USUAL));
    let long = pauses_before(true).filter(|pause| pause.duration() >= shortest);
    long.map(|pause| (pause, Phase::BetweenRequests)).collect()
}
