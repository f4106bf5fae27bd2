//! Turns the calls, work and ranges of one recording into rows.
//!
//! All that depends on the order of events is kept here, for each recording by itself. So the
//! windows of one process may be read in any order.

use rustc_hash::FxHashMap;

use super::call_tree::StackId;
use super::collective_parts::PartJoiner;
use super::collectives::CollectiveInterner;
use super::host_samples::SampleRow;
use super::index::{Interner, OptionalIndex};
use super::kinds::CallType;
use super::launches::{LaunchContext, PendingLaunches};
use super::memory::MemoryRows;
use super::open_ranges::{OpenRanges, OperatorCall, RangeStart};
use super::range_names::plain_name;
use super::range_tree::RangeNode;
use super::replay_log::ReplayLog;
use super::rows::{
    CallRow, CollectiveRecord, CollectiveRow, OperatorWorkRow, StreamRow, Tables, ThreadRow,
    UNKNOWN_BYTES, WaitRow, WorkRow,
};
use super::work_types::WorkTypeCache;
use crate::analysis::scope::Scope;
use crate::trace::activity::{
    AFTER_MEMORY_OPERATION, Api, Call, DeviceId, HostSample, Interval, Name, Nanos, Role, ThreadId,
    Work, WorkKind, operator,
};
use crate::trace::correlate::{Anchor, CallLinks, RangeTrack, WorkId, WorkLinks};

/// The tables that all recordings write to, with the lookups that keep their rows unique.
pub struct SharedTables<'a> {
    pub scope: &'a Scope,
    pub tables: Tables,
    /// In these three, the index of a key is the index of its row in the tables.
    thread_keys: Interner<(usize, ThreadId)>,
    stream_keys: Interner<(usize, u32, u64)>,
    call_type_keys: Interner<(Name, Role)>,
    work_types: WorkTypeCache,
    collectives: CollectiveInterner,
}

/// What has to be remembered while one recording is read.
#[derive(Default)]
pub struct RecordingState {
    /// The index of the recorded process in the tables.
    pub process: usize,
    /// This runs from the recording's first event to its last.
    pub extent: Option<Interval>,
    /// This is true once the recording has said that it ended.
    pub has_ended: bool,
    /// This maps each of the process's GPUs to its number among all inputs.
    pub gpu_numbers: FxHashMap<DeviceId, u32>,
    /// This has the stack under which each named part of a graph was captured.
    pub graph_parts: FxHashMap<Name, StackId>,
    pub replays: ReplayLog,
    threads: FxHashMap<ThreadId, ThreadProgress>,
    /// The key is the GPU's number and the stream's.
    streams: FxHashMap<(u32, u64), StreamProgress>,
    open_ranges: OpenRanges,
    launches: PendingLaunches,
    collective_parts: PartJoiner,
    /// This work had no launch when it came. Each entry has the work's index in the tables.
    works_without_launch: Vec<(WorkId, usize)>,
    /// When a stream was last told to wait for an event that the trace has no record of.
    last_unknown_wait: Option<Nanos>,
    open_captures: u32,
}

struct ThreadProgress {
    /// The thread's index in the tables.
    row: usize,
    /// The thread's number in `open_ranges`.
    ranges: usize,
    /// The thread's latest call that lies inside no other.
    outer_call: OptionalIndex,
}

struct StreamProgress {
    /// The stream's index in the tables.
    row: usize,
    last_work: OptionalIndex,
    /// This is the time of the latest launch, even if its work came out of turn.
    last_launch_time: Nanos,
}

impl<'a> SharedTables<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Self {
            scope,
            tables: Tables::default(),
            thread_keys: Interner::default(),
            stream_keys: Interner::default(),
            call_type_keys: Interner::default(),
            work_types: WorkTypeCache::default(),
            collectives: CollectiveInterner::default(),
        }
    }

    fn thread_row(&mut self, process: usize, id: ThreadId) -> usize {
        let (index, is_new) = self.thread_keys.insert_full((process, id));
        if is_new {
            self.tables.threads.push(ThreadRow {
                process,
                id,
                name: None,
                launches_kernels: false,
                is_main: id.0 == self.tables.processes[process].identity.pid,
                is_autograd: false,
            });
        }
        index
    }

    fn stream_row(&mut self, process: usize, gpu: u32, work: &Work) -> usize {
        let number = work.stream.number;
        let (index, is_new) = self.stream_keys.insert_full((process, gpu, number));
        if is_new {
            let is_ordered = matches!(work.device.api, Api::Cuda | Api::Hip);
            self.tables.streams.push(StreamRow { process, gpu, number, is_ordered });
        }
        index
    }

    #[inline]
    fn call_type(&mut self, call: &Call) -> u32 {
        let (index, is_new) = self.call_type_keys.insert_full((call.name.clone(), call.role));
        if is_new {
            self.tables.call_types.push(CallType::new(call.name.clone(), call.role));
        }
        index as u32
    }
}

impl RecordingState {
    pub fn new(process: usize) -> Self {
        Self { process, ..Self::default() }
    }

    #[inline]
    pub fn gpu_number(&self, device: DeviceId) -> u32 {
        self.gpu_numbers.get(&device).copied().unwrap_or(device.ordinal)
    }

    /// Returns the rows about the process's memory on `device`.
    pub fn memory<'t>(
        &self,
        device: DeviceId,
        shared: &'t mut SharedTables<'_>,
    ) -> &'t mut MemoryRows {
        shared.tables.processes[self.process].memory.entry(self.gpu_number(device)).or_default()
    }

    #[inline]
    fn thread(&mut self, id: ThreadId, shared: &mut SharedTables<'_>) -> &mut ThreadProgress {
        self.threads.entry(id).or_insert_with(|| {
            let row = shared.thread_row(self.process, id);
            let ranges = self.open_ranges.add_thread(row);
            ThreadProgress { row, ranges, outer_call: OptionalIndex::NONE }
        })
    }

    /// Returns a thread's index in the tables.
    pub fn thread_row(&mut self, id: ThreadId, shared: &mut SharedTables<'_>) -> u32 {
        self.thread(id, shared).row as u32
    }

    pub fn name_thread(&mut self, id: ThreadId, name: &Name, shared: &mut SharedTables<'_>) {
        let &mut ThreadProgress { row, ranges, .. } = self.thread(id, shared);
        self.open_ranges.name_thread(ranges, name);
        shared.tables.threads[row].name = Some(name.clone());
    }

    pub fn begin_range(
        &mut self,
        thread: ThreadId,
        start: RangeStart<'_>,
        shared: &mut SharedTables<'_>,
    ) {
        let thread = self.thread(thread, shared).ranges;
        self.open_ranges.begin(thread, start, shared.scope, &mut shared.tables);
    }

    pub fn end_range(&mut self, track: &RangeTrack, time: Nanos, shared: &mut SharedTables<'_>) {
        let thread = self.thread(track.thread, shared).ranges;
        self.open_ranges.end(thread, track, time, &mut shared.tables);
    }

    pub fn add_sample(&mut self, sample: &HostSample, shared: &mut SharedTables<'_>) {
        let HostSample { thread, time, ref stack, ref status } = *sample;
        let system_call = status.system_call.clone();
        let row = SampleRow {
            time,
            system_call: system_call
                .map(|call| shared.tables.system_calls.insert_full(call).0 as u32),
            thread: self.thread_row(thread, shared),
            stack: shared.tables.stacks.add(stack.as_ref()),
            state: status.state,
            obstacle: status.obstacle(),
            gil_holder: status.gil_holder.map(|holder| self.thread_row(holder, shared)),
            is_throttled: status.is_throttled,
            is_traced_call: false,
        };
        shared.tables.processes[self.process].samples.push(row);
    }

    #[inline]
    pub fn add_call(&mut self, call: &Call, links: &CallLinks, shared: &mut SharedTables<'_>) {
        let process = self.process;
        let thread = self.thread(call.thread, shared);
        let calls = &shared.tables.processes[process].calls;
        let index = calls.len();
        let is_nested = thread.outer_call.get().is_some_and(|outer| {
            call.time.start < calls[outer].time.end && call.time.end <= calls[outer].time.end
        });
        let outer_call = if is_nested { thread.outer_call } else { OptionalIndex::NONE };
        if !is_nested {
            thread.outer_call = OptionalIndex::new(index);
        }
        let (thread_row, thread_ranges) = (thread.row, thread.ranges);
        let range = self.open_ranges.current(thread_ranges, call.time.start, &mut shared.tables);

        if !is_nested {
            self.follow_captures_and_waits(call, links);
        }
        if let Some(last_work) = links.launched {
            self.open_ranges.note_launch(thread_ranges);
            let launch = LaunchContext {
                call: OptionalIndex::new(index),
                outer_call,
                operator: self.current_operator(thread_ranges, &mut shared.tables),
                last_unknown_wait: self.last_unknown_wait,
            };
            self.launches.add(launch, last_work, call.role);
        }
        let row = CallRow {
            time: call.time,
            call_type: shared.call_type(call),
            thread: thread_row as u32,
            range,
            stack: shared.tables.stacks.add(call.stack.as_ref()),
            work: OptionalIndex::NONE,
            is_nested,
            // This holds until its work comes. A launch into a graph's capture has no work. Any
            // thread may make one, and converted files do not say which launches were captured.
            lacks_work: call.role == Role::LaunchKernel
                && links.launched.is_some()
                && links.untimed == 0
                && !is_nested
                && self.open_captures == 0,
        };
        if let Some(awaited) = links.awaited {
            self.note_awaited_work(call.thread, call.time.end, awaited, shared);
        }
        let process = &mut shared.tables.processes[process];
        process.calls.push(row);
        if let Some(collective) = shared.collectives.intern_launch(call) {
            let record = CollectiveRecord::Launch(index as u32);
            process.collectives.push(CollectiveRow { record, collective });
        }
    }

    /// Notes that the call of `thread` that ended at `end` had waited for some work.
    pub fn note_awaited_work(
        &mut self,
        thread: ThreadId,
        end: Nanos,
        awaited: Anchor,
        shared: &mut SharedTables<'_>,
    ) {
        let thread = self.thread_row(thread, shared);
        let stream = shared.tables.works[awaited.id as usize].stream;
        shared.tables.processes[self.process].awaited_streams.insert((thread, end), stream);
    }

    #[inline]
    fn follow_captures_and_waits(&mut self, call: &Call, links: &CallLinks) {
        let has_succeeded = call.status == 0;
        match call.role {
            Role::BeginCapture if has_succeeded => self.open_captures += 1,
            // A capture is over even if ending it fails.
            Role::EndCapture => self.open_captures = self.open_captures.saturating_sub(1),
            Role::StreamWaitEvent | Role::ContextWaitEvent
                if has_succeeded && links.waits_on.is_none() =>
            {
                self.last_unknown_wait = Some(call.time.start);
            }
            _ => {}
        }
    }

    /// Returns the operator that `thread` is in, with the index of that operator's inputs.
    #[inline]
    fn current_operator(&self, thread: usize, tables: &mut Tables) -> Option<(OperatorCall, u32)> {
        let (call, inputs) = self.open_ranges.operator(thread)?;
        Some((*call, tables.operator_inputs.insert_full(inputs.clone()).0 as u32))
    }

    /// Returns the index of the new row.
    #[inline]
    pub fn add_work(
        &mut self,
        work: &Work,
        links: &WorkLinks<'_>,
        shared: &mut SharedTables<'_>,
    ) -> usize {
        let (process, gpu) = (self.process, self.gpu_number(work.device));
        let stream = self.streams.entry((gpu, work.stream.number)).or_insert_with(|| {
            let row = shared.stream_row(process, gpu, work);
            StreamProgress { row, last_work: OptionalIndex::NONE, last_launch_time: 0 }
        });
        let SharedTables { scope, tables, work_types, collectives, .. } = shared;
        let index = tables.works.len();
        let launch = self.launches.launch_of(links);
        let call = link_launch_to_work(tables, process, launch, index, work.kind);
        if call.is_none() {
            self.works_without_launch.push((links.id, index));
        }
        let captured = links.captured_at.and_then(|part| self.graph_parts.get(part).copied());
        let (work_type, blocks) =
            work_types.type_and_blocks(work, &scope.communication, &mut tables.work_types);
        let mut row = WorkRow {
            time: work.time,
            bytes: work.bytes.unwrap_or(UNKNOWN_BYTES),
            work_type,
            blocks,
            stream: stream.row as u32,
            range: range_of(tables, work, links, call.map_or(RangeNode::ROOT, |call| call.range)),
            stack: captured.or(call.map(|call| call.stack)).unwrap_or(StackId::ROOT),
            launch: launch.call,
            previous: OptionalIndex::NONE,
            wait: OptionalIndex::NONE,
        };

        // Work that has a launch, but does not come with it, is late and out of turn.
        if links.with_launch || call.is_none() {
            row.previous = std::mem::replace(&mut stream.last_work, OptionalIndex::new(index));
        }
        // A wait for an unknown event names no stream, so it counts for the next launch on each.
        let launch_time = call.map_or(0, |call| call.time.start);
        let since_last_launch =
            std::mem::replace(&mut stream.last_launch_time, launch_time)..launch_time;
        let mut wait = wait_of(tables, &row, links.awaited);
        wait.has_unknown_source |=
            launch.last_unknown_wait.is_some_and(|time| since_last_launch.contains(&time));
        wait.has_memory_operation |=
            work.args.own.iter().any(|arg| *arg.name == *AFTER_MEMORY_OPERATION);
        if wait != WaitRow::default() {
            row.wait = OptionalIndex::new(tables.waits.len());
            tables.waits.push(wait);
        }

        self.link_operator_to_work(tables, launch, index, row.range);
        if tables.type_of(&row).is_communication {
            self.collective_parts.add_to_tables(work, &row, process, tables, collectives);
        }
        tables.works_with_source_line += usize::from(links.source_line.is_some());
        tables.works.push(row);
        index
    }

    /// Counts some work for the operator that launched it, unless the work lies in another range.
    #[inline]
    fn link_operator_to_work(
        &mut self,
        tables: &mut Tables,
        launch: LaunchContext,
        work: usize,
        range: RangeNode,
    ) {
        if let Some((operator, inputs)) = launch.operator
            && operator.node == range
        {
            let is_first = self.open_ranges.note_work(operator);
            tables.operator_works.push(OperatorWorkRow { work: work as u32, inputs, is_first });
        }
    }

    /// Closes the recording's open ranges, and frees what was kept to read it.
    pub fn finish(&mut self, tables: &mut Tables) {
        self.link_work_that_came_before_its_launch(tables);
        let Self { process, extent, has_ended, replays, open_ranges, launches, .. } =
            std::mem::take(self);
        (self.process, self.extent, self.replays) = (process, extent, replays);
        open_ranges.finish(extent.unwrap_or_default().end, tables);
        // A recording that ended has had all its work, so a graph with none had none to run.
        if !has_ended {
            for call in launches.graphs_in_flight() {
                tables.processes[process].calls[call].lacks_work = true;
            }
        }
    }

    /// A call is written when it returns. So if its thread loses its CPU inside the call, the work
    /// may be written first.
    fn link_work_that_came_before_its_launch(&mut self, tables: &mut Tables) {
        for (id, index) in std::mem::take(&mut self.works_without_launch) {
            let kind = tables.type_of(&tables.works[index]).kind;
            let launch = self.launches.launch_of(&WorkLinks::new(id));
            let Some(call) = link_launch_to_work(tables, self.process, launch, index, kind) else {
                continue;
            };
            let row = &mut tables.works[index];
            row.launch = launch.call;
            if row.range == RangeNode::ROOT {
                row.range = call.range;
            }
            if row.stack == StackId::ROOT {
                row.stack = call.stack;
            }
            let range = row.range;
            self.link_operator_to_work(tables, launch, index, range);
        }
    }
}

/// Notes on a launch that it has work, and returns the launch.
#[inline]
fn link_launch_to_work(
    tables: &mut Tables,
    process: usize,
    launch: LaunchContext,
    work: usize,
    kind: WorkKind,
) -> Option<CallRow> {
    let calls = &mut tables.processes[process].calls;
    let call = &mut calls[launch.call.get()?];
    if call.work == OptionalIndex::NONE {
        (call.work, call.lacks_work) = (OptionalIndex::new(work), false);
    }
    let call = *call;
    tables.threads[call.thread as usize].launches_kernels |= kind == WorkKind::Kernel;
    if let Some(outer) = launch.outer_call.get() {
        calls[outer].lacks_work = false;
    }
    Some(call)
}

/// Most work lies in the range around its launch. A graph's node lies in the range that it was
/// captured in, inside the range around its replay. XLA's work has a scope of its own likewise.
#[inline]
fn range_of(
    tables: &mut Tables,
    work: &Work,
    links: &WorkLinks<'_>,
    around_launch: RangeNode,
) -> RangeNode {
    if let Some(scopes) = operator::proton_scopes(&work.args) {
        return scopes.fold(around_launch, |outer, scope| tables.ranges.child(outer, scope));
    }
    let has_own_range = work.graph.is_some() || operator::xla_scope(&work.args).is_some();
    let ranges = &mut tables.ranges;
    match links.range {
        Some(own) if has_own_range || around_launch == RangeNode::ROOT => {
            let is_open =
                ranges.ancestry(around_launch).any(|node| **ranges.name(node) == *plain_name(own));
            if is_open { around_launch } else { ranges.child(around_launch, own) }
        }
        _ => around_launch,
    }
}

/// Returns what `work` waited for. A copy or a fill passes its own waits on to what follows it.
#[inline]
fn wait_of(tables: &Tables, work: &WorkRow, awaited: &[Anchor]) -> WaitRow {
    let later = |one: OptionalIndex, other: OptionalIndex| {
        let end = |index| tables.work_at(index).map(|work| work.time.end);
        if end(other) > end(one) { other } else { one }
    };
    let mut wait = match tables.work_at(work.previous) {
        Some(previous) if !tables.is_kernel(previous) => tables.wait_of(previous),
        _ => WaitRow::default(),
    };
    for anchor in awaited {
        let (index, source) =
            (OptionalIndex::new(anchor.id as usize), &tables.works[anchor.id as usize]);
        if tables.type_of(source).is_copy_or_fill() {
            wait.copy = later(wait.copy, index);
        } else {
            wait.kernel = later(wait.kernel, index);
        }
        if !tables.is_kernel(source) {
            wait.kernel = later(wait.kernel, tables.wait_of(source).kernel);
        }
    }
    wait
}
