//! The snapshots of a process, as the tables keep them.

use super::call_tree::{CallTree, StackId};
use crate::trace::activity::snapshot::Snapshot;

/// One snapshot. Its threads keep their own stacks, which are all Python's.
pub struct SnapshotRow {
    pub snapshot: Snapshot,
    /// The stack of each unfinished launch. These may be native, and so get their names later.
    pub launch_stacks: Vec<StackId>,
}

impl SnapshotRow {
    pub fn new(snapshot: &Snapshot, stacks: &mut CallTree) -> Self {
        let launches = snapshot.launches.iter();
        let launch_stacks = launches.map(|launch| stacks.add(launch.stack.as_ref())).collect();
        Self { snapshot: snapshot.clone(), launch_stacks }
    }
}
