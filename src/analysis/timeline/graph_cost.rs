//! Bounds what CUPTI can be blamed for in one replay of a graph.

use crate::trace::activity::Nanos;

/// Untraced, an H100 launches a graph of 390 kernels in 6 µs. Under CUPTI that takes 100 µs with
/// no records, and up to 480 µs with them.
pub const UNTRACED_GRAPH_LAUNCH: Nanos = 10_000;
const MAX_TRACING_OF_A_GRAPH: Nanos = 300_000;
const MAX_TRACING_OF_A_NODE: Nanos = 3_000;

pub fn most_tracing_of_graph(nodes: usize) -> Nanos {
    MAX_TRACING_OF_A_GRAPH + nodes as Nanos * MAX_TRACING_OF_A_NODE
}
