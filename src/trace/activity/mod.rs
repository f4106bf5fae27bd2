//! The records that every backend and importer produces, whatever the vendor. They are plain data
//! with typed ids, and all their times are on one clock.

mod args;
pub mod category;
pub mod collective;
mod collective_request;
mod count;
mod coverage;
mod device;
mod gpu_counter;
mod graph;
mod host;
mod host_sample;
mod ids;
mod kernel;
pub mod memory;
mod name;
pub mod native_owner;
pub mod notes;
mod numbers;
pub mod operator;
#[cfg(feature = "cli")]
pub mod overlay;
mod process;
mod role;
mod scheduling;
pub mod short_name;
pub mod snapshot;
pub mod source_line;
mod stack;
mod symbols;
pub mod transfer;
mod work;

pub use args::{Arg, Args, SharedArgs, Value};
pub use collective::{Collective, Operation};
pub use collective_request::{CollectiveBatch, CollectiveRequest, LocalRank, RequestDetails};
pub use count::{Count, Counts};
pub use coverage::Coverage;
pub use device::{Device, GpuIdentity, PciAddress};
pub use gpu_counter::{CounterSample, GpuCounter, Unit};
pub use graph::{GraphNames, GraphNode};
pub use host::{AutogradNode, Call, Dependency, HostEvent, Place, RangeId, Slice};
pub use host_sample::{HostSample, Obstacle, SampleStatus, state_name, state_named};
pub use ids::{Api, CorrelationId, DeviceId, EventId, StreamId, ThreadId};
pub use kernel::{
    FULL_NAME, Kernel, KernelCache, KernelPatterns, LaunchConfig, demangle, demangle_function,
};
pub use name::{ByAddress, Name, NameCache, name_from_bytes};
pub use numbers::{Numbers, Own as OwnNumbers};
pub use process::Process;
pub use role::{Role, function_stem, is_blocking};
pub use scheduling::{Scheduling, ThreadState};
pub use stack::{Callsite, Callsites, CodeOwner, Frame, MAX_FRAMES, Stack};
pub use symbols::{CodeAddress, Module, Symbols};
pub use work::{AFTER_MEMORY_OPERATION, Direction, Queue, Timing, Work, WorkKind};

/// A time in nanoseconds on `CLOCK_BOOTTIME`, which is the clock of ftrace, or a duration.
pub type Nanos = u64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

/// The time from `start` to `end`.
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

    /// Returns the shortest interval that holds both.
    pub fn union(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }

    /// Makes `span` hold this interval too.
    #[inline]
    pub fn widen(self, span: &mut Option<Self>) {
        *span = Some(span.map_or(self, |span| span.union(self)));
    }

    /// Returns the part that both intervals hold. Its duration is 0 if they do not overlap.
    #[inline]
    pub fn intersection(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self::new(start, self.end.min(other.end).max(start))
    }

    /// Returns whether the two have a moment in common, counting their ends.
    pub fn touches(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    /// Returns this interval with `margin` added on each side.
    pub fn padded(self, margin: Nanos) -> Self {
        Self::new(self.start.saturating_sub(margin), self.end.saturating_add(margin))
    }

    /// Cuts off the part before `end`, and returns that part unless it is empty.
    #[inline]
    pub fn take_until(&mut self, end: Nanos) -> Option<Self> {
        let part = self.intersection(Self::new(0, end));
        self.start = part.end;
        if part.duration() > 0 { Some(part) } else { None }
    }
}

/// Anything that a backend or an importer reports.
#[derive(Clone, Debug)]
pub enum Activity {
    Work(Work),
    Host(HostEvent),
    /// This says what a call depends on, for vendors that report that apart from the call.
    Dependency(CorrelationId, Dependency),
    Fact(Fact),
}

/// Something that is true of the whole recording, rather than of one time in it.
#[derive(Clone, Debug)]
pub enum Fact {
    Device(Box<Device>),
    /// The operating system has this name for a thread.
    ThreadName(ThreadId, Name),
    /// The program gave a thread this name for tracers to show. It wins over `ThreadName`.
    ThreadLabel(ThreadId, Name),
    StreamLabel(StreamId, Name),
    /// The thread will launch work.
    Launcher(ThreadId),
    /// The trace that is being read has its work in the `track-event` layout.
    WorkWasOnTracks,
    /// The trace that is being read has a row for each hardware queue.
    RowsWereQueues,
    /// The runtime was already running when the recording began, so earlier allocations are
    /// unknown.
    JoinedMidRun(Api),
    Notice(Notice),
}

/// A line of text for whoever reads the trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Info(String),
    /// A warning also goes to standard error.
    Warning(String),
    /// This warns that GPU work may be missing from the trace, and counts among the trace's `gaps`.
    Gap(String),
}

impl Notice {
    /// Returns the text, unless the notice is only for information.
    pub fn warning(&self) -> Option<&str> {
        match self {
            Self::Info(_) => None,
            Self::Warning(text) | Self::Gap(text) => Some(text),
        }
    }
}
