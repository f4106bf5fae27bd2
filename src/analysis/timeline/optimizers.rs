//! Finds steps from the ranges of optimizers, each of which is only the end of a step.
//!
//! A loop may run several optimizers in turn, as that of a GAN does. A step has one round of them.

use super::view::{View, WorkList};
use crate::analysis::tables::call_tree::LineId;
use crate::analysis::tables::rows::RangeRow;
use crate::trace::activity::{Interval, Name};

/// One pass of a program's loop runs no more optimizers than this.
const MAX_OPTIMIZERS_IN_A_STEP: usize = 12;

/// What tells one optimizer's turn from another's.
#[derive(Clone, Copy)]
struct Turn<'a> {
    name: &'a Name,
    line: Option<LineId>,
    /// The optimizer itself makes this many launches.
    own_launches: usize,
    /// These were made between the end of the optimizer before it and its own end.
    launches: usize,
}

/// `ranges` are those of the optimizers, in order. There is at least one.
pub fn steps_between_optimizers(
    view: &View<'_>,
    list: &WorkList,
    ranges: &[&RangeRow],
) -> Vec<Interval> {
    let tables = view.tables;
    let turn = |range: &&RangeRow| Turn {
        name: tables.ranges.name(range.node),
        line: None,
        own_launches: 0,
        launches: 0,
    };
    let mut turns = Vec::from_iter(ranges.iter().map(turn));
    let mut early_launches = Vec::new();
    for &index in list.works.iter().filter(|&&index| !tables.continues_replay(index)) {
        let work = tables.whole_work(index);
        let launched = tables.launch_time(work);
        let next = ranges.partition_point(|range| range.time.end <= launched);
        if let Some(turn) = turns.get_mut(next) {
            turn.launches += 1;
            if launched >= ranges[next].time.start {
                turn.own_launches += 1;
                turn.line = tables.stacks.user_line(work.stack);
            }
        }
        if next < MAX_OPTIMIZERS_IN_A_STEP {
            early_launches.push(launched);
        }
    }
    // The launches before the first optimizer include start-up, so that turn is not compared.
    let period = turns_in_a_step(&turns[1..]);
    let first = (ranges.len() - 1) % period;
    let ends = Vec::from_iter(ranges[first..].iter().step_by(period).map(|range| range.time.end));
    let mut steps = Vec::from_iter(ends.windows(2).map(|pair| Interval::new(pair[0], pair[1])));

    // Nothing marks the start of the first step, so it gets as many launches as the second has.
    let in_second: usize =
        turns.iter().skip(first + 1).take(period).map(|turn| turn.launches).sum();
    early_launches.retain(|&launched| launched < ends[0]);
    early_launches.sort();
    if in_second > 0 && early_launches.len() * 10 >= in_second * 9 {
        let start = early_launches[early_launches.len().saturating_sub(in_second)];
        steps.insert(0, Interval::new(start, ends[0]));
    }
    steps
}

/// Returns after how many turns the same optimizers come again.
fn turns_in_a_step(turns: &[Turn<'_>]) -> usize {
    let is_about = |one: usize, other: usize| one.abs_diff(other) * 4 <= one.max(other);
    let is_same_optimizer = |one: &Turn<'_>, other: &Turn<'_>| {
        let follows_another = |turn: &Turn<'_>| turn.launches == turn.own_launches;
        (one.name, one.line, follows_another(one))
            == (other.name, other.line, follows_another(other))
            && is_about(one.own_launches, other.own_launches)
    };
    let has_same_work = |one: &Turn<'_>, other: &Turn<'_>| is_about(one.launches, other.launches);
    let repeats = |period: usize, are_alike: &dyn Fn(&Turn<'_>, &Turn<'_>) -> bool| {
        let pairs = turns.iter().zip(turns.iter().skip(period));
        let (compared, alike) =
            (pairs.len(), pairs.filter(|(one, other)| are_alike(one, other)).count());
        compared >= period && alike * 10 > compared * 9
    };
    match (1..=MAX_OPTIMIZERS_IN_A_STEP).find(|&period| repeats(period, &is_same_optimizer)) {
        // Two optimizers may look the same, and differ only in the model that runs before each.
        Some(1)
            if repeats(1, &|one, next| !has_same_work(one, next)) && repeats(2, &has_same_work) =>
        {
            2
        }
        Some(period) => period,
        None => {
            let again = turns.iter().skip(1).position(|turn| turn.name == turns[0].name);
            again.map_or(1, |distance| (distance + 1).min(MAX_OPTIMIZERS_IN_A_STEP))
        }
    }
}
