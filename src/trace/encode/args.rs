//! Which args each slice has, and their two encodings.

use super::intern::{Interner, Table};
use super::limits::{MAX_LISTED_ARGS, MAX_NESTED_NAME_BYTES};
use super::subject::Subject;
use super::wire::Fields;
use crate::trace::activity::{Arg, Call, Queue, Role, Timing, Value, Work, WorkKind};
use crate::trace::correlate::{CallLinks, WorkLinks};
use crate::trace::proto::field::{debug_annotation, extra_compute_arg, track_event};

/// A [`Value`] that borrows its text.
#[derive(Clone, Copy)]
pub enum Datum<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(&'a str),
}

/// Takes args one by one, so that listing them allocates nothing.
pub trait Put: FnMut(&str, Datum<'_>) {}
impl<F: FnMut(&str, Datum<'_>)> Put for F {}

#[inline]
pub fn listed(args: &[Arg], put: &mut impl Put) {
    for Arg { name, value } in args.iter().take(MAX_LISTED_ARGS) {
        let datum = match *value {
            Value::Bool(value) => Datum::Bool(value),
            Value::Int(value) => Datum::Int(value),
            Value::Uint(value) => Datum::Uint(value),
            Value::Float(value) => Datum::Float(value),
            Value::Text(ref text) => Datum::Text(text),
        };
        put(name, datum);
    }
}

/// The args that all work of one shape has in common.
pub fn of_shape(work: &Work, subject: &Subject, put: &mut impl Put) {
    put("kind", Datum::Text(work.kind.name()));
    put("gpu", Datum::Uint(subject.gpu_index(work.device).into()));
    put("device", Datum::Uint(subject.process_index(work.device).into()));
    put("stream", Datum::Uint(work.stream.number));
    if let Some(label) = subject.stream_label(work.stream) {
        put("stream_name", Datum::Text(label));
    }
    if let Queue::Compute(queue) | Queue::Copy(queue) = work.queue {
        put("queue", Datum::Uint(queue.into()));
    }
    if let Some(graph) = work.graph {
        put("graph_id", Datum::Uint(graph.graph.into()));
    }
    match work.kind {
        WorkKind::Kernel => {
            put("process_name", Datum::Text(&subject.process.name));
            put("process_id", Datum::Uint(subject.process.pid.into()));
        }
        WorkKind::Copy(direction) => put("direction", Datum::Text(direction.name())),
        WorkKind::Fill | WorkKind::Barrier => {}
    }
    listed(work.args.shared.as_deref().unwrap_or_default(), put);
}

/// The args that differ from one work to the next.
#[inline]
pub fn of_work(work: &Work, links: &WorkLinks<'_>, put: &mut impl Put) {
    if let Some(bytes) = work.bytes {
        put("bytes", Datum::Uint(bytes));
        if work.timing == Timing::Measured && work.time.duration() > 0 {
            // Bytes a nanosecond are GB/s. The digits cut off are noise that does not compress.
            let rate = (bytes as f64 / work.time.duration() as f64) as f32;
            put("bandwidth_gb_per_s", Datum::Float(rate.into()));
        }
    }
    if let Some(graph) = work.graph {
        put("graph_node_id", Datum::Uint(graph.node));
    }
    if let Some(stream) = links.replay_stream {
        put("replay_stream", Datum::Uint(stream));
    }
    if let Some(range) = links.range {
        put("range", Datum::Text(range));
    }
    if let Some(part) = links.captured_at {
        put("captured_at", Datum::Text(part));
    }
    if work.timing == Timing::Unfinished {
        put("unfinished", Datum::Uint(1));
    }
    listed(&work.args.own, put);
}

#[inline]
pub fn of_call(call: &Call, links: &CallLinks, put: &mut impl Put) {
    // Launches are tied to their work by arrows. Only waits refer to a call by number.
    if let (Role::RecordEvent | Role::RecordContextEvent, Some(correlation)) =
        (call.role, call.correlation)
    {
        put("correlation", Datum::Uint(correlation.number()));
    }
    if let Some(record) = links.waits_on {
        if let Some(stream) = record.stream {
            put("wait_on_stream", Datum::Uint(stream.number));
        }
        if let Some(correlation) = record.correlation {
            put("wait_on_cuda_event_record_corr_id", Datum::Uint(correlation.number()));
        }
    }
    if call.status != 0 {
        put("status", Datum::Uint(call.status.into()));
    }
    if links.untimed > 0 {
        put("untimed_work", Datum::Uint(links.untimed.into()));
    }
}

/// Writes args as debug annotations of a `TrackEvent`.
#[inline]
pub fn annotations<'a>(event: &'a mut Fields<'_>, interner: &'a mut Interner) -> impl Put {
    |name: &str, datum: Datum<'_>| {
        event.nested(track_event::DEBUG_ANNOTATIONS, |fields| {
            // Perfetto replaces a dot in a name, but puts one between nested names.
            let is_path = name.starts_with("launch.") && name.len() <= MAX_NESTED_NAME_BYTES;
            annotation(fields, interner, name, is_path, datum);
        });
    }
}

fn annotation(
    fields: &mut Fields<'_>,
    interner: &mut Interner,
    name: &str,
    is_path: bool,
    datum: Datum<'_>,
) {
    use debug_annotation::*;
    if is_path && let Some((outer, inner)) = name.split_once('.') {
        fields.varint(NAME_IID, interner.iid(Table::AnnotationName, outer));
        // The name is split at most twice, as in `launch.grid_size.x`.
        let is_path = outer == "launch" && !inner.starts_with("launch.");
        return fields
            .nested(DICT_ENTRIES, |entry| annotation(entry, interner, inner, is_path, datum));
    }
    fields.varint(NAME_IID, interner.iid(Table::AnnotationName, name));
    match datum {
        Datum::Bool(value) => fields.varint(BOOL_VALUE, value.into()),
        Datum::Int(value) => fields.varint(INT_VALUE, value.cast_unsigned()),
        Datum::Uint(value) => fields.varint(UINT_VALUE, value),
        Datum::Float(value) => fields.fixed64(DOUBLE_VALUE, value.to_bits()),
        Datum::Text(text) => fields.varint(STRING_VALUE_IID, interner.iid(Table::Text, text)),
    }
}

/// Writes args as the `ExtraComputeArg`s in `field` of a message.
#[inline]
pub fn compute_args<'a>(
    message: &'a mut Fields<'_>,
    field: u32,
    interner: &'a mut Interner,
) -> impl Put {
    use extra_compute_arg::*;
    move |name: &str, datum: Datum<'_>| {
        message.nested(field, |arg| {
            arg.varint(NAME_IID, interner.iid(Table::ComputeArgName, name));
            match datum {
                Datum::Bool(value) => arg.varint(INT_VALUE, value.into()),
                Datum::Int(value) => arg.varint(INT_VALUE, value.cast_unsigned()),
                Datum::Uint(value) => arg.varint(UINT_VALUE, value),
                Datum::Float(value) => arg.fixed64(DOUBLE_VALUE, value.to_bits()),
                Datum::Text(text) => arg.varint(STRING_VALUE_IID, interner.iid(Table::Text, text)),
            }
        });
    }
}
