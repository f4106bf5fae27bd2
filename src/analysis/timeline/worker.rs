//! A worker is one process on one GPU. Steps and findings are worked out for each worker.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter;

use serde::Serialize;

use super::awaited_gpus;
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
    /// These are all of the process's, since a thread that waits for one GPU cannot feed another.
    pub syncs: Vec<Synchronization<'v>>,
    /// This is true on the GPU that has most of the process's work. Whatever belongs to none of the
    /// process's GPUs is reported for that one.
    pub is_main: bool,
}

/// How a report names a worker. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct WorkerId {
    pub rank: Option<u32>,
    pub pid: u32,
    pub gpu: u32,
    /// Whether the process has other GPUs too, so that its rank alone does not name this worker.
    #[serde(skip)]
    pub shares_process: bool,
}

impl<'v> Worker<'v> {
    /// Returns the synchronizations that waited for this worker's GPU.
    pub fn own_syncs(&self) -> impl Iterator<Item = &Synchronization<'v>> {
        self.syncs.iter().filter(|sync| sync.waited_for(self.id.gpu))
    }
}

impl WorkerId {
    pub fn new(process: &Process, gpu: u32) -> Self {
        Self { rank: process.rank, pid: process.pid, gpu, shares_process: false }
    }

    pub fn in_view(view: &View<'_>, process: usize, gpu: u32) -> Self {
        let id = Self::new(&view.tables.processes[process].identity, gpu);
        Self { shares_process: view.has_several_gpus(process), ..id }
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
    let mut by_process = BTreeMap::<usize, Vec<(&WorkList, Steps)>>::new();
    for list in busiest_first {
        if let (Some(process), Some(steps)) = (list.process, find_steps(view, list)) {
            by_process.entry(process).or_default().push((list, steps));
        }
    }
    let mut workers = Vec::new();
    for (process, gpus) in by_process {
        let lists = Vec::from_iter(gpus.iter().map(|&(list, _)| list));
        let mut syncs = syncs::find(view, process);
        if lists.len() > 1 {
            awaited_gpus::assign(view, process, &lists, &mut syncs);
        }
        for ((list, steps), mut syncs) in gpus.into_iter().zip(iter::repeat_n(syncs, lists.len())) {
            syncs::add_idle_time(view, list, &mut syncs);
            let id = WorkerId::in_view(view, process, list.gpu);
            let is_main = list.gpu == lists[0].gpu;
            workers.push(Worker { id, list, process, steps, syncs, is_main });
        }
    }
    workers.sort_by_key(|worker| worker.id);
    workers
}
