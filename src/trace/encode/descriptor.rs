//! What each track is called, what kind Perfetto takes it for, and where it is listed.

use std::fmt::Display;

use super::facts::ProcessFacts;
use super::limits::MAX_LABELS;
use super::tracks::Track;
use super::wire::FieldWriter;
use super::{titles, track_kind};
use crate::trace::activity::memory::MemoryCounter;
use crate::trace::activity::{self, GpuCounter, Place, StreamId, ThreadId};
use crate::trace::correlate::RangeTrack;
use crate::trace::proto::counter_descriptor::Unit;
use crate::trace::proto::field::track_descriptor::{
    CHILD_ORDERING, COUNTER, DESCRIPTION, GPUFETTO_TRACK, NAME, PROCESS, PROCESS_ORDERING,
    SIBLING_MERGE_BEHAVIOR, SIBLING_ORDER_RANK, THREAD, THREAD_ORDERING,
};
use crate::trace::proto::field::{counter_descriptor, process_descriptor, thread_descriptor};
use crate::trace::proto::track_descriptor::{
    ChildTracksOrdering, ProcessOrdering, SiblingMergeBehavior, ThreadOrdering,
};

/// Writes the fields of a lane's `TrackDescriptor`, all but its uuid and its parent's.
pub fn write(fields: &mut FieldWriter<'_>, track: &Track, lane: u32, facts: &ProcessFacts) {
    match *track {
        Track::Root => {
            fields.varint(PROCESS_ORDERING, ProcessOrdering::Explicit as u64);
            fields.varint(THREAD_ORDERING, ThreadOrdering::Explicit as u64);
        }
        Track::Process => process(fields, facts),
        Track::Place(Place::Thread(id)) if lane == 0 => thread(fields, id, facts),
        Track::Place(Place::Thread(id)) => {
            lane_with_arrows(fields, facts.thread_name(id).unwrap_or("Thread"), lane);
        }
        Track::Place(
            Place::Process(ref name)
            | Place::Device(_, ref name)
            | Place::Stream(_, _, ref name)
            | Place::Overhead(ref name),
        ) => fields.text(NAME, name),
        Track::Place(Place::Samples(_)) => {
            fields.text(NAME, titles::with_rank(titles::SAMPLES, facts.process.rank))
        }
        Track::Place(Place::Notes | Place::SharedNotes) => fields.text(NAME, titles::NOTES),
        Track::Device(id) => ordered_group(fields, facts.device_title(id)),
        Track::MoreStreams(_) => ordered_group(fields, titles::MORE_STREAMS),
        Track::Stream(_, stream) => lane_with_arrows(fields, facts.stream_title(stream), lane),
        Track::Ranges(ref row) => ranges(fields, row, facts),
        Track::Counters => fields.text(NAME, titles::COUNTERS),
        Track::Counter(ref name) => counter(fields, name, None),
        Track::GpuCounters(_) => ordered_group(fields, titles::GPU_COUNTERS),
        Track::GpuCounter(_, counter) => gpu_counter(fields, counter),
        Track::Memory(id, quantity) => {
            let title = match quantity {
                MemoryCounter::Held if facts.joined_mid_run(id.api) => titles::MEMORY_SINCE_START,
                MemoryCounter::Held => titles::MEMORY,
                MemoryCounter::PyTorchAllocated => titles::PYTORCH_ALLOCATED,
                MemoryCounter::PyTorchReserved => titles::PYTORCH_RESERVED,
            };
            counter(fields, title, Some(Unit::SizeBytes));
        }
    }
    // Unlike an event, a descriptor is repeated, so a ring buffer cannot lose this.
    if matches!(track, Track::Process | Track::Place(Place::Notes | Place::SharedNotes)) {
        fields.text(DESCRIPTION, format_args!("Written by gpufetto {}", crate::VERSION));
    }
    if let Some(position) = position(track, lane, facts) {
        fields.int32(SIBLING_ORDER_RANK, position);
    }
    fields.nested(GPUFETTO_TRACK, |fields| track_kind::write(fields, track, lane, facts));
}

/// Returns where a track is listed among its siblings, with lower numbers first. The processes and
/// threads that only the system knows of have 0.
fn position(track: &Track, lane: u32, facts: &ProcessFacts) -> Option<i32> {
    const LAST_LANE: u32 = 250;
    let beside =
        |stream: StreamId, slot: u32| (stream.number.min(1 << 22) as i32) << 8 | slot as i32;
    Some(match *track {
        Track::Process => {
            facts.process.rank.map_or(-1, |rank| i32::MIN.saturating_add_unsigned(rank))
        }
        Track::Place(Place::Thread(id)) if lane == 0 && facts.launches(id) => -2,
        Track::Place(Place::Thread(_)) if lane == 0 => -1,
        Track::Stream(_, stream) => beside(stream, lane.min(LAST_LANE)),
        Track::Ranges(RangeTrack { over: Some((_, stream)), ref domain, .. }) => {
            beside(stream, LAST_LANE + 1 + u32::from(domain.is_some()))
        }
        Track::Place(Place::Stream(_, stream, _)) => beside(stream, LAST_LANE + 3),
        Track::MoreStreams(_) => i32::MAX - 5,
        Track::Place(Place::Device(..)) => i32::MAX - 4,
        Track::GpuCounters(_) => i32::MAX - 3,
        Track::GpuCounter(_, counter) => counter as i32,
        Track::Memory(_, counter) => i32::MAX - 2 + counter as i32,
        Track::Root
        | Track::Place(
            Place::Thread(_)
            | Place::Samples(_)
            | Place::Process(_)
            | Place::Notes
            | Place::SharedNotes
            | Place::Overhead(_),
        )
        | Track::Device(_)
        | Track::Ranges(RangeTrack { over: None, .. })
        | Track::Counters
        | Track::Counter(_) => return None,
    })
}

fn ordered_group(fields: &mut FieldWriter<'_>, name: impl Display) {
    fields.text(NAME, name);
    fields.varint(CHILD_ORDERING, ChildTracksOrdering::Explicit as u64);
}

fn process(fields: &mut FieldWriter<'_>, facts: &ProcessFacts) {
    fields.nested(PROCESS, |process| {
        process.int32(process_descriptor::PID, facts.process.pid.cast_signed());
        process.text(process_descriptor::PROCESS_NAME, &facts.process.name);
        if let Some(host) = &facts.process.host {
            process.text(process_descriptor::PROCESS_LABELS, titles::host_label(host));
        }
        for label in facts.process.labels.iter().take(MAX_LABELS) {
            process.text(process_descriptor::PROCESS_LABELS, label);
        }
    });
}

fn thread(fields: &mut FieldWriter<'_>, id: ThreadId, facts: &ProcessFacts) {
    fields.nested(THREAD, |thread| {
        thread.int32(thread_descriptor::PID, facts.process.pid.cast_signed());
        thread.varint(thread_descriptor::TID, id.0.into());
        let fallback = facts.process.rank.map(|_| "Thread");
        if let Some(name) = facts.thread_name(id).or(fallback) {
            thread
                .text(thread_descriptor::THREAD_NAME, titles::with_rank(name, facts.process.rank));
        }
    });
}

/// Describes a lane that arrows point to, and forbids merging it. A flow event cannot find a slice
/// on a track that Perfetto may merge with others.
fn lane_with_arrows(fields: &mut FieldWriter<'_>, name: impl Display, lane: u32) {
    match lane {
        0 => fields.text(NAME, name),
        _ => fields.text(NAME, format_args!("{name}, lane {}", lane + 1)),
    }
    fields.varint(SIBLING_MERGE_BEHAVIOR, SiblingMergeBehavior::None as u64);
}

fn ranges(fields: &mut FieldWriter<'_>, row: &RangeTrack, facts: &ProcessFacts) {
    let stream = row.over.map(|(_, stream)| facts.stream_title(stream));
    match (stream, row.domain.as_deref()) {
        (None, domain) => fields.text(NAME, domain.unwrap_or(titles::RANGES)),
        (Some(stream), None) => fields.text(NAME, format_args!("{stream} ranges")),
        (Some(stream), Some(domain)) => {
            fields.text(NAME, format_args!("{stream} ranges ({domain})"))
        }
    }
}

fn counter(fields: &mut FieldWriter<'_>, name: &str, unit: Option<Unit>) {
    fields.text(NAME, name);
    fields.nested(COUNTER, |counter| {
        if let Some(unit) = unit {
            counter.varint(counter_descriptor::UNIT, unit as u64);
        }
    });
}

/// Describes a GPU counter, with its unit spelled as Perfetto spells it in the `gpu` layout.
fn gpu_counter(fields: &mut FieldWriter<'_>, counter: GpuCounter) {
    use activity::Unit::*;
    let unit = match counter.unit() {
        Watts => "W",
        Hertz => "Hz",
        Celsius => "C",
        Bytes => "B",
        BytesPerSecond => "B/s",
        Percent => "%",
        Count => "",
    };
    fields.text(NAME, counter.title());
    fields.nested(COUNTER, |counter| counter.text(counter_descriptor::UNIT_NAME, unit));
}
