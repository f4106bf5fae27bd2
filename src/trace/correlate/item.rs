//! What correlation hands on: records, with all that ties them together.

use crate::trace::activity::{
    Args, Call, CorrelationId, CounterSample, DeviceId, Interval, Name, Nanos, Place, Slice, Stack,
    StreamId, ThreadId, Work, category,
};

pub trait Timeline {
    /// Returns nothing if the item did not make it into the trace.
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor>;

    /// False while a capture range keeps items out.
    fn is_admitting(&self) -> bool {
        true
    }

    /// Draws what belongs to an earlier call, whether or not items are kept out by now.
    fn emit_admitted(&mut self, item: Item<'_>) -> Option<Anchor> {
        self.emit(item)
    }
}

pub enum Item<'a> {
    Call(&'a Call, CallLinks),
    Work(&'a Work, WorkLinks<'a>),
    Slice(&'a Slice),
    /// Comes between a graph's launch and its work, for each stack that nodes were captured under.
    GraphPart {
        thread: ThreadId,
        time: Nanos,
        name: &'a Name,
        stack: &'a Stack,
        gpu_time: Nanos,
    },
    /// Stands in for a launch that was drawn before its work arrived. It lies at the launch's
    /// start, and comes right before that work. It is left out if it has nothing to add.
    LateWork {
        thread: ThreadId,
        time: Nanos,
        /// It has an arrow to each work up to this one, after the first, which has the launch's.
        last: Option<WorkId>,
        stack: Option<&'a Stack>,
        /// The time of the launch's work, but for that in graph parts.
        gpu_time: Nanos,
    },
    /// The end of a call that was drawn before it was known which work it had blocked on.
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
    /// Comes only for a range whose beginning was drawn.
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
    /// The bytes allocated on a GPU since the recording began.
    Memory {
        time: Nanos,
        device: DeviceId,
        bytes: i64,
    },
    CounterSample(CounterSample),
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
    /// The item is gpufetto's own remark about the recording.
    Note,
}

impl Item<'_> {
    #[inline]
    fn class(&self) -> ItemClass {
        match self {
            Item::Mark { .. } if self.is_note() => ItemClass::Note,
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
            | Item::Memory { .. } => ItemClass::Record,
            Item::CounterSample(_) => ItemClass::PeriodicSample,
        }
    }

    /// Returns whether the item shows the program at work. Our own notes and periodic samples do
    /// not, so they must not move the start or the end of a trace.
    #[inline]
    pub fn is_program_activity(&self) -> bool {
        match self.class() {
            ItemClass::Record | ItemClass::Detail => true,
            ItemClass::PeriodicSample | ItemClass::Note => false,
        }
    }

    /// Returns whether the item is sampled at intervals, whatever the program is doing.
    #[inline]
    pub fn is_periodic_sample(&self) -> bool {
        self.class() == ItemClass::PeriodicSample
    }

    /// Returns whether the item counts among the records that were written or lost.
    #[inline]
    pub fn is_counted(&self) -> bool {
        self.class() != ItemClass::Detail
    }

    /// Whether this is gpufetto's own word, and no record of the program's.
    #[inline]
    pub fn is_note(&self) -> bool {
        matches!(
            self,
            Item::Mark { place, category: Some(category::NOTE), .. } if !matches!(place, Place::Thread(_))
        )
    }

    #[inline]
    pub fn time(&self) -> Interval {
        match *self {
            Item::Call(call, _) => call.time,
            Item::Work(work, _) => work.time,
            Item::Slice(slice) => slice.time,
            Item::Mark { time, .. }
            | Item::GraphPart { time, .. }
            | Item::LateWork { time, .. }
            | Item::Resumed { time, .. }
            | Item::RangeBegin { time, .. }
            | Item::RangeEnd { time, .. }
            | Item::Counter { time, .. }
            | Item::CounterSample(CounterSample { time, .. })
            | Item::Memory { time, .. } => Interval::new(time, time),
        }
    }
}

/// Where something was drawn, for arrows that start there later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Anchor {
    pub id: u64,
    pub track: u64,
    pub time: Interval,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CallLinks {
    /// The call has an arrow to each work whose index is at most this one's.
    pub launched: Option<WorkId>,
    /// The time of its work, but for that in graph parts.
    pub gpu_time: Nanos,
    /// How much of its work could not be drawn.
    pub untimed: u32,
    pub waits_on: Option<EventRecord>,
    /// The work that the call blocked on.
    pub awaited: Option<Anchor>,
}

/// The call that last recorded an event, and where.
#[derive(Clone, Copy, Debug)]
pub struct EventRecord {
    /// None for an event that stands for a whole context.
    pub stream: Option<StreamId>,
    pub correlation: Option<CorrelationId>,
}

pub struct WorkLinks<'a> {
    pub id: WorkId,
    /// False if the launch is not in the trace, or if this work missed its turn among the launches.
    pub with_launch: bool,
    /// Work on other streams that this work waited for.
    pub awaited: &'a [Anchor],
    /// The innermost range that it was launched or captured in.
    pub range: Option<&'a Name>,
    /// The name of its graph part.
    pub captured_at: Option<&'a Name>,
    /// The stream that the driver picked, for a graph's work shown on the launch's.
    pub replay_stream: Option<u64>,
}

/// Index 0 is a launch's only work, or work that came too late to be counted.
/// Where a launch has several, or was drawn before their number was known, they count from 1.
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
    /// 0 holds the thread's stack. Numbered ranges need not nest, so each takes a lane.
    pub lane: u32,
    /// Set for the copy of the row that is drawn over a stream's work.
    pub over: Option<(DeviceId, StreamId)>,
}
