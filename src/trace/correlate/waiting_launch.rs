//! Finds the oldest launch of each thread whose work has not come, for a snapshot.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use crate::trace::activity::{Call, CorrelationId, Name, Nanos, Role, Stack, ThreadId};

/// A launch that has been written without its work.
#[derive(Clone)]
pub struct WaitingLaunch {
    pub thread: ThreadId,
    pub name: Name,
    pub role: Role,
    pub returned_at: Nanos,
    pub stack: Option<Stack>,
}

impl WaitingLaunch {
    pub fn of(call: &Call) -> Self {
        let Call { thread, role, time, .. } = *call;
        let (name, stack) = (call.name.clone(), call.stack.clone());
        Self { thread, name, role, returned_at: time.end, stack }
    }
}

/// Returns each thread's oldest launch among those of `waiting` that are not `finished`.
pub fn oldest_of_each_thread(
    waiting: impl Iterator<Item = (CorrelationId, WaitingLaunch)>,
    finished: &[CorrelationId],
) -> Vec<WaitingLaunch> {
    let finished = FxHashSet::from_iter(finished);
    let mut oldest = BTreeMap::<ThreadId, WaitingLaunch>::new();
    for (_, launch) in waiting.filter(|(id, _)| !finished.contains(id)) {
        if oldest.get(&launch.thread).is_none_or(|known| launch.returned_at < known.returned_at) {
            oldest.insert(launch.thread, launch);
        }
    }
    oldest.into_values().collect()
}
