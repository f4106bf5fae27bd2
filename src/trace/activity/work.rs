//! What runs on a GPU.

use super::{Args, CorrelationId, DeviceId, GraphNode, Interval, Name, Nanos, StreamId};

#[derive(Clone, Debug)]
pub struct Work {
    pub kind: WorkKind,
    pub name: Name,
    pub time: Interval,
    pub timing: Timing,
    pub correlation: Option<CorrelationId>,
    pub device: DeviceId,
    /// What a device-wide synchronize waits for: a CUDA context, else the device.
    pub context: u32,
    pub stream: StreamId,
    pub queue: Queue,
    pub graph: Option<GraphNode>,
    /// How much a copy or a fill moved.
    pub bytes: Option<u64>,
    pub args: Args,
}

impl Work {
    /// Work on the hardware queue that goes with its stream, with no details.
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

    /// 0 for work whose end is not known.
    #[inline]
    pub fn measured_time(&self) -> Nanos {
        if self.timing == Timing::Measured { self.time.duration() } else { 0 }
    }
}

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

    /// Each vendor spells the direction its own way in a copy's name.
    pub fn in_name(name: &str) -> Self {
        let name = name
            .to_uppercase()
            .replace("HOST", "H")
            .replace("DEVICE", "D")
            .replace("_TO_", "TO")
            .replace('2', "TO");
        let name = name.replace("MTOD", "HTOD").replace("DTOM", "DTOH");
        let named = Self::KNOWN.into_iter().find(|it| name.contains(&it.name().to_uppercase()));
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Measured,
    /// Still running or queued when the recording stopped. Its start may be 0.
    Unfinished,
    /// The vendor's times cannot be true, so the work is not drawn.
    Untimed,
}

/// The hardware queue that ran the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    Compute(u32),
    Copy(u32),
    Unknown,
}
