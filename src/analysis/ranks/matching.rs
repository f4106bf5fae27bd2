//! Matches each rank's kernels with those of the other ranks that took part in the same collective.

use std::mem;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::rank::{Rank, RankKernel};
use crate::analysis::tables::collectives::CollectiveNumber;
use crate::analysis::tables::index::OptionalIndex;
use crate::trace::activity::{Collective, Name, Nanos, Operation};

/// Takes ranks one at a time. The windows of one rank must come in order of time.
#[derive(Default)]
pub struct Matcher {
    matches: Matches,
    /// The index of a key here is the index of its collective among the matches.
    keys: IndexSet<CollectiveKey, FxBuildHasher>,
    /// For files that do not number their collectives, this counts how many each rank has had on
    /// each communicator.
    counts: FxHashMap<(Counter, Name), u64>,
}

/// All ranks, and all the collectives that their kernels belong to.
#[derive(Default)]
pub struct Matches {
    pub ranks: Vec<Rank>,
    pub collectives: Vec<MatchedCollective>,
}

/// One collective, with the kernel of each rank that entered it.
#[derive(Default)]
pub struct MatchedCollective {
    /// Each entry is the index of a rank, and the index of a kernel among that rank's.
    kernels: SmallVec<[(u32, u32); 2]>,
    pub sequence: Option<u64>,
    /// The length of the shortest kernel, and the index of its rank, which therefore came last.
    /// This is set only if several ranks entered the collective, and all of them finished it.
    pub last_arrival: Option<(Nanos, u32)>,
}

/// What is the same for all the kernels of one collective.
#[derive(PartialEq, Eq, Hash)]
struct CollectiveKey {
    communicator: Name,
    operation: Operation,
    /// A message has a sender and a receiver.
    ends: Option<(u32, u32)>,
    number: CollectiveNumber,
}

/// Whose collectives are counted together. All the windows of a numbered rank share one count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Counter {
    RankNumber(u32),
    Index(usize),
}

impl Matcher {
    pub fn add(&mut self, mut rank: Rank) {
        let index = self.matches.ranks.len();
        let counter = rank.id.rank.map_or(Counter::Index(index), Counter::RankNumber);
        let numbers = mem::take(&mut rank.numbers);
        for (kernel_index, (kernel, number)) in (0..).zip(rank.kernels.iter_mut().zip(numbers)) {
            let Some(key) = self.key(&kernel.description, number, counter) else { continue };
            let (collective, is_new) = self.keys.insert_full(key);
            let collectives = &mut self.matches.collectives;
            if is_new {
                collectives
                    .push(MatchedCollective { sequence: number.sequence, ..Default::default() });
            }
            collectives[collective].kernels.push((index as u32, kernel_index));
            kernel.collective = OptionalIndex::new(collective);
        }
        rank.kernels.shrink_to_fit();
        self.matches.ranks.push(rank);
    }

    /// Returns `None` for a kernel that cannot be matched.
    fn key(
        &mut self,
        kernel: &Collective,
        mut number: CollectiveNumber,
        counter: Counter,
    ) -> Option<CollectiveKey> {
        let communicator = kernel.communicator.clone()?;
        let (operation, ends) = match (kernel.operation, kernel.group_rank.zip(kernel.peer)) {
            (operation, _) if !operation.is_point_to_point() => (operation, None),
            (Operation::Send, Some((own, peer))) => (Operation::Send, Some((own, peer))),
            (Operation::Receive, Some((own, peer))) => (Operation::Send, Some((peer, own))),
            (_, Some((own, peer))) => (Operation::Send, Some((own.min(peer), own.max(peer)))),
            (_, None) => return None,
        };
        if number.sequence.is_none() {
            // Only collectives are counted, since not all ranks send each message. A kernel without
            // a size is the rest of a group that was too large for one kernel.
            if ends.is_some() || kernel.bytes.is_none() {
                return None;
            }
            let count = self.counts.entry((counter, communicator.clone())).or_default();
            number.sequence = Some(*count);
            *count += 1;
        }
        Some(CollectiveKey { communicator, operation, ends, number })
    }

    /// Works out which rank came last to each collective.
    pub fn finish(self) -> Matches {
        let mut matches = self.matches;
        for index in 0..matches.collectives.len() {
            let collective = &matches.collectives[index];
            let entered = collective.rank_count();
            // If there are more kernels than the group has ranks, two runs have been mixed up.
            let is_sound = |(_, kernel): (usize, &RankKernel)| {
                kernel.is_finished
                    && kernel.description.group_size.is_none_or(|size| entered <= size as usize)
            };
            if entered > 1 && matches.kernels_of(collective).all(is_sound) {
                let kernels = matches.kernels_of(collective);
                let shortest =
                    kernels.map(|(rank, kernel)| (kernel.time.duration(), rank as u32)).min();
                matches.collectives[index].last_arrival = shortest;
            }
        }
        matches
    }
}

impl MatchedCollective {
    pub fn rank_count(&self) -> usize {
        self.kernels.len()
    }

    /// Returns the index of each rank, with the index of its kernel.
    pub fn kernel_indexes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.kernels.iter().map(|&(rank, kernel)| (rank as usize, kernel as usize))
    }

    pub fn rank_indexes(&self) -> impl Iterator<Item = usize> {
        self.kernels.iter().map(|&(rank, _)| rank as usize)
    }
}

impl Matches {
    /// Returns the index of each rank that entered `collective`, with its kernel.
    pub fn kernels_of<'a>(
        &'a self,
        collective: &'a MatchedCollective,
    ) -> impl Iterator<Item = (usize, &'a RankKernel)> {
        collective.kernel_indexes().map(|(rank, kernel)| (rank, &self.ranks[rank].kernels[kernel]))
    }

    pub fn collective_of(&self, kernel: &RankKernel) -> Option<&MatchedCollective> {
        Some(&self.collectives[kernel.collective.get()?])
    }

    /// Returns for how long `kernel` waited for the last rank, and the index of that rank.
    pub fn wait_of(&self, kernel: &RankKernel) -> Option<(Nanos, usize)> {
        let (shortest, rank) = self.collective_of(kernel)?.last_arrival?;
        Some((kernel.time.duration() - shortest, rank as usize))
    }
}
