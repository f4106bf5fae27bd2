//! Numbers the collectives of a communicator whose ranks are known, where the files do not.
//!
//! All ranks make the same collectives in the same order, but their recordings may begin at
//! different ones. Ranks leave a collective together, so two series of kernels are lined up where
//! their ends keep the same distance. That distance is the error between the two clocks.

use std::collections::BTreeSet;

use super::rank::RankKernel;
use crate::analysis::statistics::quantile;
use crate::trace::activity::{MILLISECOND, Nanos};

/// A shift is judged by at most this many pairs of kernels.
const MAX_SAMPLES: usize = 64;
/// Shifts are tried up to this far from the one that the order suggests, and from the clocks' one.
const SEARCH_RADIUS: isize = 64;
/// Ends that lie closer together than this are as good as equal.
const PRECISION: f64 = 10_000.0;
/// The ends of one collective may lie this far apart, however short its kernels are.
const SLACK: Nanos = MILLISECOND / 2;
/// Two clocks drift apart by less than one part in this many.
const DRIFT: Nanos = 10_000;

/// One rank's kernels on one communicator, in the order of their launches.
pub type Series<'a> = Vec<&'a RankKernel>;

/// The number of each kernel in a series. A kernel that does not fit the others has none.
pub type Numbers = Vec<Option<u64>>;

/// Two series, in which the kernel `own[i]` goes with `reference[i + shift]`.
#[derive(Clone, Copy)]
struct Alignment<'a> {
    reference: &'a [&'a RankKernel],
    own: &'a [&'a RankKernel],
    shift: isize,
}

/// Returns the numbers of each series, or `None` for one that cannot be lined up with the longest.
pub fn number_by_order(all: &[Series<'_>]) -> Vec<Option<Numbers>> {
    let Some(reference) = all.iter().rev().max_by_key(|series| series.len()) else {
        return Vec::new();
    };
    let alignments = Vec::from_iter(all.iter().map(|own| Alignment::best(reference, own)));
    let least_shift = alignments.iter().map(|alignment| alignment.shift).min().unwrap_or(0);
    alignments.into_iter().map(|alignment| alignment.numbers(least_shift)).collect()
}

impl<'a> Alignment<'a> {
    fn best(reference: &'a Series<'a>, own: &'a Series<'a>) -> Self {
        let unshifted = Self { reference, own, shift: 0 };
        if std::ptr::eq(reference, own) {
            return unshifted;
        }
        let middle = own.len() / 2;
        let simultaneous = reference.partition_point(|other| other.time.end < own[middle].time.end);
        let by_clocks = simultaneous.cast_signed() - middle.cast_signed();
        let around = |shift: isize| shift - SEARCH_RADIUS..=shift + SEARCH_RADIUS;
        let shifts = BTreeSet::from_iter(around(0).chain(around(by_clocks)));
        let alignments = shifts.into_iter().map(|shift| Self { shift, ..unshifted });
        alignments
            .filter_map(|alignment| Some((alignment.misfit()?, alignment)))
            .min_by(|(one, _), (other, _)| one.total_cmp(other))
            .map_or(unshifted, |(_, alignment)| alignment)
    }

    /// Returns the reference's kernel that goes with the own one at `index`.
    fn partner(self, index: usize) -> Option<&'a RankKernel> {
        self.reference.get(index.checked_add_signed(self.shift)?).copied()
    }

    /// Returns some finished pairs, spread over the part that both series have. The root of a
    /// broadcast may leave before the others, so such pairs are taken only if there are no others.
    fn samples(self) -> Vec<[&'a RankKernel; 2]> {
        let first = (-self.shift).max(0).cast_unsigned();
        let end = self.reference.len().saturating_add_signed(-self.shift).min(self.own.len());
        let stride = end.saturating_sub(first).div_ceil(MAX_SAMPLES).max(1);
        let pairs = (first..end).step_by(stride);
        let pairs = pairs.filter_map(|index| Some([self.partner(index)?, self.own[index]]));
        let mut pairs = Vec::from_iter(pairs.filter(|&pair| have_finished(pair)));
        if pairs.iter().any(|&pair| must_end_together(pair)) {
            pairs.retain(|&pair| must_end_together(pair));
        }
        pairs
    }

    /// Returns the mean logarithm of how far the ends stray from one distance, or `None` if the
    /// series share too few kernels to tell.
    fn misfit(self) -> Option<f64> {
        let samples = self.samples();
        let clock_error = clock_error(&samples);
        let clocks_agree = clock_error.unsigned_abs() <= SLACK;
        let shared = (self.reference.len().cast_signed() - self.shift)
            .min(self.own.len().cast_signed() + self.shift.min(0));
        if samples.is_empty() || shared * 2 < self.own.len().cast_signed() {
            return None;
        }
        // A job with even steps fits at every whole step. So a shift must be clearly better than
        // none, unless the clocks bear it out.
        let handicap = match self.shift {
            _ if clocks_agree && samples.iter().all(|&pair| are_alike(pair)) => 0.0,
            0 => 0.1,
            _ if samples.len() >= 3 => 0.8,
            _ => return None,
        };
        let misfit = |&pair: &[&RankKernel; 2]| {
            let error = distance(pair).abs_diff(clock_error);
            let error = if are_alike(pair) { error } else { error.max(100 * MILLISECOND) };
            (error as f64 / PRECISION).ln_1p()
        };
        Some(handicap + samples.iter().map(misfit).sum::<f64>() / samples.len() as f64)
    }

    /// Returns `None` if more than a quarter of the pairs cannot be one collective.
    fn numbers(self, least_shift: isize) -> Option<Numbers> {
        let clock_error = clock_error(&self.samples());
        let span = self.own[0].time.union(self.own[self.own.len() - 1].time).duration();
        let fits = |pair: [&RankKernel; 2]| {
            let shorter = pair[0].time.duration().min(pair[1].time.duration());
            let ends_fit =
                distance(pair).abs_diff(clock_error) <= shorter / 2 + SLACK + span / DRIFT;
            let times_fit = ends_fit || ran_together(pair);
            are_alike(pair) && (times_fit || !must_end_together(pair) || !have_finished(pair))
        };
        let (mut numbers, mut pairs, mut misfits) = (Numbers::new(), 0, 0);
        for (index, &kernel) in self.own.iter().enumerate() {
            let partner = self.partner(index);
            let is_misfit = partner.is_some_and(|partner| !fits([partner, kernel]));
            pairs += usize::from(partner.is_some());
            misfits += usize::from(is_misfit);
            let number = index + self.shift.abs_diff(least_shift);
            numbers.push(if is_misfit { None } else { Some(number as u64) });
        }
        if misfits * 4 > pairs { None } else { Some(numbers) }
    }
}

fn clock_error(samples: &[[&RankKernel; 2]]) -> i64 {
    quantile(samples.iter().map(|&pair| distance(pair)), 0.5)
}

fn distance([one, other]: [&RankKernel; 2]) -> i64 {
    one.time.end.wrapping_sub(other.time.end).cast_signed()
}

/// Ranks that take turns on one GPU leave a collective whole time slices apart. They share a clock,
/// though, and by that clock neither can finish before the other has begun.
fn ran_together([one, other]: [&RankKernel; 2]) -> bool {
    let (last_start, first_end) =
        (one.time.start.max(other.time.start), one.time.end.min(other.time.end));
    last_start.saturating_sub(first_end) <= SLACK
}

fn are_alike([one, other]: [&RankKernel; 2]) -> bool {
    one.description.can_pair_with(&other.description)
}

fn have_finished(pair: [&RankKernel; 2]) -> bool {
    pair.iter().all(|kernel| kernel.is_finished)
}

fn must_end_together([one, _]: [&RankKernel; 2]) -> bool {
    one.description.operation.holds_all()
}
