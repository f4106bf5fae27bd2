//! Reads args in their two encodings, and takes back out those that stand for a record's fields.

use super::limits::{MAX_ARGS, TOO_MANY_ARGS};
use super::sequence::SequenceState;
use super::wire::{Damage, Decoded, FieldReader, each, pick};
use crate::trace::activity::{Api, Arg, Call, CorrelationId, Role, StreamId, Value};
use crate::trace::correlate::{CallLinks, EventRecord};
use crate::trace::encode::limits::MAX_NESTED_NAME_BYTES;
use crate::trace::proto::field::{debug_annotation, extra_compute_arg, track_event};

/// Args may nest this deep. The encoder nests them three deep, as in `launch.grid_size.x`.
const MAX_DEPTH: usize = 8;

/// Appends the debug annotations among the fields of a `TrackEvent`.
pub fn annotations(event: &[u8], sequence: &SequenceState, args: &mut Vec<Arg>) -> Decoded {
    each(event, track_event::DEBUG_ANNOTATIONS, |field| annotation(field.bytes, sequence, 0, args))
}

fn annotation(
    bytes: &[u8],
    sequence: &SequenceState,
    depth: usize,
    args: &mut Vec<Arg>,
) -> Decoded {
    use debug_annotation::*;
    let [name] = pick(bytes, [NAME_IID])?;
    let name = sequence.annotation_names.get(name.value)?;
    let mut unread = FieldReader(bytes);
    while let Some(field) = unread.field()? {
        let value = match field.number {
            BOOL_VALUE => Value::Bool(field.value != 0),
            UINT_VALUE => Value::Uint(field.value),
            INT_VALUE => Value::Int(field.value.cast_signed()),
            DOUBLE_VALUE => Value::Float(f64::from_bits(field.value)),
            STRING_VALUE_IID => Value::Text(sequence.texts.get(field.value)?.clone()),
            DICT_ENTRIES if depth == MAX_DEPTH => return Err(Damage("args nest more than 8 deep")),
            DICT_ENTRIES => {
                let first = args.len();
                annotation(field.bytes, sequence, depth + 1, args)?;
                for inner in &mut args[first..] {
                    if name.len() + 1 + inner.name.len() > MAX_NESTED_NAME_BYTES {
                        return Err(Damage("it is over the limit of 256 bytes for a nested name"));
                    }
                    inner.name = format!("{name}.{}", inner.name).into();
                }
                continue;
            }
            _ => continue,
        };
        push(args, Arg { name: name.clone(), value })?;
    }
    Ok(())
}

#[inline]
fn push(args: &mut Vec<Arg>, arg: Arg) -> Decoded {
    if args.len() >= MAX_ARGS {
        return Err(TOO_MANY_ARGS);
    }
    args.push(arg);
    Ok(())
}

/// Appends the `ExtraComputeArg`s in the field `number` of `message`.
#[inline]
pub fn compute_args(
    message: &[u8],
    number: u32,
    sequence: &SequenceState,
    args: &mut Vec<Arg>,
) -> Decoded {
    use extra_compute_arg::*;
    each(message, number, |arg| {
        let (mut name, mut value) = (0, Value::Uint(0));
        let mut unread = FieldReader(arg.bytes);
        while let Some(field) = unread.field()? {
            match field.number {
                NAME_IID => name = field.value,
                UINT_VALUE => value = Value::Uint(field.value),
                INT_VALUE => value = Value::Int(field.value.cast_signed()),
                DOUBLE_VALUE => value = Value::Float(f64::from_bits(field.value)),
                STRING_VALUE_IID => value = Value::Text(sequence.texts.get(field.value)?.clone()),
                _ => {}
            }
        }
        push(args, Arg { name: sequence.compute_arg_names.get(name)?.clone(), value })
    })
}

/// Moves the args that the encoder's `of_call` wrote back into a call and its links. The other args
/// stay in `args`.
pub fn into_call(args: &mut Vec<Arg>, call: &mut Call, links: &mut CallLinks) {
    // A trace has a number's digits, but not which runtime gave it.
    let correlation = |number| Some(CorrelationId::new(Api::Custom, number));
    let no_record = EventRecord { stream: None, correlation: None };
    args.retain(|arg| {
        let Value::Uint(number) = arg.value else { return true };
        match &*arg.name {
            "correlation" if matches!(call.role, Role::RecordEvent | Role::RecordContextEvent) => {
                call.correlation = correlation(number);
            }
            "wait_on_stream" => {
                let stream = StreamId::new(Api::Custom, number);
                links.waits_on.get_or_insert(no_record).stream = Some(stream);
            }
            "wait_on_cuda_event_record_corr_id" => {
                links.waits_on.get_or_insert(no_record).correlation = correlation(number);
            }
            "status" if number != 0 => call.status = number as u32,
            "untimed_work" => links.untimed = number as u32,
            _ => return true,
        }
        false
    });
}
