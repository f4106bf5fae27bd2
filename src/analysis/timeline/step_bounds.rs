//! Finds the times on the host at which steps begin and end, from ranges or from repetition.

use super::repetition;
use super::view::{View, WorkList};
use crate::analysis::tables::range_tree::StepMarker;
use crate::analysis::tables::rows::RangeRow;
use crate::trace::activity::{Interval, Name, Nanos};

/// One list for each recorded window that has steps. A list has the time at which the window's
/// first step begins, and then the time at which each of its steps ends.
pub type StepBounds = Vec<Vec<Nanos>>;

/// Returns the name and the bounds of each kind of range that marks steps, the most reliable first.
pub fn from_ranges(view: &View<'_>, list: &WorkList) -> Vec<(Name, StepBounds)> {
    let tree = &view.tables.ranges;
    let ranges = list.process.map_or(&[][..], |process| &view.tables.processes[process].ranges);
    // A name such as "step" may mean something else, so it must come twice to be believed.
    let candidates = [
        (None, 1),
        (Some(StepMarker::ProfilerStep), 1),
        (Some(StepMarker::Step), 2),
        (Some(StepMarker::Optimizer), 2),
    ];
    let mut found = Vec::new();
    for (marker, fewest_steps) in candidates {
        let is_candidate = |range: &&RangeRow| match marker {
            None => range.is_chosen_step,
            marker => tree.step_marker(range.node) == marker,
        };
        let Some(first) = ranges.iter().find(is_candidate) else { continue };
        let name = tree.name(first.node);
        let alike = ranges.iter().filter(is_candidate);
        let mut steps =
            outermost(alike.filter(|range| range.has_ended && tree.name(range.node) == name));
        // The optimizer's range is only the end of a step, so a step lies between two such ends.
        if marker == Some(StepMarker::Optimizer) {
            steps = steps.windows(2).map(|pair| Interval::new(pair[0].end, pair[1].end)).collect();
        }
        if steps.len() >= fewest_steps {
            found.push((name.clone(), group_by_window(list, steps)));
        }
    }
    found
}

/// Returns the times of the ranges that do not lie inside another of them.
fn outermost<'a>(ranges: impl Iterator<Item = &'a RangeRow>) -> Vec<Interval> {
    let mut times = Vec::from_iter(ranges.map(|range| range.time));
    times.dedup_by(|later, earlier| later.start < earlier.end);
    times
}

/// Returns the bounds of steps that were found in the order in which work was launched.
pub fn from_repetition(view: &View<'_>, list: &WorkList) -> Option<StepBounds> {
    let tables = view.tables;
    // Streams interleave differently from step to step, but launches do not.
    let launched = view.indexes_by_launch(list);
    let work = |position: usize| &tables.works[launched[position] as usize];
    let types = Vec::from_iter((0..launched.len()).map(|position| work(position).work_type));
    let step = |cuts: &[usize]| {
        let [first, last] = [cuts[0], cuts[1] - 1].map(|at| tables.launch_time(work(at)));
        Interval::new(first, last + 1)
    };
    let mut bounds = group_by_window(list, repetition::cuts(&types)?.windows(2).map(step));
    // Several threads may launch, and then the launches need not be in order of time.
    bounds.iter_mut().for_each(|window| window.sort());
    Some(bounds)
}

/// Within a window, each step begins where the one before it ended. A step that reaches across a
/// pause was recorded only in part, and is left out.
fn group_by_window(list: &WorkList, steps: impl IntoIterator<Item = Interval>) -> StepBounds {
    let mut bounds = StepBounds::new();
    for step in steps {
        let window = list.window_at(step.start);
        if list.window_at(step.end) != window {
            continue;
        }
        match bounds.last_mut() {
            Some(earlier) if list.window_at(earlier[0]) == window => earlier.push(step.end),
            _ => bounds.push(vec![step.start, step.end]),
        }
    }
    bounds
}
