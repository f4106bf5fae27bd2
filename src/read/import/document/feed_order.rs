//! Divides a document's events among its processes, and puts them in the order of feeding.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

use super::model::{Document, EventKind, FileEvent, GroupIndex};
use super::store::{Store, TextId};
use crate::trace::activity::SECOND;

/// What has to be known about a whole document before its first event is fed.
pub struct FeedOrder {
    /// The first is the main process. It also gets all events that belong to no process.
    pub processes: Vec<ProcessEvents>,
    /// This says what each of the document's groups stands for.
    groups: Vec<GroupUse>,
    /// These are the start of the first event that has a true time, and the end of the last.
    pub first_time: i64,
    pub last_time: i64,
}

/// The share of one process in a document.
pub struct ProcessEvents {
    pub group: GroupIndex,
    /// Each entry is the time at which to feed an event, and the event's index. They are sorted.
    pub events: Vec<(i64, u32)>,
    /// These are the ordinals of the process's GPUs. The main process has all that are in use.
    pub gpus: BTreeSet<u32>,
}

#[derive(Clone, Copy, Default)]
struct GroupUse {
    is_gpu: bool,
    /// This is an index into [`FeedOrder::processes`], if the group is a process.
    process: Option<u32>,
}

/// When the calls with one correlation id began, and which process made them.
struct LaunchSite {
    start: i64,
    process: u32,
}

impl FeedOrder {
    pub fn new(document: &mut Document, store: &Store) -> Self {
        let (first_time, last_time) = span(document);
        let mut order = Self { processes: Vec::new(), groups: Vec::new(), first_time, last_time };
        order.find_processes(document, store);
        order.place_events(document);
        order
    }

    /// Returns whether an event's time is the zero that profilers write when they have none.
    pub fn is_untimed(&self, event: &FileEvent) -> bool {
        event.start < self.first_time
    }

    pub fn is_gpu(&self, group: GroupIndex) -> bool {
        self.groups[group.0 as usize].is_gpu
    }

    pub fn process_of(&self, group: GroupIndex) -> Option<u32> {
        self.groups[group.0 as usize].process
    }

    /// A group is a process if it has calls, or if it has other events and a number for a pid and
    /// is no GPU. The process with the most calls, and then the most events, is the main one.
    fn find_processes(&mut self, document: &mut Document, store: &Store) {
        let mut counts = vec![(0_u64, 0_u64); document.groups.len()];
        for event in &document.events {
            if !matches!(event.kind, EventKind::Work(_) | EventKind::Wait) {
                let (calls, events) = &mut counts[document.group_of(event).0 as usize];
                *calls += u64::from(event.is_call());
                *events += 1;
            }
        }
        let (mut active, mut only_named) = (Vec::new(), Vec::new());
        for ((group, (calls, events)), index) in document.groups.values().zip(counts).zip(0..) {
            let is_gpu = group.has_gpu_events && calls == 0;
            self.groups.push(GroupUse { is_gpu, process: None });
            let pid = store.text(group.pid);
            if calls == 0 && (is_gpu || pid.parse::<u32>().is_err()) {
                continue;
            }
            if events > 0 {
                active.push((Reverse((calls, events)), pid, GroupIndex(index)));
            } else if group.name.is_some() {
                only_named.push((group.pid, GroupIndex(index)));
            }
        }
        active.sort();
        let mut processes = Vec::from_iter(active.into_iter().map(|(_, _, group)| group));
        if processes.is_empty() {
            // A file that has only work still needs a process to own it.
            let named = only_named.into_iter().max().map(|(_, group)| group);
            processes.push(named.unwrap_or_else(|| document.add_group(TextId::EMPTY)));
            self.groups.resize(document.groups.len(), GroupUse::default());
        }
        for (group, index) in processes.into_iter().zip(0..) {
            self.groups[group.0 as usize].process = Some(index);
            self.processes.push(ProcessEvents { group, events: Vec::new(), gpus: BTreeSet::new() });
        }
    }

    /// Work is fed with its launch, so that the correlator need not wait for it.
    fn place_events(&mut self, document: &Document) {
        let launches = self.launch_sites(document);
        self.processes[0].events.reserve_exact(document.events.len());
        for (event, index) in document.events.iter().zip(0..) {
            let track = document.track(event.track);
            let (mut time, mut process, mut gpu) = (event.start, 0, None);
            if let EventKind::Work(work) = event.kind {
                gpu = Some(document.work(work).device);
                if let Some(launch) = event.correlation.and_then(|id| launches.get(&id)) {
                    (time, process) = (launch.start, launch.process);
                }
            } else if self.is_gpu(track.group) {
                gpu = Some(track.gpu);
            } else {
                process = self.process_of(track.group).unwrap_or(0);
            }
            let process = &mut self.processes[process as usize];
            process.events.push((time, index));
            if let Some(gpu) = gpu {
                process.gpus.insert(gpu);
            }
        }
        // The sort needs memory of its own, which can be that of the launches.
        drop(launches);
        for process in &mut self.processes {
            process.events.sort();
        }
        let all_gpus = self.processes.iter().flat_map(|process| &process.gpus).copied().collect();
        self.processes[0].gpus = all_gpus;
    }

    fn launch_sites(&self, document: &Document) -> FxHashMap<NonZeroU64, LaunchSite> {
        let mut launches = FxHashMap::default();
        launches.reserve(document.events.iter().filter(|event| event.is_call()).count());
        for call in document.events.iter().filter(|event| event.is_call()) {
            let Some(id) = call.correlation else { continue };
            let process = self.process_of(document.group_of(call)).unwrap_or(0);
            let launch = launches.entry(id).or_insert(LaunchSite { start: call.start, process });
            launch.start = launch.start.min(call.start);
            if process != 0 {
                launch.process = process;
            }
        }
        launches
    }
}

/// Returns the first and the last time. A start of zero does not count if the trace ends more
/// than an hour later, since it then marks an event that could not be timed.
fn span(document: &Document) -> (i64, i64) {
    const HOUR: i64 = 3600 * SECOND as i64;
    let end = document.events.iter().map(FileEvent::end).max().unwrap_or(0);
    let starts = document.events.iter().map(|event| event.start);
    (starts.filter(|&start| start != 0 || end < HOUR).min().unwrap_or(0), end)
}
