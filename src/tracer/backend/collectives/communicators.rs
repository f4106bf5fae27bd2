//! The communicators that this process belongs to, and how many calls each has had.

use std::sync::atomic::AtomicI32;
use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::CollectiveRequest;
use crate::os::lock;
use crate::os::per_process::PerProcess;
use crate::trace::activity::Operation;

/// This limit bounds our memory in a program that never destroys its communicators.
pub const MAX_COMMUNICATORS: usize = 16 << 10;

/// The size of a request's communicator, the rank that made the request, and its sequence number.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestPosition {
    pub size: Option<u32>,
    pub rank: Option<u32>,
    /// The number of earlier collectives. For a send or a receive, it is the number of earlier
    /// messages in the same direction with the same peer.
    pub sequence: Option<u64>,
}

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
    local_ranks: Vec<u32>,
    /// The number of calls so far, for each local rank and each of its sequences.
    counts: FxHashMap<(Option<u32>, SequenceKind), u64>,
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

/// Calls are numbered in separate sequences, so that the ranks that take part agree on the numbers.
#[derive(PartialEq, Eq, Hash)]
enum SequenceKind {
    Collectives,
    Messages { direction: Operation, peer: Option<u32> },
}

/// Locks the table. Only the program's threads take this lock, and only to look up one
/// communicator.
pub fn table() -> MutexGuard<'static, CommunicatorTable> {
    static TABLE: PerProcess<Mutex<CommunicatorTable>> = PerProcess::empty();
    lock(TABLE.get_or_init(Mutex::default))
}

/// Notes that this process has `rank` of the communicator `id`, which has `size` ranks in all.
pub fn join(id: u64, rank: u32, size: u32) {
    table().join(id, rank, size);
}

/// Notes that `rank` has left the communicator. The communicator is forgotten once all the ranks in
/// this process have left it.
pub fn leave(id: u64, rank: u32) {
    let mut table = table();
    let Some(communicator) = table.by_id.get_mut(&id) else { return };
    communicator.local_ranks.retain(|&other| other != rank);
    if communicator.local_ranks.is_empty() {
        table.by_id.remove(&id);
    }
}

impl CommunicatorTable {
    pub fn get(&self, id: u64) -> Option<&Communicator> {
        self.by_id.get(&id)
    }

    /// Adds a local rank to a communicator. Returns the communicator, unless the table is full.
    pub fn join(&mut self, id: u64, rank: u32, size: u32) -> Option<&mut Communicator> {
        let communicator = self.get_or_add(id)?;
        communicator.size = Some(size);
        if !communicator.local_ranks.contains(&rank) {
            communicator.local_ranks.push(rank);
        }
        Some(communicator)
    }

    /// Gives `request` the next number of its sequence. It gets none if its communicator is
    /// unknown, or if any of several local ranks could have made it.
    pub(super) fn count(&mut self, request: &CollectiveRequest) -> RequestPosition {
        let Some(communicator) = request.communicator.and_then(|id| self.get_or_add(id)) else {
            return RequestPosition::default();
        };
        let size = communicator.size;
        let rank = match (request.rank, &communicator.local_ranks[..]) {
            (Some(rank), _) | (None, &[rank]) => Some(rank),
            (None, []) => None,
            (None, _) => return RequestPosition { size, ..RequestPosition::default() },
        };
        let sequence = if request.operation.is_point_to_point() {
            SequenceKind::Messages { direction: request.operation, peer: request.other_rank }
        } else {
            SequenceKind::Collectives
        };
        let count = communicator.counts.entry((rank, sequence)).or_default();
        *count += 1;
        RequestPosition { size, rank, sequence: Some(*count - 1) }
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
}
