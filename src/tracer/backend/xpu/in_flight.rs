//! Tracks the launches whose work PTI has yet to report. PTI reports only finished work, so this is
//! the only way to know what is still running.

use std::collections::{BTreeMap, VecDeque};

use crate::trace::activity::{Nanos, WorkKind};

/// When this many launches are pending, further ones are not tracked, and a stop does not wait for
/// their work.
const MAX_LAUNCHES: usize = 64 << 10;
const MAX_EARLY_WORK: usize = 64;

/// A call that launched GPU work whose record has not arrived.
#[derive(Clone, Copy)]
pub struct LaunchInFlight {
    pub kind: WorkKind,
    pub at: Nanos,
    /// The handle of its command list.
    pub list: u64,
}

/// The pending launches of a session, keyed by PTI's correlation ids.
#[derive(Default)]
pub struct LaunchesInFlight {
    launches: BTreeMap<u32, LaunchInFlight>,
    /// The ids of work whose record came before that of its launch. This happens if another thread
    /// finds the work finished before the launch has returned.
    early_work: VecDeque<u32>,
    /// The time at which the session was paused. Later launches are not tracked.
    end: Option<Nanos>,
}

impl LaunchesInFlight {
    pub fn on_launch(&mut self, id: u32, launch: LaunchInFlight) {
        let is_wanted = self.end.is_none_or(|end| launch.at < end);
        if is_wanted && !self.early_work.contains(&id) && self.launches.len() < MAX_LAUNCHES {
            self.launches.insert(id, launch);
        }
    }

    pub fn on_work(&mut self, id: u32) {
        if self.launches.remove(&id).is_none() {
            if self.early_work.len() == MAX_EARLY_WORK {
                self.early_work.pop_front();
            }
            self.early_work.push_back(id);
        }
    }

    pub fn end_at(&mut self, end: Nanos) {
        self.end = Some(end);
    }

    /// Returns the time of the earliest pending launch.
    pub fn oldest(&self) -> Option<Nanos> {
        self.launches.values().map(|launch| launch.at).min()
    }

    pub fn take_all(&mut self) -> BTreeMap<u32, LaunchInFlight> {
        std::mem::take(&mut self.launches)
    }
}
