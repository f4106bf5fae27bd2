//! A worker is one process on one GPU. Steps and findings are worked out for each worker.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use serde::Serialize;

use super::steps::Steps;
use super::syncs::{self, Synchronization};
use super::view::{View, WorkList};
use crate::text;
use crate::trace::activity::Process;

/// One process on one GPU, with what several parts of a report need to know about it.
pub struct Worker<'v> {
    pub id: WorkerId,
    pub list: &'v WorkList,
    /// The index of the worker's process in the tables.
    pub process: usize,
    pub steps: Steps,
    pub syncs: Vec<Synchronization<'v>>,
    /// This is true on the GPU that has most of the process's work. Calls do not say which GPU they
    /// wait for, so a process's synchronizations are reported for that one.
    pub is_main: bool,
}

/// How a report names a worker. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct WorkerId {
    pub rank: Option<u32>,
    pub pid: u32,
    pub gpu: u32,
}

impl WorkerId {
    pub fn new(process: &Process, gpu: u32) -> Self {
        Self { rank: process.rank, pid: process.pid, gpu }
    }

    pub fn name(self) -> String {
        format!("{}, GPU {}", text::process(self.rank, self.pid), self.gpu)
    }
}

/// Returns the workers that have work in scope, in the order of their ids.
pub fn find_workers<'v>(
    view: &'v View<'v>,
    find_steps: fn(&View<'_>, &WorkList) -> Option<Steps>,
) -> Vec<Worker<'v>> {
    let mut busiest_first = Vec::from_iter(view.workers.iter());
    busiest_first.sort_by_key(|list| Reverse(list.works.len()));
    let (mut workers, mut processes_seen) = (Vec::new(), FxHashSet::default());
    for list in busiest_first {
        let (Some(process), Some(steps)) = (list.process, find_steps(view, list)) else { continue };
        workers.push(Worker {
            id: WorkerId::new(&view.tables.processes[process].identity, list.gpu),
            list,
            process,
            steps,
            syncs: syncs::find(view, list, process),
            is_main: processes_seen.insert(process),
        });
    }
    workers.sort_by_key(|worker| worker.id);
    workers
}
