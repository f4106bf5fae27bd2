//! The work of a graph: one of its nodes, or a replay that was recorded as a whole.

use super::{Name, NameCache};

const WHOLE: &str = "CUDA graph ";

/// Says which graph, and which node of it, a piece of work is a replay of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GraphNode {
    pub graph: u32,
    /// The node's id. It is 0 for a whole replay, and where the source does not give one.
    pub node: u64,
}

impl GraphNode {
    pub fn whole(graph: u32) -> Self {
        Self { graph, node: 0 }
    }
}

/// The names of replays that were recorded as a whole. Each is one kernel, named after its graph.
#[derive(Default)]
pub struct GraphNames(NameCache);

impl GraphNames {
    pub fn get(&mut self, graph: u32) -> Name {
        self.0.get_or_make(&graph.to_le_bytes(), |_| format!("{WHOLE}{graph}").into())
    }

    /// Returns whether `name` is that of a whole replay.
    pub fn is_one(name: &str) -> bool {
        name.strip_prefix(WHOLE).is_some_and(|graph| graph.parse::<u32>().is_ok())
    }
}
