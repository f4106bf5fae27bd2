//! Works out how far apart the hosts' clocks are, from collectives that all their ranks leave at
//! once.

use super::matching::{MatchedCollective, Matches};
use crate::analysis::statistics::quantile;
use crate::trace::activity::{Nanos, Operation};

/// What it takes to set one clock by the reference clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockCorrection {
    /// This is added to the clock's times.
    pub nanos: i64,
    /// The correction is the median over this many kernels. The reference clock itself has 0.
    pub samples: usize,
}

/// How far apart a collective's kernels may end. All-reduces end closest together, and among them
/// the ones that move the least data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Imprecision {
    is_not_all_reduce: bool,
    transfer_time: Nanos,
}

/// Returns a correction for each of `clock_count` clocks. The reference is the first clock that has
/// a usable collective. A clock that no chain of collectives ties to it gets `None`.
pub fn clock_corrections(matches: &Matches, clock_count: usize) -> Vec<Option<ClockCorrection>> {
    let clock_of = |rank: usize| matches.ranks[rank].clock;
    let usable = || {
        let collectives = matches.collectives.iter();
        collectives.filter_map(|collective| Some((collective, imprecision(matches, collective)?)))
    };
    let mut corrections = vec![None; clock_count];
    let clocks_in_use =
        usable().flat_map(|(collective, _)| collective.rank_indexes()).map(clock_of);
    if let Some(reference) = corrections.get_mut(clocks_in_use.min().unwrap_or(0)) {
        *reference = Some(ClockCorrection::default());
    }
    // Each round corrects the clocks that share a collective with one that is corrected already.
    loop {
        let mut samples = vec![Vec::<(Imprecision, i64)>::new(); clock_count];
        for (collective, imprecision) in usable() {
            let ends = || {
                matches
                    .kernels_of(collective)
                    .map(|(rank, kernel)| (clock_of(rank), kernel.time.end))
            };
            let corrected = |(clock, end): (usize, Nanos)| {
                Some(end.wrapping_add_signed(corrections[clock]?.nanos))
            };
            let Some(true_end) = ends().find_map(corrected) else { continue };
            for (clock, end) in ends().filter(|&(clock, _)| corrections[clock].is_none()) {
                samples[clock].push((imprecision, true_end.wrapping_sub(end).cast_signed()));
            }
        }
        if samples.iter().all(Vec::is_empty) {
            return corrections;
        }
        for (correction, mut samples) in corrections.iter_mut().zip(samples) {
            if !samples.is_empty() {
                samples.sort_by_key(|&(imprecision, _)| imprecision);
                samples.truncate(samples.len().div_ceil(2));
                let nanos = quantile(samples.iter().map(|&(_, difference)| difference), 0.5);
                *correction = Some(ClockCorrection { nanos, samples: samples.len() });
            }
        }
    }
}

/// Returns `None` for a collective whose ranks need not end together.
fn imprecision(matches: &Matches, collective: &MatchedCollective) -> Option<Imprecision> {
    let (transfer_time, _) = collective.last_arrival?;
    let operation = matches.kernels_of(collective).next()?.1.description.operation;
    if !operation.holds_all() {
        return None;
    }
    Some(Imprecision { is_not_all_reduce: operation != Operation::AllReduce, transfer_time })
}
