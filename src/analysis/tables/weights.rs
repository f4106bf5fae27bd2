//! Scales the samples of graphs up to all their replays.
//!
//! The tables have only what was recorded, so the timeline stays exact. Whatever adds work up by
//! what it is goes through [`Tables::weigh`], which puts a sample's nodes in place of each replay
//! that was recorded whole.

use std::collections::BTreeMap;

use super::rows::{ReplayRow, StandInRow, Tables, WorkRow};
use crate::trace::activity::Nanos;

/// Some work, and how many times it counts.
#[derive(Clone, Copy)]
pub struct WeightedWork<'a> {
    /// The index in the tables of the work, or of the node of which it is a copy.
    pub index: u32,
    pub work: &'a WorkRow,
    pub weight: u64,
    /// This is true if the work stands in for the nodes of replays that were not sampled.
    pub is_estimate: bool,
}

impl WeightedWork<'_> {
    /// Returns the time of all the runs that the work counts for.
    #[inline]
    pub fn time(&self) -> Nanos {
        self.scale(self.work.time.duration())
    }

    /// Turns an amount for one run into that for all the runs.
    #[inline]
    pub fn scale(&self, amount: u64) -> u64 {
        amount.saturating_mul(self.weight)
    }
}

impl Tables {
    /// Returns the work at `indexes` in their order, but without the unsampled replays of sampled
    /// graphs. The nodes that stand in for those come last.
    pub fn weigh(
        &self,
        indexes: impl Iterator<Item = u32> + Clone,
    ) -> impl Iterator<Item = WeightedWork<'_>> {
        let estimated = self.stand_in_counts(indexes.clone()).flat_map(|(stand_in, weight)| {
            let nodes = stand_in.nodes.iter();
            nodes.map(move |(index, work)| WeightedWork {
                index: *index,
                work,
                weight,
                is_estimate: true,
            })
        });
        let recorded = indexes.filter(|&index| self.stand_in_index(index).is_none());
        let recorded = recorded.map(|index| {
            let work = &self.works[index as usize];
            WeightedWork { index, work, weight: 1, is_estimate: false }
        });
        recorded.chain(estimated)
    }

    /// Returns the stand-ins of the work at `indexes`, each with the number of replays that it has.
    pub fn stand_in_counts(
        &self,
        indexes: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = (&StandInRow, u64)> {
        let mut counts = BTreeMap::<usize, u64>::new();
        if !self.replays.is_empty() {
            for stand_in in indexes.filter_map(|index| self.stand_in_index(index)) {
                *counts.entry(stand_in).or_default() += 1;
            }
        }
        counts.into_iter().map(|(stand_in, count)| (&self.stand_ins[stand_in], count))
    }

    /// Returns the replay that the work at `index` is a part of, if its graph was sampled.
    #[inline]
    pub fn replay_of(&self, index: u32) -> Option<&ReplayRow> {
        Some(&self.replays[self.replay_of_work.get(index as usize)?.get()?])
    }

    /// Returns the index of the stand-in, if the work at `index` is a replay that was not sampled.
    #[inline]
    pub fn stand_in_index(&self, index: u32) -> Option<usize> {
        self.replay_of(index)?.stand_in.get()
    }

    /// Returns one sample of the graph that `replay` ran.
    pub fn sample_of(&self, replay: &ReplayRow) -> &StandInRow {
        &self.stand_ins[self.sampled_graphs[replay.graph as usize].stand_in as usize]
    }

    /// Returns whether the work at `index` is a node of a sample, other than its first. Without
    /// those, each replay of a sampled graph is one work.
    #[inline]
    pub fn continues_replay(&self, index: u32) -> bool {
        self.replay_of(index).is_some_and(|replay| replay.first_work != index)
    }

    /// Returns the work at `index`. For a node of a sample, it returns that whole replay.
    #[inline]
    pub fn whole_work(&self, index: u32) -> &WorkRow {
        self.replay_of(index).map_or(&self.works[index as usize], |replay| &replay.whole)
    }
}
