//! Compares the calls that the ranks of each communicator have entered.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::watched_process::WatchedProcess;
use crate::trace::activity::snapshot::{
    CallSequence, CommunicatorSnapshot, EnteredCall, SequenceKind,
};
use crate::trace::activity::{Nanos, Operation};

/// No communicator is larger than this, so a damaged file cannot make us list more ranks.
const MAX_SIZE: u32 = 1 << 20;

/// The calls that some ranks have to make in the same order: all the collectives of a communicator,
/// or the messages from one of its ranks to another.
pub struct SharedSequence<'a> {
    pub communicator: u64,
    /// The communicator's size. It is `None` for messages, and where it is not known.
    pub size: Option<u32>,
    is_of_messages: bool,
    parties: Vec<Party<'a>>,
}

/// One rank's side of a [`SharedSequence`].
struct Party<'a> {
    /// The index of the process.
    process: usize,
    rank: Option<u32>,
    /// This is `None` if the rank has made no call yet.
    calls: Option<&'a CallSequence>,
}

/// A call that some ranks have entered, and others have not. Ranks are indexes of processes.
pub struct PendingCall {
    pub communicator: u64,
    pub number: u64,
    /// This is `None` if the waiting ranks have made too many calls since.
    pub operation: Option<Operation>,
    pub waiting: BTreeSet<usize>,
    pub absent: BTreeSet<usize>,
    /// All the waiting ranks entered the call at least this long ago.
    pub age: Nanos,
}

/// A call that is not the same on all the ranks that have entered it.
pub struct Mismatch {
    pub communicator: u64,
    pub number: u64,
    /// Each form of the call with the processes that made it, and the most common form first.
    pub variants: Vec<(EnteredCall, BTreeSet<usize>)>,
}

pub fn shared_sequences(processes: &[WatchedProcess]) -> Vec<SharedSequence<'_>> {
    let mut communicators = BTreeMap::<u64, Vec<(usize, &CommunicatorSnapshot)>>::new();
    for (index, process) in processes.iter().enumerate() {
        for member in &process.snapshot.communicators {
            communicators.entry(member.id).or_default().push((index, member));
        }
    }
    let mut sequences = Vec::new();
    for (communicator, members) in communicators {
        let size = members.iter().find_map(|(_, member)| member.size);
        let parties = members.iter().map(|&member| Party::new(member, SequenceKind::Collectives));
        sequences.push(SharedSequence {
            communicator,
            size,
            is_of_messages: false,
            parties: parties.collect(),
        });
        let by_rank = BTreeMap::from_iter(members.iter().filter_map(|&it| Some((it.1.rank?, it))));
        for (sender, receiver) in senders_and_receivers(&members) {
            if let (Some(&from), Some(&to)) = (by_rank.get(&sender), by_rank.get(&receiver)) {
                let messages = |direction, peer| SequenceKind::Messages { direction, peer };
                let parties = vec![
                    Party::new(from, messages(Operation::Send, Some(receiver))),
                    Party::new(to, messages(Operation::Receive, Some(sender))),
                ];
                sequences.push(SharedSequence {
                    communicator,
                    size: None,
                    is_of_messages: true,
                    parties,
                });
            }
        }
    }
    sequences
}

/// Returns the ranks between which either side has asked for a message.
fn senders_and_receivers(members: &[(usize, &CommunicatorSnapshot)]) -> BTreeSet<(u32, u32)> {
    let sequences = members.iter().flat_map(|(_, member)| {
        member.sequences.iter().map(|sequence| (member.rank, sequence.kind))
    });
    let pairs = sequences.filter_map(|(rank, kind)| match kind {
        SequenceKind::Messages { direction: Operation::Send, peer } => rank.zip(peer),
        SequenceKind::Messages { peer, .. } => peer.zip(rank),
        SequenceKind::Collectives => None,
    });
    pairs.collect()
}

impl<'a> Party<'a> {
    fn new((process, member): (usize, &'a CommunicatorSnapshot), kind: SequenceKind) -> Self {
        let calls = member.sequences.iter().find(|sequence| sequence.kind == kind);
        Self { process, rank: member.rank, calls }
    }

    fn entered(&self) -> u64 {
        self.calls.map_or(0, |calls| calls.entered)
    }

    fn latest(&self) -> impl Iterator<Item = (u64, &'a EnteredCall)> + use<'a> {
        self.calls.into_iter().flat_map(CallSequence::numbered)
    }
}

impl SharedSequence<'_> {
    /// Returns the earliest of the latest calls that differs between ranks. `is_running` says
    /// whether a process got on during its watch.
    pub fn mismatch(&self, is_running: impl Fn(usize) -> bool) -> Option<Mismatch> {
        // A receive that is larger than its send often works, so it matters only in a job that stops.
        if self.is_of_messages && self.parties.iter().any(|party| is_running(party.process)) {
            return None;
        }
        let mut by_number = BTreeMap::<u64, BTreeMap<_, (EnteredCall, BTreeSet<usize>)>>::new();
        for party in &self.parties {
            for (number, &call) in party.latest() {
                let variants = by_number.entry(number).or_default();
                let variant = variants.entry(form_of(&call)).or_insert((call, BTreeSet::new()));
                variant.1.insert(party.process);
            }
        }
        let (number, variants) = by_number.into_iter().find(|(_, variants)| variants.len() > 1)?;
        let mut variants = Vec::from_iter(variants.into_values());
        variants.sort_by_key(|(_, makers)| (Reverse(makers.len()), makers.first().copied()));
        Some(Mismatch { communicator: self.communicator, number, variants })
    }

    /// Returns the first call that not all ranks have entered, if some have waited in it for the
    /// whole of their watch. `is_running` says whether a process got on meanwhile.
    pub fn pending_call(
        &self,
        processes: &[WatchedProcess],
        is_running: impl Fn(usize) -> bool,
    ) -> Option<PendingCall> {
        let number = self.parties.iter().map(Party::entered).min()?;
        let watch_of = |party: &Party<'_>| processes[party.process].snapshot.time;
        let behind = || self.parties.iter().filter(|party| party.entered() == number);
        // Hosts are asked at different moments, so a rank may have been asked before its turn.
        let last_asked = behind().map(|party| watch_of(party).end).max()?;
        let (mut waiting, mut operation, mut age) = (BTreeSet::new(), None, Nanos::MAX);
        let mut first_entered = Nanos::MAX;
        for party in self.parties.iter().filter(|party| !is_running(party.process)) {
            // If the call itself is no longer kept, a later one shows how old it is at least.
            let Some((kept, call)) = party.latest().find(|&(kept, _)| kept >= number) else {
                continue;
            };
            let entered_at = watch_of(party).end.saturating_sub(call.age);
            if entered_at <= last_asked {
                waiting.insert(party.process);
                operation = operation.or(if kept == number { Some(call.operation) } else { None });
                (age, first_entered) = (age.min(call.age), first_entered.min(entered_at));
            }
        }
        let absent = behind().filter(|party| watch_of(party).end >= first_entered);
        let absent = BTreeSet::from_iter(absent.map(|party| party.process));
        if absent.is_empty() {
            return None;
        }
        Some(PendingCall {
            communicator: self.communicator,
            number,
            operation,
            waiting,
            absent,
            age,
        })
    }

    /// Returns the ranks of the communicator that no snapshot has.
    pub fn unseen_ranks(&self) -> Vec<u32> {
        let seen = BTreeSet::from_iter(self.parties.iter().map(|party| party.rank));
        let size = self.size.filter(|_| !seen.contains(&None)).unwrap_or(0).min(MAX_SIZE);
        (0..size).filter(|&rank| !seen.contains(&Some(rank))).collect()
    }

    /// Returns the age of the latest call of any of the processes for which `is_chosen` holds.
    pub fn age_of_latest_call(&self, is_chosen: impl Fn(usize) -> bool) -> Option<Nanos> {
        let chosen = self.parties.iter().filter(|party| is_chosen(party.process));
        chosen.flat_map(Party::latest).map(|(_, call)| call.age).min()
    }
}

/// Returns what has to be the same in the calls of all ranks.
fn form_of(call: &EnteredCall) -> (Operation, Option<u64>, Option<u32>) {
    match call.operation {
        Operation::AllToAllV => (call.operation, None, None),
        Operation::Send | Operation::Receive => (Operation::SendReceive, Some(call.bytes), None),
        operation => (operation, Some(call.bytes), call.root),
    }
}
