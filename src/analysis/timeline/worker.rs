//! One process on one GPU, with what several parts of a report need to know about it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::syncs::{self, Synchronization};
use crate::analysis::timeline::view::{Lane, View};
use crate::text;
use crate::trace::activity::Process;

pub struct Worker<'v> {
    pub lane: &'v Lane,
    pub process: usize,
    pub id: WorkerId,
    pub steps: Steps,
    pub syncs: Vec<Synchronization<'v>>,
    /// Whether this is the GPU with most of its process's work. Only that one's `syncs` are
    /// reported, since calls do not say which GPU they wait for.
    pub is_main: bool,
}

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

/// Those with work that is asked about, by rank.
pub fn workers<'v>(
    view: &'v View<'v>,
    find_steps: fn(&View<'_>, &Lane) -> Option<Steps>,
) -> Vec<Worker<'v>> {
    let mut lanes = Vec::from_iter(&view.workers);
    lanes.sort_by_key(|lane| Reverse(lane.works.len()));
    let mut main_gpus = FxHashMap::default();
    let mut workers = Vec::from_iter(lanes.into_iter().filter_map(|lane| {
        let (process, steps) = (lane.process?, find_steps(view, lane)?);
        let id = WorkerId::new(&view.tables.processes[process].identity, lane.gpu);
        let is_main = *main_gpus.entry(process).or_insert(lane.gpu) == lane.gpu;
        Some(Worker { lane, process, id, steps, syncs: syncs::find(view, lane), is_main })
    }));
    workers.sort_by_key(|worker| worker.id);
    workers
}
