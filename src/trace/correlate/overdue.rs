//! The launches that the replay has given up waiting for. Their work may still come.

use rustc_hash::FxHashMap;

use super::backlog::WorkBacklog;
use super::recent::Recent;
use super::waiting_launch::WaitingLaunch;
use crate::trace::activity::{Call, CorrelationId, Name, Nanos, Role, Stack};

const MAX_COUNTED: usize = 64 << 10;

/// Keeps what late work needs to know of its launch, and counts the launches that still lack work.
#[derive(Default)]
pub struct Overdue {
    launches: Recent<CorrelationId, OverdueLaunch, 4096>,
    /// The launches that have had no work so far.
    without_work: FxHashMap<CorrelationId, WaitingLaunch>,
}

/// What is remembered of a launch for the sake of its late work.
#[derive(Clone)]
pub struct OverdueLaunch {
    pub returned_at: Nanos,
    /// The innermost range that the launch was made in.
    pub range: Option<Name>,
    pub stack: Option<Stack>,
}

impl Overdue {
    pub fn add(&mut self, call: &Call, range: Option<&Name>) {
        if let Some(correlation) = call.correlation {
            let (range, stack) = (range.cloned(), call.stack.clone());
            let launch = OverdueLaunch { returned_at: call.time.end, range, stack };
            self.launches.insert(correlation, launch);
        }
    }

    pub fn get(&self, correlation: CorrelationId) -> Option<&OverdueLaunch> {
        self.launches.get(&correlation)
    }

    pub fn launches_without_work(&self) -> u64 {
        self.without_work.len() as u64
    }

    pub fn waiting_launches(&self) -> impl Iterator<Item = (CorrelationId, WaitingLaunch)> {
        self.without_work.iter().map(|(&correlation, launch)| (correlation, launch.clone()))
    }

    /// Counts `call` until its work comes. Returns false if there is no room to follow it.
    pub fn count(&mut self, call: &Call) -> bool {
        match call.correlation {
            Some(correlation) if self.without_work.len() < MAX_COUNTED => {
                self.without_work.insert(correlation, WaitingLaunch::of(call)).is_none()
            }
            _ => false,
        }
    }

    /// Stops counting the launch of work that has come. Returns whether it was counted.
    pub fn on_work(&mut self, correlation: CorrelationId) -> bool {
        self.without_work.remove(&correlation).is_some()
    }

    /// Stops counting the launches that can get no more work. Returns how many of them were of
    /// kernels. A graph is not among those, since it may have no node that runs on a GPU.
    pub fn settle(&mut self, delivered: Nanos, backlog: &WorkBacklog) -> u64 {
        let settled = self.without_work.extract_if(|&correlation, launch| {
            launch.returned_at < delivered && backlog.last_end(correlation).is_none()
        });
        settled.filter(|(_, launch)| launch.role == Role::LaunchKernel).count() as u64
    }
}
