//! A whole trace in memory, with only what the analysis needs: about 100 bytes a kernel.
//! Rows refer to each other by index.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::ranks::Noted;
use crate::analysis::tables::call_tree::{CallTree, Site};
use crate::analysis::tables::kinds::{CallType, WorkType};
use crate::analysis::tables::range_tree::{Node, RangeTree};
use crate::analysis::tables::schedule::Schedule;
use crate::analysis::timeline::counters::Series;
use crate::analysis::totals::shapes::Inputs;
use crate::trace::activity::{
    GpuCounter, Interval, Name, Nanos, Numbers, Process, ThreadId, WorkKind,
};

/// An index that may be absent, in four bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link(u32);

impl Link {
    pub fn to(index: usize) -> Self {
        Self(index as u32 + 1)
    }

    #[inline]
    pub fn get(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }
}

#[derive(Default)]
pub struct Tables {
    pub processes: Vec<ProcessRow>,
    pub threads: Vec<ThreadRow>,
    pub streams: Vec<StreamRow>,
    /// In the order of their launches.
    pub works: Vec<WorkRow>,
    pub waits: Vec<WaitRow>,
    pub work_types: Vec<WorkType>,
    pub call_types: Vec<CallType>,
    pub ranges: RangeTree,
    pub stacks: CallTree,
    pub inputs: Vec<Inputs>,
    pub operator_works: Vec<OperatorWork>,
    /// In the order of their launches.
    pub collectives: Vec<(Communicating, Noted)>,
    pub schedule: Schedule,
    /// Both by the GPU's number.
    pub gauges: BTreeMap<u32, BTreeMap<GpuCounter, Series>>,
    pub rated_clocks: BTreeMap<u32, f64>,
    /// From the first record to the last.
    pub extent: Option<Interval>,
}

pub struct ProcessRow {
    pub identity: Process,
    /// Both in order of start.
    pub calls: Vec<CallRow>,
    pub ranges: Vec<RangeRow>,
}

pub struct ThreadRow {
    pub process: usize,
    pub id: ThreadId,
    pub name: Option<Name>,
    pub launches_kernels: bool,
}

pub struct StreamRow {
    pub process: usize,
    pub gpu: u32,
    pub number: u64,
    /// Whether its vendor runs one stream's work strictly in order.
    pub is_ordered: bool,
}

#[derive(Clone, Copy)]
pub struct WorkRow {
    pub time: Interval,
    /// `UNKNOWN_BYTES` for a kernel, and where the source does not say.
    pub bytes: u64,
    pub work_type: u32,
    pub stream: u32,
    pub range: Node,
    /// Its capture's, else its launch's.
    pub stack: Site,
    /// Among its process's calls.
    pub launch: Link,
    /// The work launched before it on its stream.
    pub previous: Link,
    pub wait: Link,
}

/// Work whose innermost range is an operator with known inputs.
pub struct OperatorWork {
    pub work: u32,
    pub inputs: u32,
    /// Whether it is the first work of that call of the operator.
    pub is_first: bool,
}

#[derive(Clone, Copy)]
pub enum Communicating {
    Work(u32),
    /// A launch whose kernel had not ended when the launch was written.
    Launch {
        process: u32,
        call: u32,
    },
}

pub const UNKNOWN_BYTES: u64 = u64::MAX;

/// What work waited for on other streams, itself or through the copies and fills that held it up.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct WaitRow {
    /// Of each kind, the one that ended last.
    pub kernel: Link,
    pub copy: Link,
    /// Whether it also waited for an event whose record is not in the trace.
    pub has_unknown_source: bool,
}

#[derive(Clone, Copy)]
pub struct CallRow {
    pub time: Interval,
    pub call_type: u32,
    pub thread: u32,
    pub range: Node,
    pub stack: Site,
    /// The first that it launched.
    pub work: Link,
    /// Whether it was made inside another call, as a runtime calls its driver.
    pub is_nested: bool,
    /// Whether it should have reached a GPU, and nothing shows that it did.
    pub lacks_work: bool,
}

/// One opening of a range. Only those are kept that are long, or that may be steps.
#[derive(Clone, Copy)]
pub struct RangeRow {
    pub time: Interval,
    pub node: Node,
    pub thread: u32,
    pub has_ended: bool,
    /// Whether it has the name given to `--step`, and to `--range`.
    pub is_chosen_step: bool,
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

    #[inline]
    pub fn stream_of(&self, work: &WorkRow) -> &StreamRow {
        &self.streams[work.stream as usize]
    }

    #[inline]
    pub fn launch_of(&self, work: &WorkRow) -> Option<&CallRow> {
        Some(&self.processes[self.stream_of(work).process].calls[work.launch.get()?])
    }

    /// When the host asked for `work`. Its own start stands in for a launch that is missing.
    #[inline]
    pub fn launch_time(&self, work: &WorkRow) -> Nanos {
        self.launch_of(work).map_or(work.time.start, |launch| launch.time.start)
    }

    #[inline]
    pub fn wait_of(&self, work: &WorkRow) -> WaitRow {
        work.wait.get().map_or_else(WaitRow::default, |index| self.waits[index])
    }

    #[inline]
    pub fn work_at(&self, link: Link) -> Option<&WorkRow> {
        Some(&self.works[link.get()?])
    }

    #[inline]
    pub fn call_type_of(&self, call: &CallRow) -> &CallType {
        &self.call_types[call.call_type as usize]
    }

    /// Keeps its pids and GPUs apart from those of the tables that `numbers` has seen before.
    pub fn renumber(&mut self, numbers: &mut Numbers) {
        numbers.next_input();
        for process in self.processes.iter_mut().filter(|it| it.identity.pid != 0) {
            process.identity.pid = numbers.numbered_task(process.identity.pid);
        }
        let own = BTreeSet::from_iter(self.streams.iter().map(|stream| stream.gpu));
        let gpus = BTreeMap::from_iter(own.into_iter().map(|gpu| (gpu, numbers.gpu(gpu, None))));
        self.streams.iter_mut().for_each(|stream| stream.gpu = gpus[&stream.gpu]);
        fn rekey<V>(map: &mut BTreeMap<u32, V>, gpus: &BTreeMap<u32, u32>) {
            let entries = std::mem::take(map).into_iter();
            *map = entries.filter_map(|(gpu, value)| Some((*gpus.get(&gpu)?, value))).collect();
        }
        rekey(&mut self.gauges, &gpus);
        rekey(&mut self.rated_clocks, &gpus);
    }
}
