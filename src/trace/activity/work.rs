//! What runs on a GPU.

use super::{Args, CorrelationId, DeviceId, GraphNode, Interval, Name, Nanos, StreamId};

/// One kernel, copy, fill or barrier that ran on a GPU.
#[derive(Clone, Debug)]
pub struct Work {
    pub kind: WorkKind,
    pub name: Name,
    pub time: Interval,
    pub timing: Timing,
    pub correlation: Option<CorrelationId>,
    pub device: DeviceId,
    /// The scope that a device-wide synchronize waits for: the CUDA context if there is one, and
    /// otherwise the device.
    pub context: u32,
    pub stream: StreamId,
    pub queue: Queue,
    pub graph: Option<GraphNode>,
    /// How much a copy or a fill moved.
    pub bytes: Option<u64>,
    pub args: Args,
}

impl Work {
    /// Returns measured work that has no launch, no known hardware queue and no other details.
    pub fn new(
        kind: WorkKind,
        name: Name,
        time: Interval,
        device: DeviceId,
        stream: StreamId,
    ) -> Self {
        Self {
            kind,
            name,
            time,
            timing: Timing::Measured,
            correlation: None,
            device,
            context: device.ordinal,
            stream,
            queue: Queue::Unknown,
            graph: None,
            bytes: None,
            args: Args::default(),
        }
    }

    /// Returns how long the work ran, or 0 if its end is not known.
    #[inline]
    pub fn measured_time(&self) -> Nanos {
        if self.timing == Timing::Measured { self.time.duration() } else { 0 }
    }
}

/// Work has this arg if a memory operation, such as a wait for a value, came before it on its stream.
pub const AFTER_MEMORY_OPERATION: &str = "after_memory_operation";

/// What sort of operation a piece of work is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WorkKind {
    Kernel,
    Copy(Direction),
    Fill,
    Barrier,
}

impl WorkKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Copy(_) => "copy",
            Self::Fill => "fill",
            Self::Barrier => "barrier",
        }
    }
}

/// Where a copy moves data from and to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
    HostToHost,
    PeerToPeer,
    Unknown,
}

impl Direction {
    pub const KNOWN: [Self; 5] = [
        Self::HostToDevice,
        Self::DeviceToHost,
        Self::DeviceToDevice,
        Self::HostToHost,
        Self::PeerToPeer,
    ];

    /// Finds the direction in a copy's name, where each vendor spells it in its own way.
    pub fn in_name(name: &str) -> Self {
        let name = name
            .to_uppercase()
            .replace("HOST", "H")
            .replace("DEVICE", "D")
            .replace("_TO_", "TO")
            .replace('2', "TO");
        let name = name.replace("MTOD", "HTOD").replace("DTOM", "DTOH");
        let named =
            Self::KNOWN.into_iter().find(|known| name.contains(&known.name().to_uppercase()));
        named.unwrap_or(Self::Unknown)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::HostToDevice => "HtoD",
            Self::DeviceToHost => "DtoH",
            Self::DeviceToDevice => "DtoD",
            Self::HostToHost => "HtoH",
            Self::PeerToPeer => "PtoP",
            Self::Unknown => "unknown",
        }
    }
}

/// How far the times of a piece of work can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Measured,
    /// The work was still running or queued when the recording stopped. Its start may be 0.
    Unfinished,
    /// The vendor's times cannot be true, so the work is left out of the trace.
    Untimed,
}

/// The hardware queue that ran the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    Compute(u32),
    Copy(u32),
    Unknown,
}
