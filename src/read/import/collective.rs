//! What PyTorch's profiler says of a collective, among the args of its kernel.

use crate::trace::activity::{Args, Collective, Name, Operation, Value};

/// The arg that such a kernel has.
const NAME: &str = "Collective name";

/// PyTorch's names of types, with NCCL's and the sizes.
const DATA_TYPES: [(&str, &str, u64); 16] = [
    ("Bool", "bool", 1),
    ("Byte", "uint8", 1),
    ("Char", "int8", 1),
    ("Short", "int16", 2),
    ("Int", "int32", 4),
    ("UInt32", "uint32", 4),
    ("Long", "int64", 8),
    ("UInt64", "uint64", 8),
    ("Half", "float16", 2),
    ("BFloat16", "bfloat16", 2),
    ("Float", "float32", 4),
    ("Double", "float64", 8),
    ("ComplexFloat", "complex64", 8),
    ("ComplexDouble", "complex128", 16),
    ("Float8_e4m3", "float8e4m3", 1),
    ("Float8_e5m2", "float8e5m2", 1),
];

pub fn is_collective(args: &Args) -> bool {
    args.get(NAME).is_some()
}

pub fn from_kineto(args: &Args) -> Option<Collective> {
    let operation = Operation::in_name(&text(args, NAME)?);
    let small = |name| number(args, name).and_then(|it| u32::try_from(it).ok());
    // The types of one byte come in several flavours, such as `Float8_e4m3fnuz`.
    let data_type = text(args, "dtype").and_then(|name| {
        DATA_TYPES.iter().find(|it| *name == *it.0 || it.0.contains('_') && name.starts_with(it.0))
    });
    let [sent, received] = ["In msg nelems", "Out msg nelems"].map(|name| number(args, name));
    let elements = if operation == Operation::AllToAllV { sent } else { sent.max(received) };
    Some(Collective {
        operation,
        bytes: elements.zip(data_type).map(|(elements, it)| elements.saturating_mul(it.2)),
        communicator: communicator(args),
        group_size: small("Group size"),
        group_rank: small("Rank"),
        peer: small("Dst Rank").or(small("Src Rank")).filter(|_| operation.is_point_to_point()),
        // For messages PyTorch counts with all peers together, so the two ends disagree.
        sequence: number(args, "Seq").filter(|_| !operation.is_point_to_point()),
        data_type: data_type.map(|it| it.1.into()),
        ..Collective::default()
    })
}

/// Groups that were split from one can share their name, but not their first rank.
fn communicator(args: &Args) -> Option<Name> {
    let name = text(args, "Process Group Name")?;
    let ranks = text(args, "Process Group Ranks").unwrap_or_default();
    Some(match ranks.split(['[', ',', ']']).nth(1).map(str::trim) {
        None | Some("" | "0") => name,
        Some(first) => format!("{name}@{first}").into(),
    })
}

/// A file that went through a data frame spells numbers as text or floats, and text as numbers.
fn text(args: &Args, name: &str) -> Option<Name> {
    match args.get(name)? {
        Value::Text(text) => Some(text.clone()),
        _ => Some(number(args, name)?.to_string().into()),
    }
}

fn number(args: &Args, name: &str) -> Option<u64> {
    match *args.get(name)? {
        Value::Uint(number) => Some(number),
        Value::Float(number) => super::json::whole_from_float(number),
        Value::Text(ref text) => text.parse().ok(),
        Value::Bool(_) | Value::Int(_) => None,
    }
}
