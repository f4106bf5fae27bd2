//! Works out by how much each kernel arrived late at its collective.
//!
//! A rank is late by as much as its kernel is shorter than the median of the others' kernels. So
//! all the ranks of one slow host are late, and not only the last of them.

use rustc_hash::FxHashMap;

use super::matching::{MatchedCollective, Matches};
use super::rank::{Rank, RankKernel};
use crate::trace::activity::Nanos;

/// A rank that is late here because it had to wait elsewhere is not to blame. So its lateness is
/// also worked out as if every rank had arrived that much earlier, and the smaller figure counts.
pub struct Lateness {
    /// This has a time for each kernel of each rank.
    waits_elsewhere: Vec<Vec<Nanos>>,
    /// These two have a duration for each collective.
    references: Vec<Nanos>,
    references_with_waits: Vec<Nanos>,
}

impl Lateness {
    pub fn of(matches: &Matches) -> Self {
        let waits = Vec::from_iter(matches.ranks.iter().map(|rank| waits_elsewhere(matches, rank)));
        Self {
            references: reference_durations(matches, |_, _| 0),
            references_with_waits: reference_durations(matches, |rank, kernel| waits[rank][kernel]),
            waits_elsewhere: waits,
        }
    }

    /// Returns the index and the lateness of each paired kernel that a rank has in scope. The
    /// stages of a pipeline wait for each other by design, so messages are left out.
    pub fn of_rank(&self, matches: &Matches, rank: usize) -> impl Iterator<Item = (usize, Nanos)> {
        matches.ranks[rank].kernels.iter().enumerate().filter_map(move |(index, kernel)| {
            let collective = kernel.collective.get()?;
            matches.collectives[collective].last_arrival?;
            if !kernel.is_in_scope || kernel.description.operation.is_point_to_point() {
                return None;
            }
            let excused = self.references_with_waits[collective]
                .saturating_sub(self.waits_elsewhere[rank][index]);
            let reference = self.references[collective].min(excused);
            Some((index, reference.saturating_sub(kernel.time.duration())))
        })
    }
}

/// Returns for each of a rank's kernels how long the rank had waited in other collectives since its
/// last one on the same communicator.
fn waits_elsewhere(matches: &Matches, rank: &Rank) -> Vec<Nanos> {
    // Each entry is the end of a kernel, and the sum of all the waits that had ended by then.
    let wait = |kernel: &RankKernel| Some((kernel.time.end, matches.wait_of(kernel)?.0));
    let mut sums = Vec::from_iter([(0, 0)].into_iter().chain(rank.kernels.iter().filter_map(wait)));
    sums.sort();
    for index in 1..sums.len() {
        sums[index].1 = sums[index].1.saturating_add(sums[index - 1].1);
    }
    let waited_by = |time| sums[sums.partition_point(|&(end, _)| end <= time) - 1].1;
    let mut last_ends = FxHashMap::default();
    let since_last = |kernel: &'_ RankKernel| {
        let last_end = last_ends.insert(kernel.description.communicator.clone(), kernel.time.end);
        waited_by(kernel.time.start).saturating_sub(waited_by(last_end.unwrap_or(0)))
    };
    rank.kernels.iter().map(since_last).collect()
}

/// Returns the reference duration of each collective. A shorter kernel arrived late by the
/// difference. `extra` takes the indexes of a rank and of its kernel, and lengthens that kernel.
fn reference_durations(matches: &Matches, extra: impl Fn(usize, usize) -> Nanos) -> Vec<Nanos> {
    let mut durations = Vec::new();
    let reference = |collective: &MatchedCollective| {
        let (shortest, _) = collective.last_arrival?;
        let (_, first) = matches.kernels_of(collective).next()?;
        durations.clear();
        durations.extend(collective.kernel_indexes().map(|(rank, kernel)| {
            matches.ranks[rank].kernels[kernel].time.duration().saturating_add(extra(rank, kernel))
        }));
        // The root of a broadcast may be done before anyone else has come. For such an operation,
        // only a rank that is later than all the others counts.
        let holds_all = first.description.operation.holds_all();
        let index = if holds_all { durations.len().div_ceil(2) } else { 1 };
        let reference = *durations.select_nth_unstable(index).1;
        if !first.is_on_host {
            return Some(reference);
        }
        // A host that waits costs nothing while its GPU still has work.
        let longest_exposed =
            matches.kernels_of(collective).map(|(_, kernel)| kernel.exposed).max();
        Some(reference.min(shortest.saturating_add(longest_exposed?)))
    };
    matches.collectives.iter().map(reference).map(Option::unwrap_or_default).collect()
}
