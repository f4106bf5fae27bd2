//! What happens on the host's threads.

use super::{
    Api, Args, Collective, CorrelationId, CounterSample, DeviceId, EventId, Interval, Name, Nanos,
    Role, Stack, StreamId, ThreadId,
};

#[derive(Clone, Debug)]
pub enum HostEvent {
    Call(Call),
    /// A slice that needs no correlation.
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
    /// Stands for the ends and beginnings of a thread's nested ranges that were lost: `ended`
    /// of those that were open had ended by `time`, and `begun` others are open now.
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
    /// Device memory was allocated, or freed if `bytes` is negative.
    Allocation {
        time: Nanos,
        device: DeviceId,
        bytes: i64,
    },
    CounterSample(CounterSample),
    /// A node joined a graph: by capture on `thread`, or as a copy of `original`.
    GraphNode {
        thread: ThreadId,
        time: Nanos,
        node: u64,
        original: Option<u64>,
        stack: Option<Stack>,
    },
    /// `thread` made its first launch since it made `node`.
    Forward {
        thread: ThreadId,
        time: Nanos,
        node: AutogradNode,
        stack: Stack,
    },
    /// What `thread` began at `time` is the work of a node of a backward pass.
    Backward {
        thread: ThreadId,
        time: Nanos,
        name: Name,
        /// None for a node that no operation made.
        node: Option<AutogradNode>,
    },
    /// From `time` on, the kernels that `thread` launches are these, in order. Empty ends that.
    Collectives {
        thread: ThreadId,
        time: Nanos,
        batch: Box<[Collective]>,
    },
}

/// A node of autograd's graph, by PyTorch's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutogradNode {
    pub thread: u64,
    /// How many that thread had made before.
    pub sequence: u64,
}

impl HostEvent {
    #[inline]
    pub fn time(&self) -> Interval {
        match *self {
            Self::Call(Call { time, .. }) | Self::Slice(Slice { time, .. }) => time,
            Self::Mark { time, .. }
            | Self::RangeBegin { time, .. }
            | Self::RangeEnd { time, .. }
            | Self::RangeGap { time, .. }
            | Self::NumberedRangeGap { time }
            | Self::Counter { time, .. }
            | Self::Allocation { time, .. }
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
    /// Whether the call went into a graph instead of to a GPU. None if the source cannot tell.
    pub is_captured: Option<bool>,
    pub stack: Option<Stack>,
    pub category: Option<Name>,
    pub args: Args,
}

impl Call {
    /// A call that succeeded, with no details.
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
    /// The stream that a graph was launched into.
    LaunchGraph(StreamId),
}

/// How the two ends of a range find each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RangeId {
    /// By the thread's stack for this domain.
    Nested { domain: Option<Name> },
    /// By a number, from any thread.
    Numbered { domain: Option<Name>, number: u64 },
    /// As `Numbered`, but it lies among the thread's nested ranges. An end with no beginning is
    /// no fault.
    Scoped { number: u64 },
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub place: Place,
    pub time: Interval,
    pub name: Name,
    pub category: Option<Name>,
    pub args: Args,
    /// Numbers shared with other slices, which are joined by arrows in time order.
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
    /// A named track of the process.
    Process(Name),
    /// A named track beside a GPU's streams.
    Device(DeviceId, Name),
    /// A track of this name beside one stream's.
    Stream(DeviceId, StreamId, Name),
    /// What the tracer has to say about the process.
    Notes,
    /// The same for a process that has nothing else to show, and so is not listed.
    SharedNotes,
    /// What a vendor's tracing library spent its time on, under the notes.
    Overhead(Name),
}
