//! Checks the ranks that processes claim against the communicators that they use.
//!
//! A process takes its rank from its environment, which may have none, or the same for all workers.
//! Its rank in a communicator is certain, but is its rank in the job only if that communicator has
//! the whole job. Where neither will do, the process goes by its pid.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::rows::ProcessRow;
use crate::trace::activity::collective::communicator_name;
use crate::trace::activity::{Collective, Interval, Name, Process};

/// What a trace shows of one process's place in its job.
pub struct RankEvidence {
    claimed_rank: Option<u32>,
    /// The time in which the process was recorded.
    extent: Option<Interval>,
    memberships: BTreeMap<Name, Membership>,
}

/// A process's part in a communicator of several ranks.
struct Membership {
    size: u32,
    /// A process that drives several GPUs may have several ranks.
    ranks: BTreeSet<u32>,
}

impl RankEvidence {
    pub fn new(process: &Process, extent: Option<Interval>) -> Self {
        Self { claimed_rank: process.rank, extent, memberships: BTreeMap::new() }
    }

    pub fn of_row(process: &ProcessRow) -> Self {
        let extent = process.windows.intervals().iter().copied().reduce(Interval::union);
        let mut evidence = Self::new(&process.identity, extent);
        for row in &process.collectives {
            evidence.add_collective(&row.collective.description);
        }
        for communicator in process.snapshots.iter().flat_map(|row| &row.snapshot.communicators) {
            let name = communicator_name(communicator.id);
            evidence.add_membership(&name, communicator.size, communicator.rank);
        }
        evidence
    }

    pub fn add_collective(&mut self, collective: &Collective) {
        if let Some(communicator) = &collective.communicator {
            self.add_membership(communicator, collective.group_size, collective.group_rank);
        }
    }

    fn add_membership(&mut self, communicator: &Name, size: Option<u32>, rank: Option<u32>) {
        if let (Some(size @ 2..), Some(rank)) = (size, rank) {
            let new = || Membership { size, ranks: BTreeSet::new() };
            self.memberships.entry(communicator.clone()).or_insert_with(new).ranks.insert(rank);
        }
    }

    fn communicates(&self) -> bool {
        !self.memberships.is_empty()
    }

    fn only_rank_in(&self, communicator: &Name) -> Option<u32> {
        let ranks = &self.memberships.get(communicator)?.ranks;
        if ranks.len() == 1 { ranks.first().copied() } else { None }
    }
}

/// Corrects the rank of each of `processes`, for which `evidence` has an item each.
pub fn correct_ranks<'a>(
    processes: impl Iterator<Item = &'a mut Process>,
    evidence: &[RankEvidence],
) {
    for (process, rank) in processes.zip(settle_ranks(evidence)) {
        process.set_rank(rank);
    }
}

/// Returns the rank of each process. No two that communicate with each other get the same.
fn settle_ranks(processes: &[RankEvidence]) -> Vec<Option<u32>> {
    let disputed = disputed_claims(processes);
    let mut ranks = Vec::from_iter(processes.iter().map(|process| {
        if process.claimed_rank.is_some_and(|rank| disputed.contains(&rank)) {
            None
        } else {
            process.claimed_rank
        }
    }));
    let members = Vec::from_iter((0..processes.len()).filter(|&it| processes[it].communicates()));
    if members.iter().any(|&member| ranks[member].is_none())
        && let Some(in_job) =
            ranks_in_whole_job(&Vec::from_iter(members.iter().map(|&it| &processes[it])))
    {
        let pairs = || members.iter().copied().zip(in_job.iter().copied());
        let is_contradicted =
            |&(member, rank): &(usize, u32)| ranks[member].is_some_and(|claimed| claimed != rank);
        // If most processes know other ranks, the communicator has only a part of the job after all.
        if pairs().filter(is_contradicted).count() * 2 < members.len() {
            pairs().for_each(|(member, rank)| ranks[member] = Some(rank));
        }
    }

    // A process that starts the workers, or that one of them starts, has only borrowed its rank.
    let mut in_use = FxHashMap::<u32, Option<Interval>>::default();
    for &member in &members {
        if let (Some(rank), Some(extent)) = (ranks[member], processes[member].extent) {
            extent.widen(in_use.entry(rank).or_default());
        }
    }
    for (process, rank) in processes.iter().zip(&mut ranks) {
        let times = rank.and_then(|rank| *in_use.get(&rank)?).zip(process.extent);
        if !process.communicates() && times.is_some_and(|(one, other)| overlap(one, other)) {
            *rank = None;
        }
    }
    ranks
}

fn overlap(one: Interval, other: Interval) -> bool {
    one.start < other.end && other.start < one.end
}

/// Returns the ranks that are claimed by processes with different places in one communicator.
fn disputed_claims(processes: &[RankEvidence]) -> BTreeSet<u32> {
    let (mut places, mut disputed) = (FxHashMap::default(), BTreeSet::new());
    for process in processes {
        let Some(claimed) = process.claimed_rank else { continue };
        for (communicator, Membership { ranks, .. }) in &process.memberships {
            if places.entry((claimed, communicator)).or_insert(ranks).is_disjoint(ranks) {
                disputed.insert(claimed);
            }
        }
    }
    disputed
}

/// Returns the rank of each of `members` in a communicator that has the whole job, if there is one.
///
/// It must have all of `members`. The job may have more processes elsewhere, so it must also be the
/// only communicator, or else every communicator must have all its ranks here.
fn ranks_in_whole_job(members: &[&RankEvidence]) -> Option<Vec<u32>> {
    let mut communicators = BTreeMap::<&Name, (u32, BTreeSet<u32>)>::new();
    for (name, membership) in members.iter().flat_map(|member| &member.memberships) {
        let (size, ranks_here) = communicators.entry(name).or_default();
        *size = membership.size;
        ranks_here.extend(&membership.ranks);
    }
    let are_all_here = communicators.values().all(|(size, ranks)| ranks.len() == *size as usize);
    if communicators.len() > 1 && !are_all_here {
        return None;
    }
    communicators
        .keys()
        .find_map(|name| members.iter().map(|member| member.only_rank_in(name)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each communicator is given by its name, its size, and the process's rank in it.
    fn process(claimed_rank: Option<u32>, communicators: &[(&str, u32, u32)]) -> RankEvidence {
        let identity = Process { rank: claimed_rank, ..Process::default() };
        let mut process = RankEvidence::new(&identity, Some(Interval::new(0, 10)));
        for &(name, size, rank) in communicators {
            process.add_membership(&name.into(), Some(size), Some(rank));
        }
        process
    }

    #[test]
    fn workers_that_inherited_one_rank_take_those_of_their_communicator() {
        let workers = [9, 8].map(|rank| process(Some(1), &[("world", 16, rank)]));
        assert_eq!(settle_ranks(&workers), [Some(9), Some(8)]);
    }

    #[test]
    fn the_process_that_started_the_workers_gives_its_rank_up() {
        let job =
            [process(Some(0), &[]), process(None, &[("a", 2, 0)]), process(None, &[("a", 2, 1)])];
        assert_eq!(settle_ranks(&job), [None, Some(0), Some(1)]);
    }

    #[test]
    fn a_group_within_the_job_does_not_give_the_ranks() {
        let in_pairs = |rank, more: &[_]| {
            process(Some(0), &[&[(["a", "b"][rank as usize / 2], 2, rank % 2)], more].concat())
        };
        assert_eq!(settle_ranks(&[0, 1, 2, 3].map(|rank| in_pairs(rank, &[]))), [None; 4]);
        let with_world = [0, 1, 2, 3].map(|rank| in_pairs(rank, &[("world", 4, rank)]));
        assert_eq!(settle_ranks(&with_world), [0, 1, 2, 3].map(Some));
        // These two are a tensor-parallel group, and each has a peer on another host.
        let one_host = [("c", 0), ("d", 1)].map(|(name, rank)| in_pairs(rank, &[(name, 2, 1)]));
        assert_eq!(settle_ranks(&one_host), [None; 2]);
    }

    #[test]
    fn ranks_of_their_own_stand_against_a_communicator() {
        let claims = [Some(8), Some(9), None];
        let workers = [0, 1, 2].map(|rank| process(claims[rank as usize], &[("a", 3, rank)]));
        assert_eq!(settle_ranks(&workers), claims);
    }

    #[test]
    fn a_process_with_all_the_ranks_takes_none_of_them() {
        assert_eq!(settle_ranks(&[process(None, &[("a", 2, 0), ("a", 2, 1)])]), [None]);
    }
}
