//! Fills the tables from recordings.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::analysis::ranks::Notebook;
use crate::analysis::tables::call_tree::Site;
use crate::analysis::tables::kinds::{CallType, WorkType};
use crate::analysis::tables::launches::{Launch, Launches};
use crate::analysis::tables::open_ranges::{OpenRanges, OperatorCall};
use crate::analysis::tables::range_tree::{Node, plain_name};
use crate::analysis::tables::rows::{
    CallRow, Communicating, Link, OperatorWork, ProcessRow, StreamRow, Tables, ThreadRow,
    UNKNOWN_BYTES, WaitRow, WorkRow,
};
use crate::analysis::tables::schedule::SchedulerLog;
use crate::analysis::timeline::view::Scope;
use crate::analysis::totals::shapes::Inputs;
use crate::trace::activity::{
    Api, Call, Collective, CounterSample, Counts, DeviceId, Fact, Name, Nanos, Place, Process,
    Role, Scheduling, SharedArgs, ThreadId, Work, WorkKind, category, notes, operator,
};
use crate::trace::correlate::{Anchor, CallLinks, Item, RecordingId, Recordings, WorkLinks};

const MAX_SHAPES: usize = 64 << 10;

pub struct Collector<'a> {
    scope: &'a Scope,
    tables: Tables,
    recordings: Vec<Following>,
    open_ranges: OpenRanges,
    scheduler: SchedulerLog,
    notebook: Notebook,
    /// The index of each row, by what identifies it.
    processes: FxHashMap<u32, usize>,
    threads: FxHashMap<(usize, ThreadId), usize>,
    streams: FxHashMap<(usize, u32, u64), usize>,
    work_types: FxHashMap<WorkType, u32>,
    call_types: FxHashMap<(Name, Role), u32>,
    inputs: FxHashMap<Inputs, u32>,
    /// By the addresses of work's name and of its args, and whether it has a collective's.
    shapes: FxHashMap<(usize, usize, WorkKind, bool), Shape>,
    /// By thread index: its latest call that lies inside no other.
    outer_calls: Vec<Link>,
    /// By stream index: its latest work.
    last_works: Vec<Link>,
    /// This holds the time of each stream's latest launch, even if its work came out of turn.
    last_launch_times: Vec<Nanos>,
}

struct Shape {
    work_type: u32,
    /// Held so that nothing else gets their addresses.
    _name_and_args: (Name, Option<SharedArgs>),
}

/// What has to be remembered while one recording is read.
#[derive(Default)]
struct Following {
    process: usize,
    gpus: FxHashMap<DeviceId, u32>,
    launches: Launches,
    /// When a stream was last told to wait for an event that the trace has no record of.
    unknown_wait: Option<Nanos>,
    open_captures: u32,
    graph_parts: FxHashMap<Name, Site>,
    has_ended: bool,
}

impl Following {
    #[inline]
    fn gpu(&self, device: DeviceId) -> u32 {
        self.gpus.get(&device).copied().unwrap_or(device.ordinal)
    }
}

impl<'a> Collector<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Self {
            scope,
            tables: Tables::default(),
            recordings: Vec::new(),
            open_ranges: OpenRanges::default(),
            scheduler: SchedulerLog::default(),
            notebook: Notebook::default(),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            streams: FxHashMap::default(),
            work_types: FxHashMap::default(),
            call_types: FxHashMap::default(),
            inputs: FxHashMap::default(),
            shapes: FxHashMap::default(),
            outer_calls: Vec::new(),
            last_works: Vec::new(),
            last_launch_times: Vec::new(),
        }
    }

    pub fn finish(mut self) -> Tables {
        self.open_ranges.finish(&mut self.tables);
        self.tables.schedule = self.scheduler.finish(&self.tables);
        let all_series = self.tables.gauges.values_mut().flat_map(|gauges| gauges.values_mut());
        all_series.for_each(|series| series.0.sort_by_key(|&(time, _)| time));
        self.tables
    }

    #[inline]
    fn thread(&mut self, recording: RecordingId, id: ThreadId) -> usize {
        let process = self.recordings[recording.0].process;
        *self.threads.entry((process, id)).or_insert_with(|| {
            self.tables.threads.push(ThreadRow {
                process,
                id,
                name: None,
                launches_kernels: false,
            });
            self.open_ranges.add_thread(process);
            self.outer_calls.push(Link::default());
            self.tables.threads.len() - 1
        })
    }

    #[inline]
    fn call(&mut self, recording: RecordingId, call: &Call, links: &CallLinks) {
        let thread = self.thread(recording, call.thread);
        let range = self.open_ranges.current(thread, call.time.start, &mut self.tables);
        let stack = self.tables.stacks.add(call.stack.as_ref());
        let call_type =
            *self.call_types.entry((call.name.clone(), call.role)).or_insert_with(|| {
                self.tables.call_types.push(CallType::new(call.name.clone(), call.role));
                self.tables.call_types.len() as u32 - 1
            });
        let operator = links.launched.and_then(|_| self.operator(thread));
        let following = &mut self.recordings[recording.0];
        let calls = &mut self.tables.processes[following.process].calls;
        let (link, outer) = (Link::to(calls.len()), &mut self.outer_calls[thread]);
        let is_nested = outer.get().is_some_and(|outer| {
            call.time.start < calls[outer].time.end && call.time.end <= calls[outer].time.end
        });
        if !is_nested {
            *outer = link;
        }

        match call.role {
            Role::EndCapture if !is_nested => {
                following.open_captures = following.open_captures.saturating_sub(1);
            }
            _ if is_nested || call.status != 0 => {}
            Role::BeginCapture => following.open_captures += 1,
            Role::StreamWaitEvent | Role::ContextWaitEvent if links.waits_on.is_none() => {
                following.unknown_wait = Some(call.time.start);
            }
            _ => {}
        }
        if let Some(launched) = links.launched {
            self.open_ranges.note_launch(thread, following.process);
            let outer = if is_nested { *outer } else { Link::default() };
            let launch =
                Launch { call: link, outer, operator, unknown_wait: following.unknown_wait };
            following.launches.add(launch, launched, call.role);
        }
        // Any thread may launch into a capture, and converted files do not say which did.
        let lacks_work = call.role == Role::LaunchKernel
            && links.launched.is_some()
            && links.untimed == 0
            && !is_nested
            && following.open_captures == 0;
        if let Some(noted) = self.notebook.note_launch(call) {
            let (process, call) = (following.process as u32, calls.len() as u32);
            self.tables.collectives.push((Communicating::Launch { process, call }, noted));
        }
        let (thread, work) = (thread as u32, Link::default());
        calls.push(CallRow {
            time: call.time,
            call_type,
            thread,
            range,
            stack,
            work,
            is_nested,
            lacks_work,
        });
    }

    #[inline]
    fn work(&mut self, recording: RecordingId, work: &Work, links: &WorkLinks<'_>) -> usize {
        let index = self.tables.works.len();
        let stream = self.stream(recording, work);
        let following = &mut self.recordings[recording.0];
        let (process, launch) = (following.process, following.launches.on_work(links));
        let captured = links.captured_at.and_then(|part| following.graph_parts.get(part).copied());
        let call = self.tie_to_launch(process, launch, index, work.kind);
        let mut row = WorkRow {
            time: work.time,
            bytes: work.bytes.unwrap_or(UNKNOWN_BYTES),
            work_type: self.work_type(work),
            stream: stream as u32,
            range: self.range_of(work, links, call.map_or(Node::ROOT, |call| call.range)),
            stack: captured.or(call.map(|call| call.stack)).unwrap_or_default(),
            launch: launch.call,
            previous: Link::default(),
            wait: Link::default(),
        };
        // A wait for an unknown event names no stream, so it counts for the next launch on each.
        let launched_at = self.tables.launch_of(&row).map_or(0, |launch| launch.time.start);
        let since = std::mem::replace(&mut self.last_launch_times[stream], launched_at);
        let follows_unknown_wait =
            launch.unknown_wait.is_some_and(|waited| (since..launched_at).contains(&waited));
        // Work that comes without its launch comes out of turn.
        if links.with_launch || launch.call.get().is_none() {
            row.previous = std::mem::replace(&mut self.last_works[stream], Link::to(index));
        }
        let wait = self.wait_of(&row, links.awaited, follows_unknown_wait);
        if wait != WaitRow::default() {
            row.wait = Link::to(self.tables.waits.len());
            self.tables.waits.push(wait);
        }
        if let Some((operator, inputs)) = launch.operator
            && operator.node == row.range
        {
            let is_first = self.open_ranges.note_work(operator);
            self.tables.operator_works.push(OperatorWork { work: index as u32, inputs, is_first });
        }
        if self.tables.type_of(&row).is_communication {
            let noted = self.notebook.note(work);
            self.tables.collectives.push((Communicating::Work(index as u32), noted));
        }
        self.tables.works.push(row);
        index
    }

    /// The operator that `thread` is in, with the index of its inputs.
    #[inline]
    fn operator(&mut self, thread: usize) -> Option<(OperatorCall, u32)> {
        let (call, inputs) = self.open_ranges.operator(thread)?;
        let inputs = *self.inputs.entry(inputs.clone()).or_insert_with(|| {
            self.tables.inputs.push(inputs.clone());
            self.tables.inputs.len() as u32 - 1
        });
        Some((*call, inputs))
    }

    #[inline]
    fn tie_to_launch(
        &mut self,
        process: usize,
        launch: Launch,
        work: usize,
        kind: WorkKind,
    ) -> Option<CallRow> {
        let calls = &mut self.tables.processes[process].calls;
        let call = &mut calls[launch.call.get()?];
        if call.work.get().is_none() {
            (call.work, call.lacks_work) = (Link::to(work), false);
        }
        let call @ CallRow { thread, .. } = *call;
        self.tables.threads[thread as usize].launches_kernels |= kind == WorkKind::Kernel;
        if let Some(outer) = launch.outer.get() {
            calls[outer].lacks_work = false;
        }
        Some(call)
    }

    /// A graph's node lies in the range that it was captured in, inside that of its replay.
    #[inline]
    fn range_of(&mut self, work: &Work, links: &WorkLinks<'_>, around_launch: Node) -> Node {
        let ranges = &mut self.tables.ranges;
        let is_its_own = work.graph.is_some() || operator::xla_scope(&work.args).is_some();
        match links.range {
            Some(own) if is_its_own || around_launch == Node::ROOT => {
                let is_open = ranges
                    .ancestry(around_launch)
                    .any(|node| **ranges.name(node) == *plain_name(own));
                if is_open { around_launch } else { ranges.child(around_launch, own) }
            }
            _ => around_launch,
        }
    }

    #[inline]
    fn wait_of(&self, work: &WorkRow, awaited: &[Anchor], follows_unknown_wait: bool) -> WaitRow {
        let tables = &self.tables;
        let later = |a: Link, b: Link| {
            let end = |link| tables.work_at(link).map(|work| work.time.end);
            if end(b) > end(a) { b } else { a }
        };
        let previous = tables.work_at(work.previous);
        let mut wait = match previous {
            Some(previous) if !tables.is_kernel(previous) => tables.wait_of(previous),
            _ => WaitRow::default(),
        };
        wait.has_unknown_source |= follows_unknown_wait;
        for anchor in awaited {
            let (link, source) = (Link::to(anchor.id as usize), &tables.works[anchor.id as usize]);
            match tables.type_of(source).is_copy_or_fill() {
                true => wait.copy = later(wait.copy, link),
                false => wait.kernel = later(wait.kernel, link),
            }
            if !tables.is_kernel(source) {
                wait.kernel = later(wait.kernel, tables.wait_of(source).kernel);
            }
        }
        wait
    }

    #[inline]
    fn stream(&mut self, recording: RecordingId, work: &Work) -> usize {
        let following = &self.recordings[recording.0];
        let (process, gpu) = (following.process, following.gpu(work.device));
        let number = work.stream.number;
        *self.streams.entry((process, gpu, number)).or_insert_with(|| {
            let is_ordered = matches!(work.device.api, Api::Cuda | Api::Hip);
            self.tables.streams.push(StreamRow { process, gpu, number, is_ordered });
            self.last_works.push(Link::default());
            self.last_launch_times.push(0);
            self.tables.streams.len() - 1
        })
    }

    #[inline]
    fn work_type(&mut self, work: &Work) -> u32 {
        if self.shapes.len() == MAX_SHAPES {
            self.shapes.clear();
        }
        let args = work.args.shared.as_ref().map_or(0, |args| Arc::as_ptr(args).addr());
        let key =
            (Arc::as_ptr(&work.name).addr(), args, work.kind, Collective::is_among(&work.args));
        let shape = self.shapes.entry(key).or_insert_with(|| {
            let work_type = WorkType::of(work, &self.scope.communication);
            let index = *self.work_types.entry(work_type).or_insert_with_key(|new| {
                self.tables.work_types.push(new.clone());
                self.tables.work_types.len() as u32 - 1
            });
            Shape {
                work_type: index,
                _name_and_args: (work.name.clone(), work.args.shared.clone()),
            }
        });
        shape.work_type
    }
}

impl Recordings for Collector<'_> {
    fn open(&mut self, identity: Process) -> RecordingId {
        let process = *self.processes.entry(identity.pid).or_insert_with(|| {
            self.tables.processes.push(ProcessRow {
                identity,
                calls: Vec::new(),
                ranges: Vec::new(),
            });
            self.tables.processes.len() - 1
        });
        self.recordings.push(Following { process, ..Following::default() });
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        match fact {
            Fact::Device(device) => {
                self.recordings[recording.0].gpus.insert(device.id, device.machine_index);
                self.tables
                    .rated_clocks
                    .extend(device.rated_hertz().map(|it| (device.machine_index, it)));
            }
            Fact::ThreadName(id, name) | Fact::ThreadLabel(id, name) => {
                let thread = self.thread(recording, *id);
                self.open_ranges.name_thread(thread, name);
                self.tables.threads[thread].name = Some(name.clone());
            }
            _ => {}
        }
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let mut anchor = Anchor { time: item.time(), ..Anchor::default() };
        match item {
            Item::Mark { name, .. } if item.is_note() => {
                self.recordings[recording.0].has_ended |= name == notes::ENDED;
                return None;
            }
            Item::Call(call, links) => self.call(recording, call, &links),
            Item::Work(work, links) => anchor.id = self.work(recording, work, &links) as u64,
            // A range's copy over its work says nothing new, and so needs no end either.
            Item::RangeBegin { track, .. } if track.over.is_some() => return None,
            Item::RangeBegin { track, name, args, .. } => {
                let thread = self.thread(recording, track.thread);
                self.open_ranges.begin(
                    thread,
                    (name, anchor.time, args),
                    Some(track),
                    self.scope,
                    &mut self.tables,
                );
            }
            Item::RangeEnd { track, time, .. } => {
                let thread = self.thread(recording, track.thread);
                self.open_ranges.end(thread, track, time, &mut self.tables);
            }
            Item::Slice(slice) => {
                let is_range =
                    |name: &str| category::is_annotation(name) || category::is_operator(name);
                if let Place::Thread(id) = slice.place
                    && slice.category.as_deref().is_some_and(is_range)
                {
                    let thread = self.thread(recording, id);
                    self.open_ranges.begin(
                        thread,
                        (&slice.name, slice.time, &slice.args),
                        None,
                        self.scope,
                        &mut self.tables,
                    );
                }
            }
            Item::GraphPart { name, stack, .. } => {
                let site = self.tables.stacks.add(Some(stack));
                self.recordings[recording.0].graph_parts.insert(name.clone(), site);
            }
            Item::CounterSample(CounterSample { time, device, counter, value }) => {
                let gauges = self.tables.gauges.entry(self.recordings[recording.0].gpu(device));
                gauges.or_default().entry(counter).or_default().0.push((time, value));
                return None;
            }
            // Work finds its launch by its id, and has its own waits.
            Item::LateWork { .. } | Item::Resumed { .. } => {}
            Item::Mark { .. } | Item::Counter { .. } | Item::Memory { .. } => {}
        }
        anchor.time.widen(&mut self.tables.extent);
        Some(anchor)
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        let following = &mut self.recordings[recording.0];
        let launches = std::mem::take(&mut following.launches);
        // A recording that ended has had all its work, so a graph with none had none to run.
        if ending.is_none() && !following.has_ended {
            let calls = &mut self.tables.processes[following.process].calls;
            launches.graphs_in_flight().for_each(|index| calls[index].lacks_work = true);
        }
    }

    fn schedule(&mut self, event: Scheduling<'_>) {
        self.scheduler.push(event);
    }
}
