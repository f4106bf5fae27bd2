//! Fills the tables from the recordings that a reader hands on.

use super::framework::Framework;
use super::gpu_model::GpuModel;
use super::host_samples::join_backward_stacks;
use super::host_spans::{Function, FunctionCallRow, OverheadRow, classify_overhead};
use super::index::{Interner, OptionalIndex};
use super::job_ranks::{RankEvidence, correct_ranks};
use super::kinds::WorkType;
use super::memory::{MemoryRows, ProfileRow, RetryRow};
use super::native_frames::name_native_stacks;
use super::open_ranges::{RangeStart, SHORTEST_KEPT};
use super::python_samples::sample_python_calls;
use super::recording::{RecordingState, SharedTables};
use super::replay_log::find_sampled_graphs;
use super::rows::{CollectiveRecord, ProcessRow, Tables};
use super::schedule::SchedulerLog;
use super::snapshots::SnapshotRow;
use super::windows::Windows;
use crate::analysis::scope::Scope;
use crate::trace::activity::memory::REQUESTED_BYTES;
use crate::trace::activity::{
    CounterSample, Counts, Fact, Nanos, Place, Process, Scheduling, Slice, Symbols, Value,
    category, notes,
};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings};

/// Takes any number of recordings. Those with the same pid are windows of one process.
pub struct TableBuilder<'a> {
    shared: SharedTables<'a>,
    recordings: Vec<RecordingState>,
    /// The index of a pid here is the index of its process in the tables.
    pids: Interner<u32>,
    scheduler: SchedulerLog,
    symbols: Symbols,
    max_work_types: usize,
}

impl<'a> TableBuilder<'a> {
    pub fn new(scope: &'a Scope) -> Self {
        Self {
            shared: SharedTables::new(scope),
            recordings: Vec::new(),
            pids: Interner::default(),
            scheduler: SchedulerLog::default(),
            symbols: Symbols::default(),
            max_work_types: usize::MAX,
        }
    }

    /// Takes no more work once there are more types than `limit`, for a caller that will then
    /// refuse the tables.
    pub fn with_work_type_limit(self, limit: usize) -> Self {
        Self { max_work_types: limit, ..self }
    }

    pub fn finish(self) -> Tables {
        let mut tables = self.shared.tables;
        let mut recorded = vec![Vec::new(); tables.processes.len()];
        let mut replays = Vec::new();
        for mut recording in self.recordings {
            recording.finish(&mut tables);
            replays.extend(recording.replays.into_replays());
            if let Some(extent) = recording.extent {
                recorded[recording.process].push(extent);
                extent.widen(&mut tables.extent);
            }
        }
        sample_python_calls(&mut tables);
        for (process, intervals) in tables.processes.iter_mut().zip(recorded) {
            process.windows = Windows::new(intervals);
            process.ranges.sort_by_key(|range| (range.time.start, range.node));
            process.function_calls.sort_by_key(|call| call.time.start);
            process.overheads.sort_by_key(|overhead| overhead.time.start);
            process.samples.sort_by_key(|sample| sample.time.start);
            process.retries.sort_by_key(|retry| retry.time.start);
            process.memory.values_mut().for_each(MemoryRows::sort);
            let is_autograd = |thread: u32| tables.threads[thread as usize].is_autograd;
            join_backward_stacks(&mut process.samples, is_autograd, &mut tables.stacks);
        }
        put_windows_in_order(&mut tables);
        let evidence = Vec::from_iter(tables.processes.iter().map(RankEvidence::of_row));
        correct_ranks(tables.processes.iter_mut().map(|process| &mut process.identity), &evidence);
        name_native_stacks(&mut tables, &self.symbols);
        tables.framework = Framework::of(&tables.work_types, &tables.ranges, &tables.stacks);
        tables.kernel_kinds = tables.work_types.iter().map(WorkType::kernel_kind).collect();
        find_sampled_graphs(&mut tables, replays);
        let mut launches = vec![0; tables.stacks.ids().len()];
        for counted in tables.weigh(0..tables.works.len() as u32) {
            launches[counted.work.stack.index()] += counted.weight;
        }
        tables.stacks.find_umbrella(&launches);
        for series in tables.gpus.values_mut().flat_map(|gpu| gpu.counters.values_mut()) {
            series.0.sort_by_key(|&(time, _)| time);
        }
        let launchers = (0..).zip(&tables.threads).filter(|(_, thread)| thread.launches_kernels);
        let launchers = launchers.map(|(index, thread)| {
            (index, tables.processes[thread.process].identity.pid, thread.id)
        });
        tables.schedule = self.scheduler.finish(launchers);
        tables
    }
}

impl Recordings for TableBuilder<'_> {
    fn open(&mut self, identity: Process) -> RecordingId {
        let (process, is_new) = self.pids.insert_full(identity.pid);
        if is_new {
            self.shared.tables.processes.push(ProcessRow { identity, ..ProcessRow::default() });
        }
        self.recordings.push(RecordingState::new(process));
        RecordingId(self.recordings.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        let (recording, shared) = (&mut self.recordings[recording.0], &mut self.shared);
        match fact {
            Fact::Device(device) => {
                recording.gpu_numbers.insert(device.id, device.machine_index);
                let gpu = shared.tables.gpus.entry(device.machine_index).or_default();
                gpu.rated_hertz = device.rated_hertz().or(gpu.rated_hertz);
                if !device.properties.is_empty() || device.architecture.is_some() {
                    gpu.model = GpuModel::of(device);
                }
            }
            Fact::ThreadName(thread, name) | Fact::ThreadLabel(thread, name) => {
                recording.name_thread(*thread, name, shared);
            }
            Fact::JoinedMidRun(_) => {
                shared.tables.processes[recording.process].has_joined_mid_run = true;
            }
            Fact::StreamLabel(..)
            | Fact::Launcher(_)
            | Fact::WorkWasOnTracks
            | Fact::RowsWereQueues
            | Fact::Notice(_) => {}
        }
    }

    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let (recording, shared) = (&mut self.recordings[recording.0], &mut self.shared);
        let (time, is_program_activity) = (item.time(), item.is_program_activity());
        let mut anchor = Anchor { time, ..Anchor::default() };
        shared.tables.density.add(time.start);
        match item {
            Item::Call(call, links) => recording.add_call(call, &links, shared),
            Item::Work(..) if shared.tables.work_types.len() > self.max_work_types => return None,
            Item::Work(work, links) => {
                let index = recording.add_work(work, &links, shared);
                if let Some(node) = work.graph {
                    recording.replays.add(work, node, links.id.correlation, index as u32);
                }
                anchor.id = index as u64;
            }
            // The copy of a range that is drawn over its work says nothing new. Leaving its
            // beginning out means that its end does not come either.
            Item::RangeBegin { track, .. } if track.over.is_some() => return None,
            Item::RangeBegin { track, name, args, .. } => {
                let start = RangeStart { name, args, time, is_operator: false, track: Some(track) };
                recording.begin_range(track.thread, start, shared);
            }
            Item::RangeEnd { track, time, .. } => recording.end_range(track, time, shared),
            Item::Slice(slice) => add_slice(slice, recording, shared),
            Item::HostSample(sample) => recording.add_sample(sample, shared),
            Item::GraphPart { name, stack, .. } => {
                recording.graph_parts.insert(name.clone(), shared.tables.stacks.add(Some(stack)));
            }
            Item::CounterSample(CounterSample { time, device, counter, value }) => {
                let gpu = shared.tables.gpus.entry(recording.gpu_number(device)).or_default();
                gpu.counters.entry(counter).or_default().0.push((time, value));
            }
            Item::Mark { name, .. } => {
                recording.has_ended |= item.is_note() && name == notes::ENDED
            }
            // This only carries arrows, and work finds its launch by its id.
            Item::LateWork { .. } => {}
            Item::Resumed { thread, time, awaited } => {
                recording.note_awaited_work(thread, time, awaited, shared);
            }
            Item::Memory { time, device, counter, bytes } => {
                let series = recording.memory(device, shared).counters.entry(counter).or_default();
                series.0.push((time, bytes.max(0).cast_unsigned()));
            }
            Item::MemoryProfile(profile) => {
                let thread = profile.thread.map(|thread| recording.thread_row(thread, shared));
                let row = ProfileRow::new(profile, thread, &mut shared.tables.stacks);
                recording.memory(profile.device, shared).profiles.push(row);
            }
            Item::Snapshot(snapshot) => {
                let row = SnapshotRow::new(snapshot, &mut shared.tables.stacks);
                shared.tables.processes[recording.process].snapshots.push(row);
            }
            Item::Counter { .. } => {}
        }
        if !is_program_activity {
            return None;
        }
        time.widen(&mut recording.extent);
        Some(anchor)
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        let recording = &mut self.recordings[recording.0];
        recording.has_ended |= ending.is_some();
        recording.finish(&mut self.shared.tables);
    }

    fn schedule(&mut self, event: Scheduling<'_>) {
        if let Scheduling::SwitchedIn { time, .. } = event {
            self.shared.tables.density.add(time);
        }
        self.scheduler.push(event);
    }

    fn name_addresses(&mut self, symbols: &Symbols) {
        self.symbols.add_named(symbols);
    }
}

/// Other tools write annotations and operators as whole slices, where we write a begin and an end.
/// Slices also hold the calls of Python functions, an allocator's retries and the tracer's own
/// time.
fn add_slice(slice: &Slice, recording: &mut RecordingState, shared: &mut SharedTables<'_>) {
    let (time, process) = (slice.time, recording.process);
    if let Some(is_module_load) = classify_overhead(slice) {
        let tables = &mut shared.tables;
        let name = tables.overhead_names.insert_full(slice.name.clone()).0 as u32;
        tables.processes[process].overheads.push(OverheadRow { time, name, is_module_load });
        return;
    }
    let (&Place::Thread(thread), Some(kind)) = (&slice.place, slice.category.as_deref()) else {
        return;
    };
    let is_operator = category::is_operator(kind) || kind == category::MPI_CALL;
    if is_operator || category::is_annotation(kind) {
        let (name, args) = (&slice.name, &slice.args);
        let start = RangeStart { name, args, time, is_operator, track: None };
        recording.begin_range(thread, start, shared);
    } else if kind == category::ALLOCATOR_RETRY
        && let Some(&Value::Uint(bytes)) = slice.args.get(REQUESTED_BYTES)
    {
        let thread = recording.thread_row(thread, shared);
        shared.tables.processes[process].retries.push(RetryRow { time, thread, bytes });
    } else if matches!(kind, category::PYTHON_CALL | category::OS_CALL)
        && time.duration() >= SHORTEST_KEPT
    {
        let thread = recording.thread_row(thread, shared);
        let entry = shared.tables.functions.entry(slice.name.clone());
        let function = entry.index() as u32;
        entry.or_insert_with_key(|name| Function::new(name));
        let row = FunctionCallRow { time, function, thread };
        shared.tables.processes[process].function_calls.push(row);
    }
}

/// Sorts the calls and the collectives of each process whose windows were read out of order.
fn put_windows_in_order(tables: &mut Tables) {
    let Tables { processes, works, streams, .. } = tables;
    // For each process whose calls moved, this maps a call's old index to its new one.
    let mut moved = vec![Vec::new(); processes.len()];
    for (process, new_indexes) in processes.iter_mut().zip(&mut moved) {
        let ProcessRow { windows, calls, collectives, .. } = process;
        if !windows.has_pauses() {
            continue;
        }
        let mut order = Vec::from_iter(0..calls.len());
        order.sort_by_key(|&index| windows.index_at(calls[index].time.start));
        *calls = order.iter().map(|&index| calls[index]).collect();
        *new_indexes = vec![0; order.len()];
        for (new, old) in (0..).zip(order) {
            new_indexes[old] = new;
        }
        for row in collectives.iter_mut() {
            if let CollectiveRecord::Launch(call) = &mut row.record {
                *call = new_indexes[*call as usize];
            }
        }
        collectives.sort_by_key(|row| match row.record {
            CollectiveRecord::Kernel(work) => windows.index_at(works[work as usize].time.start),
            CollectiveRecord::Launch(call) => windows.index_at(calls[call as usize].time.start),
        });
    }
    if moved.iter().all(Vec::is_empty) {
        return;
    }
    for work in works {
        let new_indexes = &moved[streams[work.stream as usize].process];
        if let Some(&new) = work.launch.get().and_then(|old| new_indexes.get(old)) {
            work.launch = OptionalIndex::new(new as usize);
        }
    }
}
