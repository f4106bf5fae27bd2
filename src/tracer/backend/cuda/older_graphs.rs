//! The graphs that were made before a late session, whose conditional nodes CUPTI cannot follow.
//!
//! It gives each kernel in a loop of such a graph one record, however many passes there were.
//! Nothing says that a graph has a loop. But a node's id is its graph's id above its own number,
//! and a conditional node has a number and no record. So a graph with no number missing has none.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::trace::activity::GraphNode;

pub const WARNING: &str = "a graph that was made before this recording has nodes that CUPTI does \
    not show. If one is a conditional loop, the trace has only one of its passes. A recording from \
    the program's start has them all";

/// Together these bound the table to 4 MiB.
const MAX_GRAPHS: usize = 4096;
const MAX_NODES: usize = 8192;

/// Graph ids count up, so this divides the older graphs from the others.
static FIRST_NEW_GRAPH: AtomicU32 = AtomicU32::new(u32::MAX);

pub fn on_node_instantiated(node: u64) {
    FIRST_NEW_GRAPH.fetch_min((node >> 32) as u32, Relaxed);
}

/// The default is for a session that began before CUDA did.
#[derive(Default)]
pub struct OlderGraphs {
    is_session_late: bool,
    /// For each graph, a bit for each node that had a record.
    recorded: FxHashMap<u32, Vec<u64>>,
}

impl OlderGraphs {
    pub fn for_session(is_late: bool) -> Self {
        FIRST_NEW_GRAPH.store(u32::MAX, Relaxed);
        Self { is_session_late: is_late, ..Self::default() }
    }

    /// Notes a node's record. Returns whether its graph is an older one.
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

    /// This is known only once all the records of each launch have come.
    pub fn may_have_loops(&self) -> bool {
        self.recorded.values().filter_map(|bits| bits.split_last()).any(|(last, others)| {
            others.iter().any(|&word| word != u64::MAX) || last.trailing_ones() != last.count_ones()
        })
    }
}
