//! One process's snapshot, with all that it needs from the tables that it was read into.

use std::cmp::Reverse;

use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::rows::Tables;
use crate::trace::activity::Process;
use crate::trace::activity::snapshot::Snapshot;

/// A process, and its snapshot.
pub struct WatchedProcess {
    pub identity: Process,
    pub snapshot: Snapshot,
    /// The user's line of each of the snapshot's launches.
    pub launch_lines: Vec<Option<SourceLine>>,
}

impl WatchedProcess {
    pub fn all_in(tables: &Tables) -> impl Iterator<Item = Self> {
        let rows = tables
            .processes
            .iter()
            .flat_map(|process| process.snapshots.iter().map(|row| (&process.identity, row)));
        rows.map(|(identity, row)| Self {
            identity: identity.clone(),
            snapshot: row.snapshot.clone(),
            launch_lines: (row.launch_stacks.iter())
                .map(|&stack| tables.stacks.user_source(stack).cloned())
                .collect(),
        })
    }
}

/// Keeps the latest snapshot of each process, and puts the processes in the order of their ranks.
pub fn latest_of_each(mut processes: Vec<WatchedProcess>) -> Vec<WatchedProcess> {
    let key = |process: &WatchedProcess| {
        (process.identity.rank, process.identity.host.clone(), process.snapshot.pid)
    };
    processes.sort_by_cached_key(|process| (key(process), Reverse(process.snapshot.time.end)));
    processes.dedup_by_key(|process| key(process));
    processes
}
