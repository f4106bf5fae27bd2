//! Writes the overlay as plain track events, on a sequence of its own that our reader skips.
//!
//! The packets intern nothing and are stamped with the trace's own clock, so they may come before or
//! after the rest of a trace.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::sequence::SAMPLE_SOURCE;
use super::wire::FieldWriter;
use crate::trace::activity::overlay::{OverlayContent, OverlaySlice, OverlayTrack};
use crate::trace::activity::{Arg, Nanos, Value};
use crate::trace::proto::field::{
    callstack, counter_descriptor, debug_annotation, frame, heap_graph, interned_data,
    interned_string, stack_sample, stack_sample_defaults, trace, trace_packet,
    trace_packet_defaults, track_descriptor, track_event,
};
use crate::trace::proto::trace_packet::SequenceFlags;
use crate::trace::proto::track_descriptor::ChildTracksOrdering;
use crate::trace::proto::track_event::Type;

/// Every packet of an overlay is on this sequence. The number spells "gpuo".
pub const OVERLAY_SEQUENCE: u32 = 0x6770_756f;
/// The tracks of an overlay lie in a group with this title.
const GROUP_TITLE: &str = "Steps and findings";

/// Hands each packet to a function, framed as in a trace file.
pub struct OverlayWriter<W> {
    write: W,
    packet: Vec<u8>,
}

impl<W: FnMut(&[u8])> OverlayWriter<W> {
    pub fn new(write: W) -> Self {
        Self { write, packet: Vec::new() }
    }

    /// Writes an empty packet, by which the head of a file shows that an overlay comes later.
    pub fn announce(&mut self) {
        self.packet(|_| {});
    }

    /// `start` is when the trace begins, which keeps its tracks apart from another overlay's.
    pub fn tracks(&mut self, tracks: &[OverlayTrack], start: Nanos) {
        let group = BuildHasherDefault::<DefaultHasher>::new().hash_one(start) >> 16;
        self.descriptor(group, GROUP_TITLE, |fields| {
            fields.varint(track_descriptor::CHILD_ORDERING, ChildTracksOrdering::Explicit as u64);
        });
        for (position, track) in (1..).zip(tracks) {
            let uuid = group + position;
            self.descriptor(uuid, &track.title, |fields| {
                fields.varint(track_descriptor::PARENT_UUID, group);
                fields.varint(track_descriptor::SIBLING_ORDER_RANK, position);
                fields.text(track_descriptor::DESCRIPTION, track.description);
                if let OverlayContent::Percentages(_) = track.content {
                    fields.nested(track_descriptor::COUNTER, |counter| {
                        counter.text(counter_descriptor::UNIT_NAME, "%");
                        counter.text(counter_descriptor::Y_AXIS_SHARE_KEY, "%");
                    });
                }
            });
            match &track.content {
                OverlayContent::Slices(slices) => slices.iter().for_each(|it| self.slice(uuid, it)),
                OverlayContent::Percentages(values) => {
                    for &(time, value) in values {
                        self.event(time, uuid, Type::Counter, |fields| {
                            fields.fixed64(track_event::DOUBLE_COUNTER_VALUE, value.to_bits());
                        });
                    }
                }
            }
        }
    }

    /// Keeps the UI from opening a flame graph of the heap profiles as it loads. It opens one for
    /// the first dump, if that dump has a row, and it takes Java's dumps first. So this writes an
    /// empty one of those, for a process that does not exist.
    pub fn keep_heap_profiles_closed(&mut self, time: Nanos) {
        self.packet(|packet| {
            packet.varint(trace_packet::TIMESTAMP, time);
            packet.nested(trace_packet::HEAP_GRAPH, |dump| {
                dump.int32(heap_graph::PID, i32::MAX);
                // Perfetto would date a dump with no root to 0, and begin the trace there.
                dump.nested(heap_graph::ROOTS, |_| {});
            });
        });
    }

    /// Does the same for the samples of the host. The UI opens a flame graph for the process of the
    /// last sample, so this writes a later one that has neither a process nor a weight.
    pub fn keep_samples_closed(&mut self, last_sample: Nanos) {
        const IID: u64 = 1;
        self.packet(|packet| {
            let cleared = SequenceFlags::SeqIncrementalStateCleared;
            packet.varint(trace_packet::SEQUENCE_FLAGS, cleared as u64);
            packet.nested(trace_packet::TRACE_PACKET_DEFAULTS, |defaults| {
                defaults.nested(trace_packet_defaults::STACK_SAMPLE_DEFAULTS, |fields| {
                    fields.text(stack_sample_defaults::SOURCE, SAMPLE_SOURCE);
                });
            });
            packet.nested(trace_packet::INTERNED_DATA, |tables| {
                tables.nested(interned_data::FUNCTION_NAMES, |name| {
                    name.varint(interned_string::IID, IID);
                    name.text(interned_string::STR, "(no sample)");
                });
                tables.nested(interned_data::FRAMES, |entry| {
                    entry.varint(frame::IID, IID);
                    entry.varint(frame::FUNCTION_NAME_ID, IID);
                });
                tables.nested(interned_data::CALLSTACKS, |entry| {
                    entry.varint(callstack::IID, IID);
                    entry.varint(callstack::FRAME_IDS, IID);
                });
            });
            packet.varint(trace_packet::TIMESTAMP, last_sample + 1);
            packet.nested(trace_packet::STACK_SAMPLE, |sample| {
                sample.varint(stack_sample::CALLSTACK_IID, IID);
            });
        });
    }

    fn slice(&mut self, track: u64, slice: &OverlaySlice) {
        self.event(slice.time.start, track, Type::SliceBegin, |fields| {
            fields.text(track_event::CATEGORIES, slice.category);
            fields.text(track_event::NAME, &slice.name);
            for arg in &slice.args {
                fields.nested(track_event::DEBUG_ANNOTATIONS, |fields| write_arg(fields, arg));
            }
        });
        if let Some(child) = &slice.child {
            self.slice(track, child);
        }
        self.event(slice.time.end, track, Type::SliceEnd, |_| {});
    }

    fn descriptor(&mut self, uuid: u64, title: &str, more: impl FnOnce(&mut FieldWriter<'_>)) {
        self.packet(|packet| {
            packet.nested(trace_packet::TRACK_DESCRIPTOR, |fields| {
                fields.varint(track_descriptor::UUID, uuid);
                fields.text(track_descriptor::NAME, title);
                more(fields);
            });
        });
    }

    fn event(
        &mut self,
        time: Nanos,
        track: u64,
        kind: Type,
        more: impl FnOnce(&mut FieldWriter<'_>),
    ) {
        self.packet(|packet| {
            packet.nested(trace_packet::TRACK_EVENT, |fields| {
                fields.varint(track_event::TYPE, kind as u64);
                fields.varint(track_event::TRACK_UUID, track);
                more(fields);
            });
            packet.varint(trace_packet::TIMESTAMP, time);
        });
    }

    fn packet(&mut self, body: impl FnOnce(&mut FieldWriter<'_>)) {
        self.packet.clear();
        FieldWriter(&mut self.packet).nested(trace::PACKET, |packet| {
            packet.varint(trace_packet::TRUSTED_PACKET_SEQUENCE_ID, OVERLAY_SEQUENCE.into());
            body(packet);
        });
        (self.write)(&self.packet);
    }
}

fn write_arg(fields: &mut FieldWriter<'_>, Arg { name, value }: &Arg) {
    use debug_annotation::*;
    fields.text(NAME, name);
    match *value {
        Value::Bool(value) => fields.varint(BOOL_VALUE, value.into()),
        Value::Int(value) => fields.varint(INT_VALUE, value.cast_unsigned()),
        Value::Uint(value) => fields.varint(UINT_VALUE, value),
        Value::Float(value) => fields.fixed64(DOUBLE_VALUE, value.to_bits()),
        Value::Text(ref text) => fields.text(STRING_VALUE, text),
    }
}
