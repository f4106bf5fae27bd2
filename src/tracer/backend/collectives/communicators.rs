//! The communicators that this process is in, and how many calls each has had.

use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::Request;
use crate::os::lock;
use crate::os::per_process::PerProcess;
use crate::trace::activity::Operation;

/// Bounds what communicators that are never destroyed can make us keep.
pub const MAX_COMMUNICATORS: usize = 16 << 10;

/// Where a request stands in its communicator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub size: Option<u32>,
    pub rank: Option<u32>,
    /// How many collectives came before, or how many messages in this direction with this peer.
    pub sequence: Option<u64>,
}

#[derive(Default)]
struct Communicator {
    size: Option<u32>,
    /// Those of its ranks that are in this process, as far as known.
    ranks: Vec<u32>,
    counts: FxHashMap<(Option<u32>, Counted), u64>,
}

#[derive(PartialEq, Eq, Hash)]
enum Counted {
    Collectives,
    Messages(Operation, Option<u32>),
}

/// Only the program's threads take this lock, and for one lookup.
fn all() -> MutexGuard<'static, FxHashMap<u64, Communicator>> {
    static ALL: PerProcess<Mutex<FxHashMap<u64, Communicator>>> = PerProcess::empty();
    lock(ALL.get_or_init(Mutex::default))
}

fn with<T>(id: u64, body: impl FnOnce(&mut Communicator) -> T) -> Option<T> {
    let mut all = all();
    (all.len() < MAX_COMMUNICATORS || all.contains_key(&id))
        .then(|| body(all.entry(id).or_default()))
}

pub fn join(id: u64, rank: u32, size: u32) {
    with(id, |communicator| {
        communicator.size = Some(size);
        if !communicator.ranks.contains(&rank) {
            communicator.ranks.push(rank);
        }
    });
}

/// Another rank of this process may still be using it.
pub fn quit(id: u64, rank: u32) {
    let mut all = all();
    let Some(communicator) = all.get_mut(&id) else { return };
    communicator.ranks.retain(|&other| other != rank);
    if communicator.ranks.is_empty() {
        all.remove(&id);
    }
}

pub(super) fn count(request: &Request) -> Place {
    let count_in = |communicator: &mut Communicator| {
        let size = communicator.size;
        let rank = match (request.rank, &communicator.ranks[..]) {
            (Some(rank), _) | (None, &[rank]) => Some(rank),
            (None, []) => None,
            (None, _) => return Place { size, ..Place::default() },
        };
        let counted = match request.operation.is_point_to_point() {
            true => Counted::Messages(request.operation, request.other_rank),
            false => Counted::Collectives,
        };
        let count = communicator.counts.entry((rank, counted)).or_default();
        *count += 1;
        Place { size, rank, sequence: Some(*count - 1) }
    };
    request.communicator.and_then(|id| with(id, count_in)).unwrap_or_default()
}
