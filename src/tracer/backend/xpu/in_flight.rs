//! The launches whose work PTI has yet to report. It says nothing of work until that has finished.

use std::collections::{BTreeMap, VecDeque};

use crate::trace::activity::{Nanos, WorkKind};

/// Beyond this many, a launch is not waited for at a stop.
const MAX_LAUNCHES: usize = 64 << 10;
const MAX_EARLY: usize = 64;

#[derive(Clone, Copy)]
pub struct Launch {
    pub kind: WorkKind,
    pub at: Nanos,
    /// The handle of its command list.
    pub list: u64,
}

/// Launches are known by PTI's correlation ids.
#[derive(Default)]
pub struct InFlight {
    launches: BTreeMap<u32, Launch>,
    /// Work that another thread found finished before its launch had returned.
    early: VecDeque<u32>,
    /// Launches after this are not wanted.
    end: Option<Nanos>,
}

impl InFlight {
    pub fn on_launch(&mut self, id: u32, launch: Launch) {
        let is_wanted = self.end.is_none_or(|end| launch.at < end);
        if is_wanted && !self.early.contains(&id) && self.launches.len() < MAX_LAUNCHES {
            self.launches.insert(id, launch);
        }
    }

    pub fn on_work(&mut self, id: u32) {
        if self.launches.remove(&id).is_none() {
            if self.early.len() == MAX_EARLY {
                self.early.pop_front();
            }
            self.early.push_back(id);
        }
    }

    pub fn end_at(&mut self, end: Nanos) {
        self.end = Some(end);
    }

    /// When the earliest was made.
    pub fn oldest(&self) -> Option<Nanos> {
        self.launches.values().map(|launch| launch.at).min()
    }

    pub fn take_all(&mut self) -> BTreeMap<u32, Launch> {
        std::mem::take(&mut self.launches)
    }
}
