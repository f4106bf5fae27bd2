//! What a HIP call knows and its dispatch and copy records lack: the stream, and
//! the graph node. It travels in the one word that the SDK lets a tool attach.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::in_flight::EPOCHS;
use crate::trace::activity::{Api, GraphNode, StreamId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// HIP's current device during the call.
    pub device: u32,
    /// 0 is that device's null stream.
    pub stream: u32,
    /// 0 outside a graph launch.
    pub graph: u32,
    /// How many dispatches and copies the call had made before this one.
    pub node: u32,
}

const _: () = assert!(EPOCHS <= 1 << FIELDS[3].0);
const PRESENT: u64 = 1 << 63;
/// The shift and the width of the device, stream, graph and node.
const FIELDS: [(u32, u32); 4] = [(56, 7), (40, 16), (24, 16), (4, 20)];

/// All work has an epoch, in the bits below the fields. Only that of a HIP call has a tag.
pub fn pack(tag: Option<Tag>, epoch: u8) -> u64 {
    tag.map_or(0, Tag::pack) | u64::from(epoch)
}

pub fn epoch(word: u64) -> u8 {
    word as u8 % EPOCHS
}

impl Tag {
    fn pack(self) -> u64 {
        let values = [self.device, self.stream, self.graph, self.node].into_iter().zip(FIELDS);
        values.fold(PRESENT, |word, (value, (shift, bits))| {
            word | (u64::from(value) % (1 << bits)) << shift
        })
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let [device, stream, graph, node] =
            FIELDS.map(|(shift, bits)| ((word >> shift) % (1 << bits)) as u32);
        (word & PRESENT != 0).then_some(Self { device, stream, graph, node })
    }

    pub fn stream_id(self) -> StreamId {
        let scope = if self.stream == 0 { self.device } else { 0 };
        StreamId { api: Api::Hip, scope, number: self.stream.into() }
    }

    pub fn graph_node(self) -> Option<GraphNode> {
        let node = u64::from(self.graph) << 32 | u64::from(self.node);
        (self.graph != 0).then_some(GraphNode { graph: self.graph, node })
    }
}

const SLOTS: usize = 1 << 15;
const MAX_PROBES: usize = 64;

/// Gives 64-bit handles small numbers, in order of first use, with no lock.
pub struct Numbering {
    slots: [(AtomicU64, AtomicU32); SLOTS],
    last: AtomicU32,
}

impl Numbering {
    pub const fn new() -> Self {
        Self {
            slots: [const { (AtomicU64::new(0), AtomicU32::new(0)) }; SLOTS],
            last: AtomicU32::new(0),
        }
    }

    /// A number from 1 for a handle that is not 0. None if the table is full.
    pub fn number(&self, handle: u64) -> Option<u32> {
        let home = (handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
        let (_, number) = (home..home + MAX_PROBES).map(|index| &self.slots[index % SLOTS]).find(
            |(key, _)| {
                let claim_if_vacant = |held| (held == 0).then_some(handle);
                let held = key.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim_if_vacant);
                held.is_ok() || held == Err(handle)
            },
        )?;
        if number.load(Ordering::Relaxed) == 0 {
            // Of threads that race here one wins, and a number goes unused.
            let next = self.last.fetch_add(1, Ordering::Relaxed) + 1;
            let _ = number.compare_exchange(0, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        Some(number.load(Ordering::Relaxed))
    }
}
