//! The tables and their rows. Rows refer to each other by index.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::call_tree::{CallTree, StackId};
use super::collectives::InternedCollective;
use super::counter_series::CounterSeries;
use super::event_density::EventDensity;
use super::framework::Framework;
use super::gpu_model::GpuModel;
use super::host_samples::SampleRow;
use super::host_spans::{FunctionCallRow, Functions, OverheadRow};
use super::index::{Interner, OptionalIndex};
use super::kernel_classes::{KernelClass, KernelKind};
use super::kinds::{CallType, WorkType};
use super::meanings::{Meaning, Meanings};
use super::memory::{MemoryRows, RetryRow};
use super::operator_inputs::OperatorInputs;
use super::range_tree::{RangeNode, RangeTree};
use super::schedule::Schedule;
use super::snapshots::SnapshotRow;
use super::windows::Windows;
use crate::trace::activity::{
    GpuCounter, GpuIdentity, Interval, Name, Nanos, Numbers, Process, ThreadId, WorkKind,
};

/// All that the analysis knows about a group of inputs.
#[derive(Default)]
pub struct Tables {
    pub processes: Vec<ProcessRow>,
    pub threads: Vec<ThreadRow>,
    pub streams: Vec<StreamRow>,
    /// The work of each recording is in the order of its launches.
    pub works: Vec<WorkRow>,
    pub waits: Vec<WaitRow>,
    /// These four are empty unless a graph has both sampled replays and whole ones.
    pub sampled_graphs: Vec<SampledGraphRow>,
    pub replays: Vec<ReplayRow>,
    pub stand_ins: Vec<StandInRow>,
    /// For each work, this has the index of its replay.
    pub replay_of_work: Vec<OptionalIndex>,
    pub work_types: Interner<WorkType>,
    /// This has what the name of each type of work says.
    pub kernel_kinds: Vec<KernelKind>,
    pub call_types: Vec<CallType>,
    pub ranges: RangeTree,
    pub stacks: CallTree,
    pub functions: Functions,
    pub overhead_names: Interner<Name>,
    pub system_calls: Interner<Name>,
    pub framework: Framework,
    pub operator_inputs: Interner<OperatorInputs>,
    pub operator_works: Vec<OperatorWorkRow>,
    /// This is true if any work communicates.
    pub has_communication: bool,
    /// When each collective on the copy engines ended, by the stream and the start of its first copy.
    pub copy_collective_ends: FxHashMap<(u32, Nanos), Nanos>,
    pub schedule: Schedule,
    /// The key is the GPU's number.
    pub gpus: BTreeMap<u32, GpuCounters>,
    /// This runs from the first event to the last.
    pub extent: Option<Interval>,
    pub density: EventDensity,
    /// This many of the works say their own source line in the trace.
    pub works_with_source_line: usize,
}

/// One process, over all the windows in which it was recorded.
#[derive(Default)]
pub struct ProcessRow {
    pub identity: Process,
    pub windows: Windows,
    /// The calls are in order of their starts, and so are the next four lists.
    pub calls: Vec<CallRow>,
    pub ranges: Vec<RangeRow>,
    pub function_calls: Vec<FunctionCallRow>,
    pub overheads: Vec<OverheadRow>,
    pub samples: Vec<SampleRow>,
    /// This has the stream of the work that a call waited for, where the trace has an arrow for
    /// that. The key is the call's thread and its end.
    pub awaited_streams: FxHashMap<(u32, Nanos), u32>,
    /// The collectives are in the order of their launches.
    pub collectives: Vec<CollectiveRow>,
    /// This is true if any range is a collective on the host, such as `gloo:all_reduce`.
    pub has_host_collectives: bool,
    /// The key is the GPU's number.
    pub memory: BTreeMap<u32, MemoryRows>,
    /// The retries are in order of their starts.
    pub retries: Vec<RetryRow>,
    pub snapshots: Vec<SnapshotRow>,
    /// This is true if the process was running before it was recorded.
    pub has_joined_mid_run: bool,
}

/// A thread of a traced process.
pub struct ThreadRow {
    pub process: usize,
    pub id: ThreadId,
    pub name: Option<Name>,
    pub launches_kernels: bool,
    /// This is true for the thread with which the process began.
    pub is_main: bool,
    /// This is true for a thread on which PyTorch runs backward passes for other threads.
    pub is_autograd: bool,
}

/// A stream on which one process ran work on one GPU.
pub struct StreamRow {
    pub process: usize,
    pub gpu: u32,
    pub number: u64,
    /// This is true if the vendor runs the work of one stream strictly in order.
    pub is_ordered: bool,
}

/// What is known about a GPU itself, whoever's work it runs.
#[derive(Default)]
pub struct GpuCounters {
    pub rated_hertz: Option<f64>,
    pub model: GpuModel,
    pub counters: BTreeMap<GpuCounter, CounterSeries>,
}

/// One kernel, copy or fill.
#[derive(Clone, Copy)]
pub struct WorkRow {
    pub time: Interval,
    /// This is [`UNKNOWN_BYTES`] if the trace gives no size, as for most kernels.
    pub bytes: u64,
    pub work_type: u32,
    /// The size of a kernel's grid. It is 0 if the trace does not give it.
    pub blocks: u32,
    pub stream: u32,
    pub range: RangeNode,
    /// A graph's node has the stack under which it was captured. Other work has its launch's.
    pub stack: StackId,
    /// This is an index among the calls of the work's own process.
    pub launch: OptionalIndex,
    /// The work that was launched just before this on the same stream.
    pub previous: OptionalIndex,
    pub wait: OptionalIndex,
}

/// An `Option` would add eight bytes to every row.
pub const UNKNOWN_BYTES: u64 = u64::MAX;

impl WorkRow {
    /// Returns whether this copy is large enough to cost more than the wait for it does. Where the
    /// trace gives no size, the time that it took decides.
    pub fn is_large(&self) -> bool {
        if self.bytes == UNKNOWN_BYTES {
            self.time.duration() >= 20_000
        } else {
            self.bytes >= 128 << 10
        }
    }
}

/// A graph of one process, of which only some replays were recorded node by node.
pub struct SampledGraphRow {
    /// The index of one of its stand-ins.
    pub stand_in: u32,
    /// The median lengths of the calls that launched its two kinds of replay.
    pub whole_launch: Nanos,
    pub sampled_launch: Nanos,
}

/// One replay of a sampled graph.
pub struct ReplayRow {
    /// This is an index among the sampled graphs.
    pub graph: u32,
    pub first_work: u32,
    /// This is the replay as one kernel, even if it was sampled.
    pub whole: WorkRow,
    /// This has what the ranges and the stacks of its nodes mean, or those of its stand-in's.
    pub meanings: Meanings,
    /// Only a replay that was not sampled has this.
    pub stand_in: OptionalIndex,
    /// CUPTI also records the replay after a sample, whose nodes are then left out of the trace.
    /// This is true for such a replay if its launch shows that.
    pub is_decoy: bool,
}

impl ReplayRow {
    /// Returns whether the replay bore the cost of recording its nodes.
    pub fn is_slowed(&self) -> bool {
        self.is_sampled() || self.is_decoy
    }

    pub fn is_sampled(&self) -> bool {
        self.stand_in == OptionalIndex::NONE
    }
}

/// A sampled replay, as it stands in for the nearby replays that were launched from one place.
pub struct StandInRow {
    pub graph: u32,
    /// The sample ran in this time, and its nodes keep their own times.
    pub time: Interval,
    /// These are in order of start. Each is the index of a node, and a copy of it that has the range
    /// and the stack of that place.
    pub nodes: Vec<(u32, WorkRow)>,
}

/// Work whose innermost range is an operator with known inputs.
pub struct OperatorWorkRow {
    pub work: u32,
    pub inputs: u32,
    /// This is true for the first work of each call of the operator, so that calls can be counted.
    pub is_first: bool,
}

/// One collective of one process.
pub struct CollectiveRow {
    pub record: CollectiveRecord,
    pub collective: InternedCollective,
}

/// The row that describes a collective, by its index.
#[derive(Clone, Copy)]
pub enum CollectiveRecord {
    /// For a collective of several kernels or copies, this is the first.
    Kernel(u32),
    /// The kernel had not ended when its launch was written, and may never have.
    Launch(u32),
}

/// What some work waited for on other streams, directly or through the copies and fills before it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct WaitRow {
    /// Among the kernels that it waited for, this one ended last.
    pub kernel: OptionalIndex,
    /// Among the copies and fills that it waited for, this one ended last.
    pub copy: OptionalIndex,
    /// This is true if it also waited for an event whose record is not in the trace.
    pub has_unknown_source: bool,
    /// This is true if a memory operation, such as a wait for a value, came before it on its stream.
    pub has_memory_operation: bool,
}

/// One call into a GPU's runtime or driver.
#[derive(Clone, Copy)]
pub struct CallRow {
    pub time: Interval,
    pub call_type: u32,
    pub thread: u32,
    pub range: RangeNode,
    pub stack: StackId,
    /// The first work that the call launched.
    pub work: OptionalIndex,
    /// This is true for a call inside another, as when a runtime calls its driver.
    pub is_nested: bool,
    /// This is true if the call should have reached a GPU, and nothing shows that it did.
    pub lacks_work: bool,
}

/// One opening of a range. Those of operators are kept only if they are long, or if a flag names
/// them.
#[derive(Clone, Copy)]
pub struct RangeRow {
    pub time: Interval,
    pub node: RangeNode,
    pub thread: u32,
    pub has_ended: bool,
    /// This is true if the program opened the range, and not an operator or a library.
    pub is_annotation: bool,
    /// This is true if the program gave the range a step's number.
    pub is_numbered_step: bool,
    /// This is true if `--step` names the range.
    pub is_chosen_step: bool,
    /// This is true if `--range` names the range.
    pub is_chosen_range: bool,
}

impl Tables {
    #[inline]
    pub fn type_of(&self, work: &WorkRow) -> &WorkType {
        &self.work_types[work.work_type as usize]
    }

    #[inline]
    pub fn is_kernel(&self, work: &WorkRow) -> bool {
        self.type_of(work).kind == WorkKind::Kernel
    }

    /// Returns for how long `work` communicates. The first copy of a collective stands for all of that,
    /// including the waits for other ranks between its copies.
    pub fn communication_time(&self, work: &WorkRow) -> Interval {
        let end = self.copy_collective_ends.get(&(work.stream, work.time.start));
        Interval::new(work.time.start, end.map_or(work.time.end, |&end| end.max(work.time.end)))
    }

    #[inline]
    pub fn kind_of(&self, work: &WorkRow) -> KernelKind {
        self.kernel_kinds[work.work_type as usize]
    }

    /// Returns what a kernel does, by its name and by the operator that launched it.
    #[inline]
    pub fn class_of(&self, work: &WorkRow) -> KernelClass {
        let purpose = if self.meanings_of(work).has(Meaning::Optimizer) {
            Some(KernelClass::Optimizer)
        } else {
            self.ranges.purpose(work.range).or_else(|| self.stacks.purpose(work.stack))
        };
        self.kind_of(work).class.used_for(purpose)
    }

    #[inline]
    pub fn stream_of(&self, work: &WorkRow) -> &StreamRow {
        &self.streams[work.stream as usize]
    }

    #[inline]
    pub fn launch_of(&self, work: &WorkRow) -> Option<&CallRow> {
        Some(&self.processes[self.stream_of(work).process].calls[work.launch.get()?])
    }

    /// Returns when the host asked for `work`, or the work's own start if its launch is missing.
    #[inline]
    pub fn launch_time(&self, work: &WorkRow) -> Nanos {
        self.launch_of(work).map_or(work.time.start, |launch| launch.time.start)
    }

    #[inline]
    pub fn wait_of(&self, work: &WorkRow) -> WaitRow {
        work.wait.get().map_or_else(WaitRow::default, |index| self.waits[index])
    }

    #[inline]
    pub fn work_at(&self, index: OptionalIndex) -> Option<&WorkRow> {
        Some(&self.works[index.get()?])
    }

    #[inline]
    pub fn call_type_of(&self, call: &CallRow) -> &CallType {
        &self.call_types[call.call_type as usize]
    }

    #[inline]
    pub fn thread_of(&self, call: &CallRow) -> &ThreadRow {
        &self.threads[call.thread as usize]
    }

    /// Returns what the ranges and the stack around the launch of `work` mean.
    #[inline]
    pub fn meanings_of(&self, work: &WorkRow) -> Meanings {
        self.ranges.meanings(work.range) | self.stacks.meanings(work.stack)
    }

    /// Gives new numbers to any pids and GPUs that `numbers` has already given to other tables.
    /// Groups of inputs are read side by side, so each begins with numbers of its own.
    pub fn renumber(&mut self, numbers: &mut Numbers) {
        numbers.next_input();
        for process in &mut self.processes {
            if !process.identity.is_placeholder() {
                process.identity.pid = numbers.numbered_task(process.identity.pid);
            }
        }
        let with_memory = self.processes.iter().flat_map(|process| process.memory.keys().copied());
        let used = BTreeSet::from_iter(self.streams.iter().map(|it| it.gpu).chain(with_memory));
        let new = BTreeMap::from_iter(
            used.into_iter().map(|gpu| (gpu, numbers.gpu(gpu, GpuIdentity::default()))),
        );
        for stream in &mut self.streams {
            stream.gpu = new[&stream.gpu];
        }
        for process in &mut self.processes {
            let memory = std::mem::take(&mut process.memory).into_iter();
            process.memory = memory.map(|(gpu, rows)| (new[&gpu], rows)).collect();
        }
        let gpus = std::mem::take(&mut self.gpus).into_iter();
        self.gpus = gpus.filter_map(|(gpu, row)| Some((*new.get(&gpu)?, row))).collect();
    }
}
