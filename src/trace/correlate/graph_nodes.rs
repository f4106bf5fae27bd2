//! Remembers something about each node of a graph from its capture until its replays.

use super::recent::Recent;
use crate::trace::activity::Work;

/// A value for each recent graph node. What runs is usually a copy of the node that was captured,
/// so a copy inherits the value of its original.
pub struct GraphNodes<V>(Recent<u64, V, { 32 << 10 }>);

impl<V> Default for GraphNodes<V> {
    fn default() -> Self {
        Self(Recent::default())
    }
}

impl<V: Clone> GraphNodes<V> {
    /// Adds a node that is a copy of `original`, or else takes its value from `on_capture`.
    /// Drivers use node ids again, so a node with no value erases what its id had before.
    pub fn add(
        &mut self,
        node: u64,
        original: Option<u64>,
        on_capture: impl FnOnce() -> Option<V>,
    ) {
        let value = match original {
            Some(original) => self.0.get(&original).cloned(),
            None => on_capture(),
        };
        match value {
            Some(value) => self.0.insert(node, value),
            None => drop(self.0.remove(&node)),
        }
    }

    /// Returns the value of the node that `work` is a replay of.
    #[inline]
    pub fn of(&self, work: &Work) -> Option<&V> {
        self.0.get(&work.graph?.node)
    }
}
