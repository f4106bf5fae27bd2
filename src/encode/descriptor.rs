//! What each track is called, and what kind Perfetto takes it for.

use std::fmt::Display;

use super::subject::Subject;
use super::tracks::Track;
use super::wire::Fields;
use crate::activity::{Place, ThreadId};
use crate::correlate::RangeTrack;
use crate::proto::counter_descriptor::Unit;
use crate::proto::field::track_descriptor::{
    COUNTER, NAME, PROCESS, SIBLING_MERGE_BEHAVIOR, THREAD,
};
use crate::proto::field::{counter_descriptor, process_descriptor, thread_descriptor};
use crate::proto::track_descriptor::SiblingMergeBehavior;

/// Writes the fields of a lane's `TrackDescriptor`, all but its uuid and its parent's.
pub fn write(fields: &mut Fields<'_>, track: &Track, lane: u32, subject: &Subject) {
    match *track {
        Track::Process => process(fields, subject),
        Track::Place(Place::Thread(id)) if lane == 0 => thread(fields, id, subject),
        Track::Place(Place::Thread(_)) => with_arrows(fields, "Overlapping"),
        Track::Place(Place::Process(ref name) | Place::Device(_, ref name)) => {
            fields.text(NAME, name);
        }
        Track::Device(id) => fields.text(NAME, subject.device_title(id)),
        Track::Stream(_, stream) => with_arrows(fields, subject.stream_title(stream)),
        Track::Ranges(ref row) => ranges(fields, row, subject),
        Track::Counter(ref name) => counter(fields, name, None),
        Track::Memory(id) if subject.joined_mid_run(id.api) => {
            counter(fields, "Memory allocated since the trace began", Some(Unit::SizeBytes));
        }
        Track::Memory(_) => counter(fields, "Memory allocated", Some(Unit::SizeBytes)),
    }
}

fn process(fields: &mut Fields<'_>, subject: &Subject) {
    fields.nested(PROCESS, |process| {
        process.int32(process_descriptor::PID, subject.process.pid.cast_signed());
        process.text(process_descriptor::PROCESS_NAME, &subject.process.name);
        for label in &subject.process.labels {
            process.text(process_descriptor::PROCESS_LABELS, label);
        }
    });
}

fn thread(fields: &mut Fields<'_>, id: ThreadId, subject: &Subject) {
    fields.nested(THREAD, |thread| {
        thread.int32(thread_descriptor::PID, subject.process.pid.cast_signed());
        thread.varint(thread_descriptor::TID, id.0.into());
        if let Some(name) = subject.thread_name(id) {
            thread.text(thread_descriptor::THREAD_NAME, name);
        }
    });
}

/// A flow event cannot find a slice on a track that Perfetto may merge with others.
fn with_arrows(fields: &mut Fields<'_>, name: impl Display) {
    fields.text(NAME, name);
    fields.varint(SIBLING_MERGE_BEHAVIOR, SiblingMergeBehavior::None as u64);
}

fn ranges(fields: &mut Fields<'_>, row: &RangeTrack, subject: &Subject) {
    let stream = row.over.map(|(_, stream)| subject.stream_title(stream));
    match (stream, row.domain.as_deref()) {
        (None, domain) => fields.text(NAME, domain.unwrap_or("Ranges")),
        (Some(stream), None) => fields.text(NAME, format_args!("{stream} ranges")),
        (Some(stream), Some(domain)) => {
            fields.text(NAME, format_args!("{stream} ranges ({domain})"))
        }
    }
}

fn counter(fields: &mut Fields<'_>, name: &str, unit: Option<Unit>) {
    fields.text(NAME, name);
    fields.nested(COUNTER, |counter| {
        if let Some(unit) = unit {
            counter.varint(counter_descriptor::UNIT, unit as u64);
        }
    });
}
