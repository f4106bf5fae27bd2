//! Which args each slice has, and their two encodings.

use super::facts::ProcessFacts;
use super::intern::{Interner, StringTable};
use super::limits::{MAX_LISTED_ARGS, MAX_NAME_BYTES, MAX_NESTED_NAME_BYTES};
use super::shape::WorkFromLine;
use super::wire::FieldWriter;
use crate::trace::activity::short_name::short_name;
use crate::trace::activity::{
    Arg, Call, FULL_NAME, Name, NameCache, Queue, Role, Timing, Value, Work, WorkKind, source_line,
};
use crate::trace::correlate::{CallLinks, WorkLinks};
use crate::trace::proto::field::{debug_annotation, extra_compute_arg, track_event};

/// A [`Value`] that borrows its text.
#[derive(Clone, Copy)]
pub enum ValueRef<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(&'a str),
}

/// A function that takes args one by one, so that listing them allocates nothing.
pub trait PutArg: FnMut(&str, ValueRef<'_>) {}
impl<F: FnMut(&str, ValueRef<'_>)> PutArg for F {}

/// Puts the args that a record carries as a list, up to [`MAX_LISTED_ARGS`] of them.
#[inline]
pub fn listed(args: &[Arg], put: &mut impl PutArg) {
    for Arg { name, value } in args.iter().take(MAX_LISTED_ARGS) {
        let value = match *value {
            Value::Bool(value) => ValueRef::Bool(value),
            Value::Int(value) => ValueRef::Int(value),
            Value::Uint(value) => ValueRef::Uint(value),
            Value::Float(value) => ValueRef::Float(value),
            Value::Text(ref text) => ValueRef::Text(text),
        };
        put(name, value);
    }
}

/// Returns the name on the slice of `work`. A kernel's is short, if its args have the whole name.
pub fn title(work: &Work, short_names: &mut NameCache) -> Name {
    let full_name = full_name_in(work.args.shared.as_deref().unwrap_or_default());
    if work.kind == WorkKind::Kernel && full_name == Some(&work.name) {
        short_names.get_or_make(work.name.as_bytes(), |_| short_name(&work.name).into())
    } else {
        work.name.clone()
    }
}

/// Returns a kernel's whole name, if it is among those of its shared args that get written.
pub fn full_name_in(args: &[Arg]) -> Option<&Name> {
    match &args.iter().take(MAX_LISTED_ARGS).rfind(|arg| *arg.name == *FULL_NAME)?.value {
        Value::Text(name) if name.len() <= MAX_NAME_BYTES => Some(name),
        _ => None,
    }
}

/// Puts the args that all work of one shape has in common. The UI lists them in this order.
pub fn of_shape((work, line): WorkFromLine<'_>, facts: &ProcessFacts, put: &mut impl PutArg) {
    if let Some(line) = line {
        put(source_line::ARG, ValueRef::Text(line));
    }
    put("kind", ValueRef::Text(work.kind.name()));
    put("gpu", ValueRef::Uint(facts.gpu_index(work.device).into()));
    put("device", ValueRef::Uint(facts.process_index(work.device).into()));
    put("stream", ValueRef::Uint(work.stream.number));
    if let Some(label) = facts.stream_label(work.stream) {
        put("stream_name", ValueRef::Text(label));
    }
    if let Queue::Compute(queue) | Queue::Copy(queue) = work.queue {
        put("queue", ValueRef::Uint(queue.into()));
    }
    if let Some(graph) = work.graph {
        put("graph_id", ValueRef::Uint(graph.graph.into()));
    }
    match work.kind {
        WorkKind::Kernel => {
            put("process_name", ValueRef::Text(&facts.process.name));
            put("process_id", ValueRef::Uint(facts.process.pid.into()));
        }
        WorkKind::Copy(direction) => put("direction", ValueRef::Text(direction.name())),
        WorkKind::Fill | WorkKind::Barrier => {}
    }
    listed(work.args.shared.as_deref().unwrap_or_default(), put);
}

/// Puts the args that differ from one work to the next.
#[inline]
pub fn of_work(work: &Work, links: &WorkLinks<'_>, put: &mut impl PutArg) {
    if let Some(bytes) = work.bytes {
        put("bytes", ValueRef::Uint(bytes));
        if work.timing == Timing::Measured && work.time.duration() > 0 {
            // Bytes a nanosecond are GB/s. The digits cut off are noise that does not compress.
            let rate = (bytes as f64 / work.time.duration() as f64) as f32;
            put("bandwidth_gb_per_s", ValueRef::Float(rate.into()));
        }
    }
    if let Some(graph) = work.graph {
        put("graph_node_id", ValueRef::Uint(graph.node));
    }
    if let Some(stream) = links.replay_stream {
        put("replay_stream", ValueRef::Uint(stream));
    }
    if let Some(range) = links.range {
        put("range", ValueRef::Text(range));
    }
    if let Some(part) = links.captured_at {
        put("captured_at", ValueRef::Text(part));
    }
    if work.timing == Timing::Unfinished {
        put("unfinished", ValueRef::Uint(1));
    }
    listed(&work.args.own, put);
}

/// Puts the args that stand for a call's fields and links.
#[inline]
pub fn of_call(call: &Call, links: &CallLinks, put: &mut impl PutArg) {
    // Launches are tied to their work by arrows. Only waits refer to a call by number.
    if let (Role::RecordEvent | Role::RecordContextEvent, Some(correlation)) =
        (call.role, call.correlation)
    {
        put("correlation", ValueRef::Uint(correlation.number()));
    }
    if let Some(record) = links.waits_on {
        if let Some(stream) = record.stream {
            put("wait_on_stream", ValueRef::Uint(stream.number));
        }
        if let Some(correlation) = record.correlation {
            put("wait_on_cuda_event_record_corr_id", ValueRef::Uint(correlation.number()));
        }
    }
    if call.status != 0 {
        put("status", ValueRef::Uint(call.status.into()));
    }
    if links.untimed > 0 {
        put("untimed_work", ValueRef::Uint(links.untimed.into()));
    }
}

/// Returns a function that writes args as debug annotations of a `TrackEvent`.
#[inline]
pub fn annotations<'a>(event: &'a mut FieldWriter<'_>, interner: &'a mut Interner) -> impl PutArg {
    |name: &str, value: ValueRef<'_>| {
        event.nested(track_event::DEBUG_ANNOTATIONS, |fields| {
            // Perfetto replaces a dot in a name, but puts one between nested names.
            let is_path = name.starts_with("launch.") && name.len() <= MAX_NESTED_NAME_BYTES;
            annotation(fields, interner, name, is_path, value);
        });
    }
}

fn annotation(
    fields: &mut FieldWriter<'_>,
    interner: &mut Interner,
    name: &str,
    is_path: bool,
    value: ValueRef<'_>,
) {
    use debug_annotation::*;
    if is_path && let Some((outer, inner)) = name.split_once('.') {
        fields.varint(NAME_IID, interner.iid(StringTable::AnnotationName, outer));
        // The name is split at most twice, as in `launch.grid_size.x`.
        let is_path = outer == "launch" && !inner.starts_with("launch.");
        return fields
            .nested(DICT_ENTRIES, |entry| annotation(entry, interner, inner, is_path, value));
    }
    fields.varint(NAME_IID, interner.iid(StringTable::AnnotationName, name));
    match value {
        ValueRef::Bool(value) => fields.varint(BOOL_VALUE, value.into()),
        ValueRef::Int(value) => fields.varint(INT_VALUE, value.cast_unsigned()),
        ValueRef::Uint(value) => fields.varint(UINT_VALUE, value),
        ValueRef::Float(value) => fields.fixed64(DOUBLE_VALUE, value.to_bits()),
        ValueRef::Text(text) => {
            fields.varint(STRING_VALUE_IID, interner.iid(StringTable::Text, text))
        }
    }
}

/// Returns a function that writes args as the `ExtraComputeArg`s in `field` of a message.
#[inline]
pub fn compute_args<'a>(
    message: &'a mut FieldWriter<'_>,
    field: u32,
    interner: &'a mut Interner,
) -> impl PutArg {
    use extra_compute_arg::*;
    move |name: &str, value: ValueRef<'_>| {
        message.nested(field, |arg| {
            arg.varint(NAME_IID, interner.iid(StringTable::ComputeArgName, name));
            match value {
                ValueRef::Bool(value) => arg.varint(INT_VALUE, value.into()),
                ValueRef::Int(value) => arg.varint(INT_VALUE, value.cast_unsigned()),
                ValueRef::Uint(value) => arg.varint(UINT_VALUE, value),
                ValueRef::Float(value) => arg.fixed64(DOUBLE_VALUE, value.to_bits()),
                ValueRef::Text(text) => {
                    arg.varint(STRING_VALUE_IID, interner.iid(StringTable::Text, text))
                }
            }
        });
    }
}
