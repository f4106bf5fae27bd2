//! Pairs the lines and the obstacles that kept the GPU waiting in the two traces.
//!
//! Such a line launches nothing by which it could be recognised once an edit has moved it. So
//! within a function, it is first paired with a line that takes as long.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::host_profile::{HostProfile, HostWait};
use super::lines::by_function;
use super::noise::{ChangeStatus, Comparison, Samples};
use crate::analysis::tables::call_tree::SourceLine;
use crate::trace::activity::Obstacle;

/// Pairing compares every line of a function with every other, so it takes only the longest.
const MAX_LINES_OF_A_FUNCTION: usize = 100;

/// What the GPU waited for. A line is as the later trace has it, unless it is gone.
#[derive(Clone, Copy)]
pub enum HostSubject<'a> {
    Line(&'a SourceLine),
    Obstacle(Obstacle),
}

type Line<'a> = (&'a SourceLine, &'a HostWait);
type PairingRule<'r> = &'r dyn Fn(Line<'_>, Line<'_>) -> bool;
type LinePair<'a> = [Option<Line<'a>>; 2];

/// Returns all that either trace waited for, with its time in both.
pub fn host_pairs<'a>(
    profiles: [&'a HostProfile; 2],
    comparison: &Comparison,
) -> Vec<(HostSubject<'a>, [Option<&'a HostWait>; 2])> {
    let obstacles =
        BTreeSet::from_iter(profiles.iter().flat_map(|profile| profile.by_obstacle.keys()));
    let obstacles = obstacles.into_iter().map(|obstacle| {
        (HostSubject::Obstacle(*obstacle), profiles.map(|side| side.by_obstacle.get(obstacle)))
    });
    let functions = by_function(profiles.map(|profile| &profile.by_line));
    let lines = functions.flat_map(|lines| pair_lines(lines, comparison)).filter_map(|pair| {
        let (source, _) = pair[1].or(pair[0])?;
        Some((HostSubject::Line(source), pair.map(|line| Some(line?.1))))
    });
    obstacles.chain(lines).collect()
}

/// Pairs the lines of one function in the two traces.
fn pair_lines<'a>(mut unpaired: [Vec<Line<'a>>; 2], comparison: &Comparison) -> Vec<LinePair<'a>> {
    for lines in &mut unpaired {
        lines.sort_by_key(|(_, wait)| Reverse(wait.samples.total().time as u64));
        lines.truncate(MAX_LINES_OF_A_FUNCTION);
    }
    let is_same = |samples| comparison.row_change(samples).status() == ChangeStatus::Same;
    let same_time = |one: Line<'_>, other: Line<'_>| is_same([one.1.samples, other.1.samples]);
    let same_number = |one: Line<'_>, other: Line<'_>| one.0.line == other.0.line;
    // A line with next to no time may only have slipped into the place of one that moved.
    let both_matter = |one: Line<'_>, other: Line<'_>| {
        let nothing = Samples::default();
        !is_same([one.1.samples, nothing]) && !is_same([nothing, other.1.samples])
    };
    let rules: [PairingRule<'_>; 4] = [
        &|one, other| same_number(one, other) && same_time(one, other),
        &same_time,
        &|one, other| same_number(one, other) && both_matter(one, other),
        // What is left has both moved and changed, and is paired in order of length.
        &|_, _| true,
    ];
    let [mut before, mut after] = unpaired;
    let mut pairs = Vec::new();
    for is_partner in rules {
        before.retain(|&line| {
            let partner = after.iter().position(|&other| is_partner(line, other));
            if let Some(index) = partner {
                pairs.push([Some(line), Some(after.remove(index))]);
            }
            partner.is_none()
        });
    }
    pairs.extend(before.into_iter().map(|line| [Some(line), None]));
    pairs.extend(after.into_iter().map(|line| [None, Some(line)]));
    pairs
}
