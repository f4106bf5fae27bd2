//! Tracks the graphs that were made before a session began. CUPTI cannot follow their conditional
//! nodes.
//!
//! CUPTI gives each kernel in a loop of such a graph one record, however many passes there were,
//! and nothing says that a graph has a loop. But a node's id has its graph's id in the high 32 bits
//! and its own number in the low ones, and a conditional node has a number but no record. So a
//! graph has no loop if no number is missing from its records.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::trace::activity::GraphNode;

pub const WARNING: &str = "a graph that was made before this recording has nodes that CUPTI does \
    not show. If one is a conditional loop, the trace has only one of its passes. A recording from \
    the program's start has them all";

/// Together these limits bound the table to 4 MiB.
const MAX_GRAPHS: usize = 4096;
const MAX_NODES: usize = 8192;

/// The id of the first graph that was instantiated in this session. Ids count up, so every graph
/// with a lower id is older than the session.
static FIRST_NEW_GRAPH: AtomicU32 = AtomicU32::new(u32::MAX);

pub fn on_node_instantiated(node: u64) {
    FIRST_NEW_GRAPH.fetch_min((node >> 32) as u32, Relaxed);
}

/// The nodes of older graphs that have had a record in this session. The default value suits a
/// session that began before CUDA did, and so has no older graphs.
#[derive(Default)]
pub struct OlderGraphs {
    is_session_late: bool,
    /// Each graph has a bit for each of its nodes, which is set if the node had a record.
    recorded: FxHashMap<u32, Vec<u64>>,
}

impl OlderGraphs {
    pub fn for_session(is_late: bool) -> Self {
        FIRST_NEW_GRAPH.store(u32::MAX, Relaxed);
        Self { is_session_late: is_late, ..Self::default() }
    }

    /// Notes that a node had a record. Returns whether its graph is older than the session.
    #[inline]
    pub fn note(&mut self, GraphNode { graph, node }: GraphNode) -> bool {
        if !self.is_session_late || graph >= FIRST_NEW_GRAPH.load(Relaxed) {
            return false;
        }
        let number = node as u32 as usize;
        let has_room = self.recorded.len() < MAX_GRAPHS || self.recorded.contains_key(&graph);
        if node >> 32 == u64::from(graph) && number < MAX_NODES && has_room {
            let bits = self.recorded.entry(graph).or_default();
            bits.resize(bits.len().max(number / 64 + 1), 0);
            bits[number / 64] |= 1 << (number % 64);
        }
        true
    }

    /// Returns whether some older graph has a node with no record. The answer is right only once
    /// all the records of each launch have come.
    pub fn may_have_loops(&self) -> bool {
        self.recorded.values().filter_map(|bits| bits.split_last()).any(|(last, others)| {
            others.iter().any(|&word| word != u64::MAX) || last.trailing_ones() != last.count_ones()
        })
    }
}
