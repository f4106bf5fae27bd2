//! The communicators that this process belongs to, how many calls each has had, and the last few.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use crate::os::per_process::PerProcess;
use crate::os::{clock, lock};
use crate::trace::activity::snapshot::{
    CallSequence, CommunicatorSnapshot, EnteredCall, SequenceKind,
};
use crate::trace::activity::{CollectiveRequest, LocalRank, Nanos, Operation};

/// This limit bounds our memory in a program that never destroys its communicators.
pub const MAX_COMMUNICATORS: usize = 16 << 10;
/// This many of a communicator's latest collectives are kept. A rank may go on to enqueue several
/// after the one in which it differs from the others.
const KEPT_COLLECTIVES: usize = 32;
/// A communicator has two sequences of messages for each peer, so fewer of those are kept.
const KEPT_MESSAGES: usize = 2;
/// A snapshot has only the communicators that were used last, until it has this many calls.
const MAX_CALLS_IN_SNAPSHOT: usize = 8 << 10;

static TABLE: PerProcess<Mutex<CommunicatorTable>> = PerProcess::empty();

/// All the communicators of this process, by their ids.
#[derive(Default)]
pub struct CommunicatorTable {
    by_id: FxHashMap<u64, Communicator>,
    /// Whether NCCL's plugin has ever seen a communicator with several ranks in this process.
    pub has_had_several_local_ranks: bool,
}

/// What is known of one communicator.
#[derive(Default)]
pub struct Communicator {
    size: Option<u32>,
    /// The ranks that are known to be in this process.
    local_ranks: Arc<[LocalRank]>,
    /// How many collectives those ranks have made together, where their calls cannot be told apart.
    shared_count: u64,
    /// The calls so far, for each local rank and each of its sequences.
    calls: FxHashMap<(Option<u32>, SequenceKind), CallHistory>,
    /// When the latest call of any sequence was made.
    last_used: Nanos,
    /// This is set if NCCL has loaded our profiler plugin for the communicator. It is kept here so
    /// that one lock serves both the plugin and the counting of a call.
    pub plugin_events: Option<PluginEvents>,
}

/// The means by which our profiler plugin asks NCCL for a communicator's events.
#[derive(Clone, Copy)]
pub struct PluginEvents {
    /// NCCL sends the kinds of events whose bits are set here. The variable belongs to the copy of
    /// NCCL that made the communicator.
    pub mask: &'static AtomicI32,
    /// Whether NCCL can send an event at the call itself, as it can from version 5 of the plugin.
    pub has_call_events: bool,
}

/// One rank's calls in one sequence.
#[derive(Default)]
struct CallHistory {
    count: u64,
    latest: VecDeque<PastCall>,
}

#[derive(Clone, Copy)]
struct PastCall {
    time: Nanos,
    operation: Operation,
    bytes: u64,
    root: Option<u32>,
}

/// Locks the table. The program's threads take this lock only to look up one communicator, and a
/// thread of ours takes it only in [`snapshot`].
pub fn table() -> MutexGuard<'static, CommunicatorTable> {
    lock(TABLE.get_or_init(Mutex::default))
}

/// Returns the state of each rank that this process has in a communicator, with ages that count
/// back from `now`. Returns `None` if the table is locked, since this never waits.
pub fn snapshot(now: Nanos) -> Option<Vec<CommunicatorSnapshot>> {
    let Some(table) = TABLE.get() else { return Some(Vec::new()) };
    let table = table.try_lock().ok()?;
    let mut communicators = Vec::from_iter(&table.by_id);
    communicators.sort_by_key(|&(id, communicator)| (Reverse(communicator.last_used), id));
    let (mut ranks, mut calls) = (Vec::new(), 0);
    for (&id, communicator) in communicators {
        let histories = communicator.calls.values();
        calls += 1 + histories.map(|history| history.latest.len()).sum::<usize>();
        if calls > MAX_CALLS_IN_SNAPSHOT {
            break;
        }
        ranks.extend(communicator.snapshots(id, now));
    }
    Some(ranks)
}

/// Notes that this process has `rank` of the communicator `id`, which has `size` ranks in all.
pub fn join(id: u64, rank: LocalRank, size: u32) {
    table().join(id, rank, size);
}

/// Notes that `rank` has left the communicator. The communicator is forgotten once all the ranks in
/// this process have left it.
pub fn leave(id: u64, rank: u32) {
    let mut table = table();
    let Some(communicator) = table.by_id.get_mut(&id) else { return };
    communicator.local_ranks = communicator.local_ranks_but(rank).collect();
    if communicator.local_ranks.is_empty() {
        table.by_id.remove(&id);
    }
}

impl CommunicatorTable {
    pub fn get(&self, id: u64) -> Option<&Communicator> {
        self.by_id.get(&id)
    }

    /// Returns whether some communicator has, or may have, more than one rank.
    pub fn has_peers(&self) -> bool {
        self.by_id.values().any(|communicator| communicator.size != Some(1))
    }

    /// Adds a local rank to a communicator. Returns the communicator, unless the table is full.
    pub fn join(&mut self, id: u64, mut new: LocalRank, size: u32) -> Option<&mut Communicator> {
        let communicator = self.get_or_add(id)?;
        communicator.size = Some(size);
        let known = communicator.local_ranks.iter().find(|known| known.rank == new.rank);
        new.device = new.device.or(known.and_then(|known| known.device));
        communicator.local_ranks = communicator.local_ranks_but(new.rank).chain([new]).collect();
        Some(communicator)
    }

    /// Gives `request` the next number of its sequence, and what is known of its communicator.
    pub(super) fn count(&mut self, request: &mut CollectiveRequest) {
        let Some(communicator) = request.communicator.and_then(|id| self.get_or_add(id)) else {
            return;
        };
        request.group_size = communicator.size;
        match *communicator.local_ranks {
            [] => {}
            [only] => request.rank = request.rank.or(Some(only.rank)),
            _ => request.local_ranks = Some(communicator.local_ranks.clone()),
        }
        request.is_sequence_shared = request.rank.is_none();
        if request.rank.is_none() && communicator.has_several_local_ranks() {
            request.sequence = communicator.count_for_all_ranks(request.operation);
            return;
        }
        let CollectiveRequest { operation, rank, bytes, other_rank, .. } = *request;
        let (sequence, root, kept) = if operation.is_point_to_point() {
            (SequenceKind::Messages { direction: operation, peer: other_rank }, None, KEPT_MESSAGES)
        } else {
            (SequenceKind::Collectives, other_rank, KEPT_COLLECTIVES)
        };
        let time = clock::now();
        communicator.last_used = time;
        let history = communicator.calls.entry((rank, sequence)).or_default();
        if history.latest.len() == kept {
            history.latest.pop_front();
        }
        history.latest.push_back(PastCall { time, operation, bytes, root });
        history.count += 1;
        request.sequence = Some(history.count - 1);
    }

    fn get_or_add(&mut self, id: u64) -> Option<&mut Communicator> {
        if self.by_id.len() >= MAX_COMMUNICATORS && !self.by_id.contains_key(&id) {
            return None;
        }
        Some(self.by_id.entry(id).or_default())
    }
}

impl Communicator {
    pub fn has_several_local_ranks(&self) -> bool {
        self.local_ranks.len() > 1
    }

    fn local_ranks_but(&self, rank: u32) -> impl Iterator<Item = LocalRank> {
        self.local_ranks.iter().copied().filter(move |other| other.rank != rank)
    }

    /// Numbers a call that any of the local ranks could have made. It gets no number here if the
    /// plugin is about to name the rank, or if it is a message, since each rank numbers its own.
    fn count_for_all_ranks(&mut self, operation: Operation) -> Option<u64> {
        let names_ranks = self.plugin_events.is_some_and(|events| events.has_call_events);
        if names_ranks || operation.is_point_to_point() {
            return None;
        }
        self.shared_count += 1;
        Some(self.shared_count - 1)
    }

    /// Returns a snapshot for each local rank, or one without a rank if none is known. Several
    /// local ranks whose calls could not be told apart are left out, since they would seem to have
    /// made none.
    fn snapshots(&self, id: u64, now: Nanos) -> Vec<CommunicatorSnapshot> {
        let ranks = match self.local_ranks[..] {
            [] => vec![None],
            [_, _, ..] if self.calls.is_empty() => Vec::new(),
            _ => self.local_ranks.iter().map(|local| Some(local.rank)).collect(),
        };
        let snapshot = |rank| {
            let own = self.calls.iter().filter(|&(&(caller, _), _)| caller == rank);
            let mut sequences =
                Vec::from_iter(own.map(|(&(_, kind), history)| history.snapshot(kind, now)));
            sequences.sort_by_key(|sequence| sequence.kind);
            CommunicatorSnapshot { id, size: self.size, rank, sequences }
        };
        ranks.into_iter().map(snapshot).collect()
    }
}

impl CallHistory {
    fn snapshot(&self, kind: SequenceKind, now: Nanos) -> CallSequence {
        let entered_call = |&PastCall { time, operation, bytes, root }: &PastCall| EnteredCall {
            operation,
            bytes,
            root,
            age: now.saturating_sub(time),
        };
        CallSequence {
            kind,
            entered: self.count,
            latest: self.latest.iter().map(entered_call).collect(),
        }
    }
}
