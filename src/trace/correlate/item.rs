//! What correlation hands on: records, with all that ties them together.

use crate::trace::activity::memory::{MemoryCounter, MemoryProfile};
use crate::trace::activity::snapshot::Snapshot;
use crate::trace::activity::{
    Args, Call, CorrelationId, CounterSample, DeviceId, HostSample, Interval, Name, Nanos, Place,
    Slice, Stack, StreamId, ThreadId, Work, category,
};

/// A consumer of one process's correlated records, such as the encoder.
pub trait Timeline {
    /// Takes an item. Returns `None` if the item did not make it into the trace.
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor>;

    /// Returns false while a capture range keeps items out.
    fn is_admitting(&self) -> bool {
        true
    }

    /// Takes an item that belongs to an earlier call, even if a capture range keeps items out by
    /// now.
    fn emit_admitted(&mut self, item: Item<'_>) -> Option<Anchor> {
        self.emit(item)
    }
}

/// One correlated record. It borrows its contents, so that handing it on copies nothing.
pub enum Item<'a> {
    Call(&'a Call, CallLinks),
    Work(&'a Work, WorkLinks<'a>),
    Slice(&'a Slice),
    /// One of these comes between a graph's launch and its work, for each stack that nodes were
    /// captured under.
    GraphPart {
        thread: ThreadId,
        time: Nanos,
        name: &'a Name,
        stack: &'a Stack,
        gpu_time: Nanos,
    },
    /// This stands in for a launch that was emitted before its work arrived. It lies at the
    /// launch's start, and comes right before that work. It is left out if it has nothing to add.
    LateWork {
        thread: ThreadId,
        time: Nanos,
        /// The item has an arrow to each work from the second up to this one. The launch itself has
        /// the arrow to the first.
        last: Option<WorkId>,
        stack: Option<&'a Stack>,
        /// The total time of the launch's work, without the work that is in graph parts.
        gpu_time: Nanos,
    },
    /// This marks the end of a call that was emitted before it was known which work it had blocked
    /// on.
    Resumed {
        thread: ThreadId,
        time: Nanos,
        awaited: Anchor,
    },
    Mark {
        place: &'a Place,
        time: Nanos,
        name: &'a str,
        category: Option<&'a str>,
        args: &'a Args,
    },
    RangeBegin {
        track: &'a RangeTrack,
        time: Nanos,
        name: &'a str,
        args: &'a Args,
    },
    /// This comes only for a range whose beginning made it into the trace.
    RangeEnd {
        track: &'a RangeTrack,
        time: Nanos,
        name: &'a str,
        args: &'a Args,
    },
    Counter {
        time: Nanos,
        name: &'a Name,
        value: f64,
    },
    /// This gives the value of one of the process's counters of memory. What is held from the
    /// driver counts from the start of the recording, and so may be negative.
    Memory {
        time: Nanos,
        device: DeviceId,
        counter: MemoryCounter,
        bytes: i64,
    },
    MemoryProfile(&'a MemoryProfile),
    CounterSample(CounterSample),
    HostSample(&'a HostSample),
    Snapshot(&'a Snapshot),
}

/// The classes into which code that treats many kinds of item alike divides them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ItemClass {
    /// The item records something that the program did.
    Record,
    /// The item adds detail to a record of the program's, and is not counted by itself.
    Detail,
    /// The item is sampled at intervals, whatever the program is doing.
    PeriodicSample,
    /// The item is sampled in a stall. It has a count of its own, so that the counts of records do
    /// not depend on how long a program stalled.
    StallSample,
    /// The item is gpufetto's own remark about the recording.
    Note,
}

impl Item<'_> {
    #[inline]
    fn class(&self) -> ItemClass {
        match self {
            Item::Mark { .. } if self.is_note() => ItemClass::Note,
            Item::HostSample(_)
            | Item::Slice(Slice { place: Place::Samples(_), .. })
            | Item::Snapshot(_) => ItemClass::StallSample,
            Item::RangeBegin { track, .. } | Item::RangeEnd { track, .. }
                if track.over.is_some() =>
            {
                ItemClass::Detail
            }
            Item::GraphPart { .. } | Item::LateWork { .. } | Item::Resumed { .. } => {
                ItemClass::Detail
            }
            Item::Call(..)
            | Item::Work(..)
            | Item::Slice(_)
            | Item::Mark { .. }
            | Item::RangeBegin { .. }
            | Item::RangeEnd { .. }
            | Item::Counter { .. }
            | Item::Memory { counter: MemoryCounter::Held, .. } => ItemClass::Record,
            // Python frees its tensors as it shuts down, long after the program's own work.
            Item::CounterSample(_) | Item::Memory { .. } | Item::MemoryProfile(_) => {
                ItemClass::PeriodicSample
            }
        }
    }

    /// Returns whether the item shows the program at work. Our own notes and periodic samples do
    /// not, so they must not move the start or the end of a trace.
    #[inline]
    pub fn is_program_activity(&self) -> bool {
        match self.class() {
            ItemClass::Record | ItemClass::Detail => true,
            ItemClass::PeriodicSample | ItemClass::StallSample | ItemClass::Note => false,
        }
    }

    /// Returns whether the item is sampled at intervals, and so may come after the records of its
    /// time.
    #[inline]
    pub fn is_periodic_sample(&self) -> bool {
        matches!(self.class(), ItemClass::PeriodicSample | ItemClass::StallSample)
    }

    /// Returns whether the item counts among the records that were written or lost.
    #[inline]
    pub fn is_counted(&self) -> bool {
        !matches!(self.class(), ItemClass::Detail | ItemClass::StallSample)
    }

    /// Returns whether this is gpufetto's own remark, and not a record of the program's.
    #[inline]
    pub fn is_note(&self) -> bool {
        matches!(
            self,
            Item::Mark { place, category: Some(category::NOTE), .. } if !matches!(place, Place::Thread(_))
        )
    }

    #[inline]
    pub fn stack(&self) -> Option<&Stack> {
        match *self {
            Item::Call(call, _) => call.stack.as_ref(),
            Item::HostSample(sample) => sample.stack.as_ref(),
            Item::GraphPart { stack, .. } => Some(stack),
            Item::LateWork { stack, .. } => stack,
            _ => None,
        }
    }

    #[inline]
    pub fn time(&self) -> Interval {
        match *self {
            Item::Call(call, _) => call.time,
            Item::Work(work, _) => work.time,
            Item::Slice(slice) => slice.time,
            Item::HostSample(sample) => sample.time,
            Item::Snapshot(snapshot) => snapshot.time,
            Item::Mark { time, .. }
            | Item::GraphPart { time, .. }
            | Item::LateWork { time, .. }
            | Item::Resumed { time, .. }
            | Item::RangeBegin { time, .. }
            | Item::RangeEnd { time, .. }
            | Item::Counter { time, .. }
            | Item::CounterSample(CounterSample { time, .. })
            | Item::MemoryProfile(&MemoryProfile { time, .. })
            | Item::Memory { time, .. } => Interval::new(time, time),
        }
    }
}

/// Where an item was written, for the arrows that start there later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Anchor {
    pub id: u64,
    pub track: u64,
    pub time: Interval,
}

/// What ties a call to GPU work.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallLinks {
    /// The call has an arrow to each work whose index is at most this one's.
    pub launched: Option<WorkId>,
    /// The total time of the call's work, without the work that is in graph parts.
    pub gpu_time: Nanos,
    /// How many of the call's works were left out because their times cannot be true.
    pub untimed: u32,
    /// The record of the event that the call waits for.
    pub waits_on: Option<EventRecord>,
    /// The work that the call blocked on.
    pub awaited: Option<Anchor>,
}

/// The call that last recorded an event, and where.
#[derive(Clone, Copy, Debug)]
pub struct EventRecord {
    /// This is `None` for an event that stands for a whole context.
    pub stream: Option<StreamId>,
    pub correlation: Option<CorrelationId>,
}

/// What ties a piece of work to its launch, its range and the work that it waited for.
#[derive(Clone, Copy)]
pub struct WorkLinks<'a> {
    pub id: WorkId,
    /// This is false if the launch is not in the trace, or if the work came too late to follow it.
    pub with_launch: bool,
    /// Work on other streams that this work waited for.
    pub awaited: &'a [Anchor],
    /// The innermost range that it was launched or captured in.
    pub range: Option<&'a Name>,
    /// The name of its graph part.
    pub captured_at: Option<&'a Name>,
    /// The line that launched or captured it, in words.
    pub source_line: Option<&'a Name>,
    /// The stream that the driver picked, for a graph's work shown on the launch's.
    pub replay_stream: Option<u64>,
}

impl WorkLinks<'_> {
    /// Returns the links of work that has no launch in the trace, no range and no waits.
    pub fn new(id: WorkId) -> Self {
        Self {
            id,
            with_launch: false,
            awaited: &[],
            range: None,
            captured_at: None,
            source_line: None,
            replay_stream: None,
        }
    }
}

/// Identifies a piece of work by its launch and an index. Index 0 is a launch's only work, or work
/// that came too late to be counted. If a launch has several, or was emitted before their number
/// was known, they count from 1.
#[derive(Clone, Copy, Debug)]
pub struct WorkId {
    pub correlation: CorrelationId,
    pub index: u32,
}

/// The index from which a launch's works count, if it may have several.
pub const FIRST_OF_SEVERAL: u32 = 1;

/// A row on which ranges nest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RangeTrack {
    pub thread: ThreadId,
    pub domain: Option<Name>,
    /// Lane 0 holds the thread's nested ranges. Numbered ranges need not nest, so each takes a
    /// lane.
    pub lane: u32,
    /// This is set for the copy of the row that lies over a stream's work.
    pub over: Option<(DeviceId, StreamId)>,
}
