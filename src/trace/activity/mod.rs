//! Vendor-neutral records: plain data, typed ids, and times in one clock.

mod args;
pub mod category;
pub mod collective;
mod count;
mod coverage;
mod device;
mod gpu_counter;
mod graph;
mod host;
mod ids;
mod kernel;
mod name;
pub mod notes;
mod numbers;
pub mod operator;
mod process;
mod role;
mod scheduling;
mod stack;
pub mod transfer;
mod work;

pub use args::{Arg, Args, SharedArgs, Value};
pub use collective::{Collective, Operation};
pub use count::{Count, Counts};
pub use coverage::Coverage;
pub use device::{Device, PciAddress};
pub use gpu_counter::{CounterSample, GpuCounter, Unit};
pub use graph::{GraphNames, GraphNode};
pub use host::{AutogradNode, Call, Dependency, HostEvent, Place, RangeId, Slice};
pub use ids::{Api, CorrelationId, DeviceId, EventId, StreamId, ThreadId};
pub use kernel::{Kernel, KernelCache, KernelPatterns, Launch, demangle};
pub use name::{ByAddress, Name, NameCache, name_from_bytes};
pub use numbers::{Numbers, Own as OwnNumbers};
pub use process::Process;
pub use role::{Role, function_stem, is_blocking};
pub use scheduling::{Scheduling, ThreadState};
pub use stack::{Callsite, Callsites, Frame, MAX_FRAMES, Owner, Stack};
pub use work::{Direction, Queue, Timing, Work, WorkKind};

/// Nanoseconds of `CLOCK_BOOTTIME`, the clock of ftrace, or a length in them.
pub type Nanos = u64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval {
    pub start: Nanos,
    pub end: Nanos,
}

impl Interval {
    pub fn new(start: Nanos, end: Nanos) -> Self {
        Self { start, end }
    }

    pub fn duration(self) -> Nanos {
        self.end.saturating_sub(self.start)
    }

    /// The shortest interval that holds both.
    pub fn union(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }

    /// Makes `span` hold this interval too.
    #[inline]
    pub fn widen(self, span: &mut Option<Self>) {
        *span = Some(span.map_or(self, |span| span.union(self)));
    }

    /// The part that both hold. Its duration is 0 if there is none.
    #[inline]
    pub fn intersection(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self::new(start, self.end.min(other.end).max(start))
    }
}

/// Anything that a backend or an importer reports.
#[derive(Clone, Debug)]
pub enum Activity {
    Work(Work),
    Host(HostEvent),
    /// What a call depends on, where the vendor reports that apart from the call.
    Dependency(CorrelationId, Dependency),
    Fact(Fact),
}

/// What holds for the whole trace rather than at one time in it.
#[derive(Clone, Debug)]
pub enum Fact {
    Device(Box<Device>),
    /// The name that the operating system has for a thread.
    ThreadName(ThreadId, Name),
    /// A name that the program gave for tracers. It wins over `ThreadName`.
    ThreadLabel(ThreadId, Name),
    StreamLabel(StreamId, Name),
    /// The thread will launch work.
    Launcher(ThreadId),
    /// The trace that is being read has its work in the `track-event` layout.
    WorkWasOnTracks,
    /// The trace that is being read has a row for each hardware queue.
    RowsWereQueues,
    /// The runtime was already up, so earlier allocations are unknown.
    JoinedMidRun(Api),
    Notice(Notice),
}

/// A line of text for whoever reads the trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Info(String),
    /// Also goes to standard error.
    Warning(String),
    /// A warning that GPU work may be missing from the trace, which counts among its `gaps`.
    Gap(String),
}

impl Notice {
    pub fn warning(&self) -> Option<&str> {
        match self {
            Self::Info(_) => None,
            Self::Warning(text) | Self::Gap(text) => Some(text),
        }
    }
}
