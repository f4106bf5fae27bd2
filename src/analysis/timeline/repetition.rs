//! Finds steps in a program that does not mark them, from the order in which it launches work.
//!
//! A pair of consecutive kernels that comes once in a step recurs at a steady distance, which is
//! its period. So do pairs that come once in a layer, or once in ten steps. The step is the longest
//! period that several pairs agree on, unless a shorter period runs through it without a break.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

/// This many pairs must have about the same period. Logging adds only two or three pairs now and
/// then, while the start and the end of a step have more.
const AGREEING_PAIRS: usize = 4;
const MIN_REPEATS: usize = 2;
/// Steps that are less than half of the run must repeat this often.
const MIN_REPEATS_OF_A_SHORT_RUN: usize = 10;
/// A pair that repeats more often than this belongs to an inner loop.
const MAX_REPEATS: usize = 250_000;

/// A pair of kernels that recurs steadily.
struct PeriodicPair<'a> {
    /// The median distance from one of its positions to the next.
    period: usize,
    /// This many of those distances are about one period.
    repeats: usize,
    positions: &'a [u32],
}

/// Returns the position in `sequence` at which the first step begins, and then the position at
/// which each step ends. Each number in `sequence` stands for one kind of work.
pub fn cuts(sequence: &[u32]) -> Option<Vec<usize>> {
    let mut positions = FxHashMap::<&[u32], Vec<u32>>::default();
    for (position, pair) in (0..).zip(sequence.windows(2)) {
        positions.entry(pair).or_default().push(position);
    }
    let mut pairs = Vec::from_iter(positions.values().filter_map(|pair| PeriodicPair::new(pair)));
    // The steps are most of the run. Failing that, they are what runs on to its end, after a
    // start-up that tuned its kernels and so launched more of them than the steps do.
    let covers_most = |pair: &PeriodicPair<'_>| pair.coverage() * 2 >= sequence.len();
    if pairs.iter().any(covers_most) {
        pairs.retain(covers_most);
    } else {
        pairs.retain(|pair| pair.ends_the_run(sequence.len()));
    }
    pairs.sort_by_key(|pair| (Reverse(pair.period), pair.positions[0]));
    let groups = || pairs.chunk_by(|pair, next| is_about(next.period, pair.period));
    let agreed = groups().find(|group| group.len() >= AGREEING_PAIRS);
    let mut best = steadiest(agreed.or_else(|| groups().max_by_key(|group| group.len()))?)?;
    for shorter in groups().filter_map(steadiest) {
        if shorter.runs_unbroken_through(best) {
            best = shorter;
        }
    }
    let PeriodicPair { period, positions, .. } = *best;

    // Start-up may have had the same pair by chance, so the steps begin with its first full period.
    let is_one_period = |two: &[u32]| is_about((two[1] - two[0]) as usize, period);
    let positions = &positions[positions.windows(2).position(is_one_period)?..];
    // The pair may lie anywhere in its step. The last step ends where the repetition does, which
    // tells how far it is from the pair to the end of every step.
    let [.., before, last] = *positions else { return None };
    let repeated = sequence[last as usize..].iter().zip(&sequence[before as usize..last as usize]);
    let rest_of_step = repeated.take_while(|(later, earlier)| later == earlier).count();
    let mut cuts =
        Vec::from_iter(positions.iter().map(|&position| position as usize + rest_of_step));
    // What comes before the first of those ends is a step too, if there is enough of it.
    if is_about(cuts[0].min(period), period) {
        cuts.insert(0, cuts[0].saturating_sub(period));
    }
    Some(cuts)
}

impl<'a> PeriodicPair<'a> {
    /// Returns `None` unless the positions are steady.
    fn new(positions: &'a [u32]) -> Option<Self> {
        let mut distances =
            Vec::from_iter(positions.windows(2).map(|two| (two[1] - two[0]) as usize));
        if !(MIN_REPEATS..=MAX_REPEATS).contains(&distances.len()) {
            return None;
        }
        let middle = distances.len() / 2;
        let period = *distances.select_nth_unstable(middle).1;
        let repeats = distances.iter().filter(|&&distance| is_about(distance, period)).count();
        let is_steady = repeats >= MIN_REPEATS && repeats * 3 >= distances.len() * 2;
        if is_steady { Some(Self { period, repeats, positions }) } else { None }
    }

    /// Returns how many kernels its periods hold.
    fn coverage(&self) -> usize {
        (self.repeats + 1) * self.period
    }

    /// Returns whether the pair repeats many times, and until the end of `total` kernels.
    fn ends_the_run(&self, total: usize) -> bool {
        let after = total - self.positions[self.positions.len() - 1] as usize;
        self.repeats >= MIN_REPEATS_OF_A_SHORT_RUN
            && self.coverage() * 20 >= total
            && after <= self.period * 2
    }

    /// Returns whether this pair keeps its period through the whole of a longer one. If it does,
    /// the longer period is only a pattern among steps. The period of layers does not, since it
    /// breaks at the end of each step.
    fn runs_unbroken_through(&self, longer: &Self) -> bool {
        let breaks = self.positions.len() - 1 - self.repeats;
        self.period < longer.period
            && breaks * 2 < longer.repeats
            && self.repeats * self.period * 10 >= longer.repeats * longer.period * 9
    }
}

/// Returns the first of the pairs that have the most repeats.
fn steadiest<'a, 'b>(group: &'a [PeriodicPair<'b>]) -> Option<&'a PeriodicPair<'b>> {
    group.iter().rev().max_by_key(|pair| pair.repeats)
}

/// Returns whether `distance` is within a tenth of `period`.
fn is_about(distance: usize, period: usize) -> bool {
    distance.abs_diff(period) * 10 <= period
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(sequence: &str) -> Option<(usize, Vec<usize>)> {
        let cuts = cuts(&Vec::from_iter(sequence.chars().map(u32::from)))?;
        Some((cuts[0], cuts.windows(2).map(|pair| pair[1] - pair[0]).collect()))
    }

    #[test]
    fn a_step_is_not_a_layer_and_leaves_start_up_out() {
        let step = format!("ef{}gh", "abc".repeat(30));
        assert_eq!(lengths(&format!("xyzxy{}q", step.repeat(5))), Some((5, vec![94; 5])));
    }

    #[test]
    fn logging_every_few_steps_does_not_make_them_one() {
        let run = format!("{}L", "abcdefghijkl".repeat(4)).repeat(5);
        let (_, lengths) = lengths(&run).unwrap();
        assert_eq!(lengths.len(), 20);
    }

    #[test]
    fn steps_that_pick_their_kernels_in_turn_are_not_one() {
        let tokens =
            ["12", "34", "56", "78"].map(|variant| format!("ef{}{variant}gh", "abc".repeat(9)));
        assert_eq!(lengths(&tokens.concat().repeat(4)), Some((29, vec![33; 15])));
    }

    #[test]
    fn steps_are_found_after_a_start_up_that_outnumbers_them() {
        let tuning = String::from_iter(('α'..='ω').flat_map(|kernel| [kernel; 20]));
        assert_eq!(lengths(&(tuning + &"abcde".repeat(20))), Some((500, vec![5; 20])));
    }

    #[test]
    fn work_that_does_not_repeat_has_no_steps() {
        assert_eq!(lengths("abababcdefghijklmnopqrs"), None);
        assert_eq!(lengths("a"), None);
    }
}
