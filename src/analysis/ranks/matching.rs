//! Matches each rank's kernels with those of the other ranks that took part in the same collective.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::by_order::{Series, number_by_order};
use super::by_time::number_by_time;
use super::rank::{Rank, RankKernel};
use crate::analysis::tables::collectives::CollectiveNumber;
use crate::analysis::tables::index::OptionalIndex;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Name, Nanos, Operation};

/// Takes ranks one at a time. The windows of one rank must come in order of time.
#[derive(Default)]
pub struct Matcher {
    matches: Matches,
    /// The index of a key here is the index of its collective among the matches.
    keys: IndexSet<CollectiveKey, FxBuildHasher>,
    /// These kernels have no numbers in their files, and get them once all ranks are known.
    unnumbered: IndexMap<Channel, BTreeMap<Member, Vec<KernelIndex>>, FxBuildHasher>,
}

/// The index of a rank, and the index of a kernel among that rank's.
type KernelIndex = (u32, u32);

/// All ranks, and all the collectives that their kernels belong to.
#[derive(Default)]
pub struct Matches {
    pub ranks: Vec<Rank>,
    pub collectives: Vec<MatchedCollective>,
    /// These ranks have a series of kernels that could not be lined up with the other ranks'.
    pub unaligned: BTreeSet<WorkerId>,
}

/// One collective, with the kernel of each rank that entered it.
#[derive(Default)]
pub struct MatchedCollective {
    kernels: SmallVec<[KernelIndex; 2]>,
    pub sequence: Option<u64>,
    /// The length of the shortest kernel, and the index of its rank, which therefore came last.
    /// This is set only if several ranks entered the collective, and all of them finished it.
    pub last_arrival: Option<(Nanos, u32)>,
}

/// What is the same for all the kernels of one collective.
#[derive(PartialEq, Eq, Hash)]
struct CollectiveKey {
    channel: Channel,
    operation: Operation,
    number: CollectiveNumber,
}

/// What is the same for all the kernels that are numbered in one sequence.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Channel {
    communicator: Name,
    /// A message has a sender and a receiver.
    ends: Option<(u32, u32)>,
}

/// Whose kernels make one series. All the windows of a numbered rank make one together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Member {
    /// The second number is the rank in the communicator, of which one process may have several.
    RankNumber(u32, Option<u32>),
    Index(u32),
}

impl Channel {
    /// Returns `None` for a kernel that cannot be matched. `own` is the kernel's end of a message.
    fn of(kernel: &Collective, own: Option<u32>) -> Option<Self> {
        let ends = match (kernel.operation, own.zip(kernel.peer)) {
            (operation, _) if !operation.is_point_to_point() => None,
            (Operation::Send, Some((own, peer))) => Some((own, peer)),
            (Operation::Receive, Some((own, peer))) => Some((peer, own)),
            (_, Some((own, peer))) => Some((own.min(peer), own.max(peer))),
            (_, None) => return None,
        };
        Some(Self { communicator: kernel.communicator.clone()?, ends })
    }
}

impl Matcher {
    pub fn add(&mut self, mut rank: Rank) {
        let (index, id) = (self.matches.ranks.len() as u32, rank.id);
        let has_size = |kernel: &RankKernel| {
            kernel.description.bytes.or(kernel.description.bytes_per_rank).is_some()
        };
        let has_sizes = rank.kernels.iter().any(has_size);
        let numbers = mem::take(&mut rank.numbers);
        rank.kernels.shrink_to_fit();
        self.matches.ranks.push(rank);
        for (kernel_index, number) in (0..).zip(numbers) {
            let kernel = self.matches.kernel((index, kernel_index));
            let description = &kernel.description;
            if kernel.is_sampled {
                continue;
            }
            if number.sequence.is_some() {
                if let Some(channel) = Channel::of(description, description.group_rank) {
                    self.enter((index, kernel_index), channel, number);
                }
                continue;
            }
            // A kernel that alone lacks a size is a part of a group that could not be divided.
            // PyTorch, which numbers no messages, names a peer by its rank in the whole job.
            if (has_size(kernel) || !has_sizes || kernel.is_on_host)
                && let Some(channel) = Channel::of(description, id.rank.or(description.group_rank))
            {
                let member = match id.rank {
                    Some(rank) => Member::RankNumber(rank, description.group_rank),
                    None => Member::Index(index),
                };
                let members = self.unnumbered.entry(channel).or_default();
                members.entry(member).or_default().push((index, kernel_index));
            }
        }
    }

    /// Adds a kernel to the collective that has this number.
    fn enter(&mut self, index: KernelIndex, channel: Channel, number: CollectiveNumber) {
        let Matches { ranks, collectives, .. } = &mut self.matches;
        let kernel = &mut ranks[index.0 as usize].kernels[index.1 as usize];
        let operation =
            if channel.ends.is_some() { Operation::Send } else { kernel.description.operation };
        let (collective, is_new) =
            self.keys.insert_full(CollectiveKey { channel, operation, number });
        if is_new {
            collectives.push(MatchedCollective { sequence: number.sequence, ..Default::default() });
        }
        collectives[collective].kernels.push(index);
        kernel.collective = OptionalIndex::new(collective);
    }

    /// Numbers the kernels that each member has on one channel, and enters them.
    fn enter_unnumbered(&mut self, channel: &Channel, members: Vec<Vec<KernelIndex>>) {
        let series_of = |kernels: &Vec<KernelIndex>| {
            Series::from_iter(kernels.iter().map(|&index| self.matches.kernel(index)))
        };
        let all = Vec::from_iter(members.iter().map(series_of));
        let first = all[0][0];
        let ranks_are_known =
            channel.ends.is_some() || first.is_on_host || first.description.group_size.is_some();
        let numbers = if ranks_are_known || all.len() == 1 {
            number_by_order(&all)
        } else {
            number_by_time(&all)
        };
        for (kernels, numbers) in members.into_iter().zip(numbers) {
            if numbers.is_none() {
                self.matches.unaligned.insert(self.matches.ranks[kernels[0].0 as usize].id);
            }
            for (index, sequence) in kernels.into_iter().zip(numbers.into_iter().flatten()) {
                if sequence.is_some() {
                    self.enter(index, channel.clone(), CollectiveNumber { sequence, replay: None });
                }
            }
        }
    }

    /// Works out which rank came last to each collective.
    pub fn finish(mut self) -> Matches {
        for (channel, members) in mem::take(&mut self.unnumbered) {
            self.enter_unnumbered(&channel, members.into_values().collect());
        }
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
    fn kernel(&self, (rank, kernel): KernelIndex) -> &RankKernel {
        &self.ranks[rank as usize].kernels[kernel as usize]
    }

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
