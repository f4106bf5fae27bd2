//! The rows about the memory that one process has on one GPU.

use std::collections::BTreeMap;

use super::call_tree::{CallTree, StackId};
use super::counter_series::CounterSeries;
use crate::analysis::statistics::saturating_sum;
use crate::trace::activity::memory::{
    CacheTotals, Failure, MemoryCounter, MemoryProfile, Moment, Origin,
};
use crate::trace::activity::{Interval, Nanos};

/// The counters and the profiles of one process on one GPU.
#[derive(Default)]
pub struct MemoryRows {
    pub counters: BTreeMap<MemoryCounter, CounterSeries<u64>>,
    /// The profiles are in order of time.
    pub profiles: Vec<ProfileRow>,
}

/// A [`MemoryProfile`], with its stacks in the tables.
pub struct ProfileRow {
    pub time: Nanos,
    pub thread: Option<u32>,
    /// This is [`MemoryProfile::allocated`].
    pub allocated: u64,
    pub cache: Option<CacheTotals>,
    pub holders: Vec<HolderRow>,
    pub rest_bytes: Option<u64>,
    pub is_uncertain: bool,
    pub lacks_holders: bool,
    pub failure: Option<(Failure, StackId)>,
    pub is_end: bool,
}

/// The live blocks that have one origin and one stack.
pub struct HolderRow {
    pub origin: Origin,
    pub stack: StackId,
    pub bytes: u64,
    pub blocks: u64,
}

/// A time in which an allocator gave its cache back, and then found room.
pub struct RetryRow {
    pub time: Interval,
    pub thread: u32,
    pub bytes: u64,
}

impl MemoryRows {
    /// Puts the rows of several windows in order of time.
    pub(super) fn sort(&mut self) {
        self.counters.values_mut().for_each(|series| series.0.sort_by_key(|&(time, _)| time));
        self.profiles.sort_by_key(|profile| profile.time);
    }

    pub(super) fn stacks_mut(&mut self) -> impl Iterator<Item = &mut StackId> {
        self.profiles.iter_mut().flat_map(|profile| {
            let of_failure = profile.failure.iter_mut().map(|(_, stack)| stack);
            profile.holders.iter_mut().map(|holder| &mut holder.stack).chain(of_failure)
        })
    }
}

impl ProfileRow {
    /// `thread` is the index of the profile's thread in the tables.
    pub(super) fn new(profile: &MemoryProfile, thread: Option<u32>, tree: &mut CallTree) -> Self {
        let holders = profile.holders.iter().map(|holder| HolderRow {
            origin: holder.origin.clone(),
            stack: tree.add(holder.stack.as_ref()),
            bytes: holder.bytes,
            blocks: holder.blocks,
        });
        Self {
            time: profile.time,
            thread,
            allocated: profile.allocated(),
            cache: profile.cache,
            holders: holders.collect(),
            rest_bytes: profile.rest_bytes,
            is_uncertain: profile.is_uncertain,
            lacks_holders: profile.lacks_holders,
            failure: match profile.moment {
                Moment::Failure(failure, ref stack) => Some((failure, tree.add(stack.as_ref()))),
                Moment::High | Moment::End => None,
            },
            is_end: matches!(profile.moment, Moment::End),
        }
    }

    /// Returns the bytes of the holders whose origin `is_wanted` accepts.
    pub fn bytes_of(&self, is_wanted: impl Fn(&Origin) -> bool) -> u64 {
        let wanted = self.holders.iter().filter(|holder| is_wanted(&holder.origin));
        saturating_sum(wanted.map(|holder| holder.bytes))
    }
}
