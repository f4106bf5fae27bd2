//! What happens on the host's threads.

use super::memory::MemoryEvent;
use super::{
    Api, Args, CollectiveBatch, CorrelationId, CounterSample, DeviceId, EventId, HostSample,
    Interval, Name, Nanos, Role, Stack, StreamId, ThreadId,
};

/// One thing that happened on the host, as a backend or an importer reports it.
#[derive(Clone, Debug)]
pub enum HostEvent {
    Call(Call),
    /// This slice needs no correlation with GPU work.
    Slice(Slice),
    Mark {
        place: Place,
        time: Nanos,
        name: Name,
        category: Option<Name>,
        args: Args,
    },
    RangeBegin {
        thread: ThreadId,
        time: Nanos,
        id: RangeId,
        name: Name,
        args: Args,
    },
    RangeEnd {
        thread: ThreadId,
        time: Nanos,
        id: RangeId,
        args: Args,
    },
    /// Some ends and beginnings of a thread's nested ranges were lost. Of the ranges that were
    /// open, `ended` had ended by `time`, and `begun` others are open now.
    RangeGap {
        thread: ThreadId,
        time: Nanos,
        domain: Option<Name>,
        ended: u32,
        begun: u32,
    },
    /// The end of some numbered range was lost, so none that is open can be trusted.
    NumberedRangeGap {
        time: Nanos,
    },
    Counter {
        time: Nanos,
        name: Name,
        value: f64,
    },
    Memory(MemoryEvent),
    CounterSample(CounterSample),
    HostSample(HostSample),
    /// A node joined a graph: by capture on `thread`, or as a copy of `original`.
    GraphNode {
        thread: ThreadId,
        time: Nanos,
        node: u64,
        original: Option<u64>,
        stack: Option<Stack>,
    },
    /// `thread` made its first launch since autograd created `node`, and `stack` is that launch's.
    Forward {
        thread: ThreadId,
        time: Nanos,
        node: AutogradNode,
        stack: Stack,
    },
    /// The calls that `thread` began up to `time` belong to a node of a backward pass.
    Backward {
        thread: ThreadId,
        time: Nanos,
        name: Name,
        /// This is `None` for a node that no forward operation made, such as `AccumulateGrad`.
        node: Option<AutogradNode>,
    },
    /// From `time` on, what `thread` launches carries out this batch. An empty batch says that the
    /// thread has left the library.
    Collectives {
        thread: ThreadId,
        time: Nanos,
        batch: CollectiveBatch,
    },
}

/// A node of autograd's graph, by PyTorch's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutogradNode {
    pub thread: u64,
    /// How many nodes that thread had made before this one.
    pub sequence: u64,
}

impl HostEvent {
    #[inline]
    pub fn time(&self) -> Interval {
        match *self {
            Self::Call(Call { time, .. })
            | Self::Slice(Slice { time, .. })
            | Self::HostSample(HostSample { time, .. }) => time,
            Self::Mark { time, .. }
            | Self::RangeBegin { time, .. }
            | Self::RangeEnd { time, .. }
            | Self::RangeGap { time, .. }
            | Self::NumberedRangeGap { time }
            | Self::Counter { time, .. }
            | Self::Memory(MemoryEvent { time, .. })
            | Self::CounterSample(CounterSample { time, .. })
            | Self::GraphNode { time, .. }
            | Self::Collectives { time, .. }
            | Self::Forward { time, .. }
            | Self::Backward { time, .. } => Interval::new(time, time),
        }
    }
}

/// A call into the GPU's runtime or driver.
#[derive(Clone, Debug)]
pub struct Call {
    pub name: Name,
    pub role: Role,
    pub thread: ThreadId,
    pub time: Interval,
    pub correlation: Option<CorrelationId>,
    /// The call's error code; 0 is success.
    pub status: u32,
    pub dependency: Option<Dependency>,
    /// Whether the call went into a graph instead of to a GPU, or `None` if the source cannot tell.
    pub is_captured: Option<bool>,
    pub stack: Option<Stack>,
    pub category: Option<Name>,
    pub args: Args,
}

impl Call {
    /// Returns a call that succeeded, with no details.
    pub fn new(name: Name, role: Role, thread: ThreadId, time: Interval) -> Self {
        Self {
            name,
            role,
            thread,
            time,
            correlation: None,
            status: 0,
            dependency: None,
            is_captured: None,
            stack: None,
            category: None,
            args: Args::default(),
        }
    }
}

/// The streams and events that a call names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dependency {
    RecordEvent {
        event: EventId,
        stream: StreamId,
    },
    StreamWaitEvent {
        stream: StreamId,
        event: EventId,
    },
    RecordContextEvent {
        event: EventId,
        api: Api,
        context: u32,
    },
    ContextWaitEvent {
        api: Api,
        context: u32,
        event: EventId,
    },
    SynchronizeEvent(EventId),
    SynchronizeStream(StreamId),
    SynchronizeContext {
        api: Api,
        context: u32,
    },
    StreamMemoryOperation(StreamId),
    /// A graph was launched into this stream.
    LaunchGraph(StreamId),
}

/// How the two ends of a range find each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RangeId {
    /// An end closes the innermost range that is open on its thread in this domain.
    Nested { domain: Option<Name> },
    /// An end closes the range with its number, which any thread may have begun.
    Numbered { domain: Option<Name>, number: u64 },
    /// The ends share a number as with `Numbered`, but the range lies among the thread's nested
    /// ones. An end that has no beginning is not counted as a fault.
    Scoped { number: u64 },
}

/// A named stretch of time on a track, which is written as it is.
#[derive(Clone, Debug)]
pub struct Slice {
    pub place: Place,
    pub time: Interval,
    pub name: Name,
    pub category: Option<Name>,
    pub args: Args,
    /// Slices that share one of these numbers are joined by arrows, in the order of their times.
    pub flows: Box<[u64]>,
}

impl Slice {
    pub fn new(place: Place, time: Interval, name: Name, args: Args) -> Self {
        Self { place, time, name, category: None, args, flows: Box::default() }
    }
}

/// The track that a slice or a mark goes on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Thread(ThreadId),
    /// This track lies under a thread's own, and holds the samples of that thread.
    Samples(ThreadId),
    /// This is a track of the process, with a name of its own.
    Process(Name),
    /// This is a named track beside a GPU's streams.
    Device(DeviceId, Name),
    /// This is a named track beside one stream's own.
    Stream(DeviceId, StreamId, Name),
    /// This track holds what the tracer has to say about the process.
    Notes,
    /// This track holds the notes on processes that have nothing else to show, and so are not
    /// listed.
    SharedNotes,
    /// This track lies under the notes, and shows what a vendor's tracing library spent its time
    /// on.
    Overhead(Name),
}
