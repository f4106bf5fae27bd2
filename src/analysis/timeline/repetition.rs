//! Finds steps in a program that does not mark them, from the order in which it launches work.
//!
//! A pair of consecutive kernels that comes once in a step recurs at a steady distance. So do
//! pairs that come once in a layer, or once in ten steps. The step is the longest such period
//! that several pairs agree on, unless a shorter one runs through it without a break.

use rustc_hash::FxHashMap;

/// Logging adds two or three pairs now and then. A step's own start and end have more.
const AGREEING_PAIRS: usize = 4;
const MIN_REPEATS: usize = 2;
/// More repeats than this are an inner loop's.
const MAX_REPEATS: usize = 250_000;

struct Candidate<'a> {
    period: usize,
    /// How many of the distances between its places are about one period.
    repeats: usize,
    places: &'a [u32],
}

/// Where in `sequence` the first step begins, and then where each one ends.
pub fn cuts(sequence: &[u32]) -> Option<Vec<usize>> {
    let mut places = FxHashMap::<&[u32], Vec<u32>>::default();
    for (place, pair) in (0..).zip(sequence.windows(2)) {
        places.entry(pair).or_default().push(place);
    }
    let mut candidates =
        Vec::from_iter(places.values().filter_map(|it| candidate(it, sequence.len())));
    candidates.sort_by_key(|it| (std::cmp::Reverse(it.period), it.places[0]));
    let groups = || candidates.chunk_by(|a, b| is_about(b.period, a.period));
    let agreed = groups().find(|group| group.len() >= AGREEING_PAIRS);
    let mut best = steadiest(agreed.or_else(|| groups().max_by_key(|group| group.len()))?)?;
    for shorter in groups().filter_map(steadiest) {
        if shorter.divides(best) {
            best = shorter;
        }
    }
    let Candidate { period, places, .. } = *best;

    // Start-up may have had the same pair by chance.
    let is_regular = |pair: &[u32]| is_about((pair[1] - pair[0]) as usize, period);
    let places = &places[places.windows(2).position(is_regular)?..];
    // The pair lies anywhere in its step. The last step ends where the repetition does.
    let [.., before, last] = *places else { return None };
    let repeated = sequence[last as usize..].iter().zip(&sequence[before as usize..last as usize]);
    let rest_of_step = repeated.take_while(|(a, b)| a == b).count();
    let ends = places.iter().map(|&place| place as usize + rest_of_step);
    let first_end = places[0] as usize + rest_of_step;
    let start = is_about(first_end.min(period), period).then(|| first_end.saturating_sub(period));
    Some(start.into_iter().chain(ends).collect())
}

impl Candidate<'_> {
    /// Whether this beat runs unbroken through the longer one, which then only varies its steps.
    /// The beat of layers breaks at the end of each step.
    fn divides(&self, longer: &Self) -> bool {
        let breaks = self.places.len() - 1 - self.repeats;
        self.period < longer.period
            && breaks * 2 < longer.repeats
            && self.repeats * self.period * 10 >= longer.repeats * longer.period * 9
    }
}

fn steadiest<'a, 'b>(group: &'a [Candidate<'b>]) -> Option<&'a Candidate<'b>> {
    group.iter().rev().max_by_key(|candidate| candidate.repeats)
}

fn candidate(places: &[u32], total: usize) -> Option<Candidate<'_>> {
    let mut distances = Vec::from_iter(places.windows(2).map(|pair| (pair[1] - pair[0]) as usize));
    if !(MIN_REPEATS..=MAX_REPEATS).contains(&distances.len()) {
        return None;
    }
    let middle = distances.len() / 2;
    let period = *distances.select_nth_unstable(middle).1;
    let repeats = distances.iter().filter(|&&distance| is_about(distance, period)).count();
    let is_steady = repeats >= MIN_REPEATS && repeats * 3 >= distances.len() * 2;
    let is_most_of_the_run = (repeats + 1) * period * 2 >= total;
    (is_steady && is_most_of_the_run).then_some(Candidate { period, repeats, places })
}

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
    fn work_that_does_not_repeat_has_no_steps() {
        assert_eq!(lengths("abababcdefghijklmnopqrs"), None);
        assert_eq!(lengths("a"), None);
    }
}
