//! Numbers the collectives of a communicator whose ranks are not known.
//!
//! Ranks that make the same collectives in the same order may still be in different groups. So
//! kernels count as one collective only if the clocks say that they ended at the same moment.

use rustc_hash::FxHashSet;

use super::by_order::{Numbers, Series};
use super::rank::RankKernel;
use crate::trace::activity::Nanos;

/// Two ends are simultaneous within this time, plus one part in this many of the shorter kernel.
const SLACK: Nanos = 20_000;
const PARTS: Nanos = 20;

/// Returns the numbers of each series, or `None` for one that may meet others only by chance.
pub fn number_by_time(all: &[Series<'_>]) -> Vec<Option<Numbers>> {
    let mut by_end = Vec::new();
    for (series, kernels) in all.iter().enumerate() {
        let finished = kernels.iter().enumerate().filter(|(_, kernel)| kernel.is_finished);
        by_end.extend(finished.map(|(index, &kernel)| (kernel, series, index)));
    }
    by_end.sort_by_key(|&(kernel, ..)| kernel.time.end);

    let mut numbers = Vec::from_iter(all.iter().map(|series| vec![None; series.len()]));
    let (mut rest, mut number, mut members) = (&by_end[..], 0, FxHashSet::default());
    while let Some(&(first, ..)) = rest.first() {
        members.clear();
        let joins = |&&(kernel, series, _): &&(&RankKernel, usize, usize)| {
            end_together(first, kernel) && members.insert(series)
        };
        let (collective, later) = rest.split_at(rest.iter().take_while(joins).count());
        if collective.len() > 1 {
            for &(_, series, index) in collective {
                numbers[series][index] = Some(number);
            }
            number += 1;
        }
        rest = later;
    }
    let unless_by_chance = |numbers: Numbers| {
        let paired = numbers.iter().flatten().count();
        if paired * 3 < numbers.len() { None } else { Some(numbers) }
    };
    numbers.into_iter().map(unless_by_chance).collect()
}

fn end_together(first: &RankKernel, later: &RankKernel) -> bool {
    let shorter = first.time.duration().min(later.time.duration());
    first.description.can_pair_with(&later.description)
        && later.time.end - first.time.end <= SLACK + shorter / PARTS
}
