//! Carries the stream and the graph node from a HIP call to the records of its work.
//!
//! The SDK's dispatch and copy records have neither. So they are packed into the one 64-bit word
//! that the SDK lets a tool attach to each record, which it calls the external correlation id.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::in_flight::EPOCHS;
use crate::trace::activity::{Api, GraphNode, StreamId};

/// What a HIP call knows about one dispatch or copy that it launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchTag {
    /// HIP's current device during the call.
    pub device: u32,
    /// Our number for the stream, or 0 for that device's null stream.
    pub stream: u32,
    /// Our number for the graph, or 0 if the call does not launch a graph.
    pub graph: u32,
    /// How many dispatches and copies the call had made before this one.
    pub node: u32,
}

const _: () = assert!(EPOCHS <= 1 << FIELDS[3].0);
const PRESENT: u64 = 1 << 63;
/// The shift and the width of the device, stream, graph and node.
const FIELDS: [(u32, u32); 4] = [(56, 7), (40, 16), (24, 16), (4, 20)];

/// Returns the word for one piece of work. All work has an epoch, which is in the bits below the
/// fields. Only work that a HIP call launched has a tag.
pub fn pack(tag: Option<LaunchTag>, epoch: u8) -> u64 {
    tag.map_or(0, LaunchTag::pack) | u64::from(epoch)
}

pub fn epoch(word: u64) -> u8 {
    word as u8 % EPOCHS
}

impl LaunchTag {
    fn pack(self) -> u64 {
        let values = [self.device, self.stream, self.graph, self.node].into_iter().zip(FIELDS);
        values.fold(PRESENT, |word, (value, (shift, bits))| {
            word | (u64::from(value) % (1 << bits)) << shift
        })
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let [device, stream, graph, node] =
            FIELDS.map(|(shift, bits)| ((word >> shift) % (1 << bits)) as u32);
        if word & PRESENT == 0 { None } else { Some(Self { device, stream, graph, node }) }
    }

    pub fn stream_id(self) -> StreamId {
        let scope = if self.stream == 0 { self.device } else { 0 };
        StreamId { api: Api::Hip, scope, number: self.stream.into() }
    }

    pub fn graph_node(self) -> Option<GraphNode> {
        let node = u64::from(self.graph) << 32 | u64::from(self.node);
        if self.graph == 0 { None } else { Some(GraphNode { graph: self.graph, node }) }
    }
}

const SLOTS: usize = 1 << 15;
const MAX_PROBES: usize = 64;

/// Gives 64-bit handles small numbers that fit in a tag, in order of first use. It is a hash table
/// with linear probing, and takes no lock.
pub struct HandleNumbers {
    slots: [(AtomicU64, AtomicU32); SLOTS],
    last: AtomicU32,
}

impl HandleNumbers {
    pub const fn new() -> Self {
        Self {
            slots: [const { (AtomicU64::new(0), AtomicU32::new(0)) }; SLOTS],
            last: AtomicU32::new(0),
        }
    }

    /// Returns the number of `handle`, which must not be 0. Numbers start at 1. Returns `None` if
    /// the table has no room for the handle.
    pub fn number(&self, handle: u64) -> Option<u32> {
        let home = (handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
        let (_, number) = (home..home + MAX_PROBES).map(|index| &self.slots[index % SLOTS]).find(
            |(key, _)| {
                let claim_if_vacant = |held| if held == 0 { Some(handle) } else { None };
                let held = key.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim_if_vacant);
                held.is_ok() || held == Err(handle)
            },
        )?;
        if number.load(Ordering::Relaxed) == 0 {
            // If two threads race here, one of them wins, and the other's number goes unused.
            let next = self.last.fetch_add(1, Ordering::Relaxed) + 1;
            let _ = number.compare_exchange(0, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        Some(number.load(Ordering::Relaxed))
    }
}
