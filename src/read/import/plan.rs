//! What has to be known about a whole document before its first event is written.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::document::{Class, Document, FileEvent};
use super::store::Text;
use crate::trace::activity::{Api, Dependency, EventId, Role, SECOND, StreamId};

pub struct Plan {
    pub api: Api,
    /// The `pid`s that are processes, the one that the GPUs' rows belong to first.
    pub processes: Vec<Text>,
    /// The `pid`s that stand for GPUs.
    pub gpu_pids: FxHashSet<Text>,
    /// The events, each with the time at which it is to be fed in, in that order.
    pub order: Vec<(i64, u32)>,
    /// The process of each launch, where it is not the first.
    pub foreign_launches: FxHashMap<u64, Text>,
    /// The ids of the calls that launched a kernel under a name that does not say so.
    pub unnamed_launches: FxHashSet<u64>,
    pub dependencies: FxHashMap<u64, Dependency>,
    /// The first and last time of the events that have true ones.
    pub span: (i64, i64),
}

impl Plan {
    pub fn new(document: &Document) -> Self {
        let api = document.api.or_else(|| api_by_calls(document)).unwrap_or(Api::Cuda);
        let (processes, gpu_pids) = sort_pids(document);
        let mut plan = Self {
            api,
            processes,
            gpu_pids,
            order: Vec::new(),
            foreign_launches: FxHashMap::default(),
            unnamed_launches: FxHashSet::default(),
            dependencies: dependencies(document, api),
            span: span(document),
        };
        plan.order_events(document);
        plan
    }

    /// Profilers write a time of zero for work that they could not time.
    pub fn is_untimed(&self, event: &FileEvent) -> bool {
        event.start < self.span.0
    }

    /// Work goes in with its launch, so that the correlator need not wait for it.
    fn order_events(&mut self, document: &Document) {
        let (mut launches, mut has_no_role) = (FxHashMap::default(), FxHashMap::default());
        for event in document.events.iter().filter(|event| event.class == Class::Call) {
            let Some(id) = document.correlation(event) else { continue };
            let role = || Role::of(document.strings.get(event.name));
            let (start, is_unnamed) = launches.entry(id).or_insert((event.start, true));
            *start = event.start.min(*start);
            *is_unnamed &= *has_no_role.entry(event.name).or_insert_with(|| role() == Role::Other);
            let pid = document.pid(event);
            if self.processes[1..].contains(&pid) {
                self.foreign_launches.insert(id, pid);
            }
        }
        let mut time = |event: &FileEvent| {
            let id = event.class.is_work().then(|| document.correlation(event))??;
            let &(start, is_unnamed) = launches.get(&id)?;
            self.unnamed_launches
                .extend((is_unnamed && event.class == Class::Kernel).then_some(id));
            Some(start)
        };
        let events = document.events.iter().zip(0..).filter(|(event, _)| !event.class.is_flow());
        self.order =
            events.map(|(event, index)| (time(event).unwrap_or(event.start), index)).collect();
        self.order.sort();
    }
}

fn span(document: &Document) -> (i64, i64) {
    const DAY: i64 = 86_400 * SECOND as i64;
    let timed = || document.events.iter().filter(|event| !event.class.is_flow());
    let end = timed().map(FileEvent::end).max().unwrap_or(0);
    let start =
        timed().map(|event| event.start).filter(|&start| start != 0 || end < DAY / 24).min();
    (start.unwrap_or(0), end)
}

/// None if no call is that of a runtime that we know. Kineto files HIP's calls as CUDA's.
pub fn api_by_calls(document: &Document) -> Option<Api> {
    let mut calls = document.events.iter().filter(|event| event.class == Class::Call);
    calls.find_map(|call| {
        let [name, category] = [call.name, call.category].map(|it| document.strings.get(it));
        match category.split('_').next() {
            _ if name.starts_with("hip") => Some(Api::Hip),
            Some("xpu") => Some(Api::LevelZero),
            Some("privateuse1" | "mtia") => Some(Api::Custom),
            _ => name.starts_with("cu").then_some(Api::Cuda),
        }
    })
}

/// Kineto gives each GPU a `pid`, and has others, such as "Spans", that are only rows.
fn sort_pids(document: &Document) -> (Vec<Text>, FxHashSet<Text>) {
    let mut gpus = FxHashSet::default();
    let mut weights: FxHashMap<Text, (u64, u64)> = FxHashMap::default();
    for event in document.events.iter().filter(|event| !event.class.is_flow()) {
        let pid = document.pid(event);
        if event.class.is_work()
            || event.class == Class::Wait
            || document.strings.get(event.category).starts_with("gpu_")
        {
            gpus.insert(pid);
        } else {
            let (calls, events) = weights.entry(pid).or_default();
            *calls += u64::from(event.class == Class::Call);
            *events += 1;
        }
    }
    // In a container, the program's own pid may well be as small as a GPU's.
    gpus.retain(|pid| weights.get(pid).is_none_or(|&(calls, _)| calls == 0));
    let is_process = |pid: &Text| {
        let has_calls = weights.get(pid).is_some_and(|&(calls, _)| calls > 0);
        has_calls || !gpus.contains(pid) && document.strings.get(*pid).parse::<u32>().is_ok()
    };
    let mut processes = Vec::from_iter(weights.keys().copied().filter(is_process));
    processes.sort_by_key(|pid| (Reverse(weights[pid]), document.strings.get(*pid)));
    if processes.is_empty() {
        let named = document.process_names.keys().copied().filter(is_process).max();
        processes.push(named.unwrap_or(Text::EMPTY));
    }
    (processes, gpus)
}

/// Kineto has already matched waits with records. Each record becomes an event of its own.
fn dependencies(document: &Document, api: Api) -> FxHashMap<u64, Dependency> {
    let mut dependencies = FxHashMap::default();
    for wait in document.events.iter().filter(|event| event.class == Class::Wait) {
        let device = document.number(wait, "device").unwrap_or(0) as u32;
        let stream =
            |key| document.number(wait, key).map(|number| StreamId { api, scope: device, number });
        let record = document
            .number(wait, "wait_on_cuda_event_record_corr_id")
            .zip(stream("wait_on_stream"));
        dependencies.extend(
            record.map(|(id, stream)| (id, Dependency::RecordEvent { event: EventId(id), stream })),
        );
        let event = record.map(|(id, _)| EventId(id));
        let dependency = match &**document.strings.get(wait.name) {
            "Stream Wait Event" => stream("stream")
                .zip(event)
                .map(|(stream, event)| Dependency::StreamWaitEvent { stream, event }),
            "Event Sync" => event.map(Dependency::SynchronizeEvent),
            "Stream Sync" => stream("stream").map(Dependency::SynchronizeStream),
            "Context Sync" => Some(Dependency::SynchronizeContext { api, context: device }),
            _ => None,
        };
        dependencies.extend(document.correlation(wait).zip(dependency));
    }
    dependencies
}
