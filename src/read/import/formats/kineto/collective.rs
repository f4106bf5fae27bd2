//! Reads what PyTorch's profiler says about a collective, among the args of its kernel.

use crate::read::import::document::store::{ArgsId, Scalar, Store};
use crate::trace::activity::{Collective, Name, Operation};

/// Each row has PyTorch's name for a type, NCCL's name for it, and its size in bytes.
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

/// Returns the collective without its sequence number, or `None` if the kernel is no collective.
pub fn from_shared_args(store: &Store, args: ArgsId) -> Option<Collective> {
    let operation = Operation::in_name(&text(store, args, "Collective name")?);
    let number = |name| store.number_arg(args, name);
    let small_number = |name| u32::try_from(number(name)?).ok();
    let data_type = text(store, args, "dtype").and_then(|name| data_type(&name));
    let (sent, received) = (number("In msg nelems"), number("Out msg nelems"));
    let elements = if operation == Operation::AllToAllV { sent } else { sent.max(received) };
    // The peer is a rank in the whole job, so the file's own rank is the message's other end. Kineto
    // does not copy the operator's `Rank` to the kernel, and for a message that is the peer anyway.
    let peer = small_number("Dst Rank").or(small_number("Src Rank"));
    Some(Collective {
        operation,
        bytes: elements.zip(data_type).map(|(elements, (_, size))| elements.saturating_mul(size)),
        communicator: communicator(store, args),
        group_size: small_number("Group size"),
        peer: if operation.is_point_to_point() { peer } else { None },
        data_type: data_type.map(|(name, _)| name.into()),
        ..Collective::default()
    })
}

/// Returns `shared` with the sequence number of one kernel. A send or a receive gets none, because
/// PyTorch counts the messages to all peers together, so the two ends would disagree.
pub fn with_sequence(shared: &Collective, store: &Store, args: ArgsId) -> Collective {
    let mut collective = shared.clone();
    if !shared.operation.is_point_to_point() {
        collective.sequence = store.number_arg(args, "Seq");
    }
    collective
}

/// Returns NCCL's name for a type, and its size.
fn data_type(name: &str) -> Option<(&'static str, u64)> {
    // The 8-bit floats come in several flavours, such as `Float8_e4m3fnuz`.
    let is_it = |known: &str| name == known || known.contains('_') && name.starts_with(known);
    let &(_, nccl_name, size) = DATA_TYPES.iter().find(|(known, ..)| is_it(known))?;
    Some((nccl_name, size))
}

/// Returns the same for a type as the inputs of an operator spell it.
pub fn data_type_in_cpp(name: &str) -> Option<(&'static str, u64)> {
    data_type(match name {
        "bool" => "Bool",
        "unsigned char" => "Byte",
        "signed char" => "Char",
        "short" | "short int" => "Short",
        "int" => "Int",
        "long" | "long int" => "Long",
        "float" => "Float",
        "double" => "Double",
        other => other.strip_prefix("c10::")?,
    })
}

/// Groups that were split from one group can share a name, so their first rank is added to it.
fn communicator(store: &Store, args: ArgsId) -> Option<Name> {
    let name = text(store, args, "Process Group Name")?;
    let ranks = text(store, args, "Process Group Ranks").unwrap_or_default();
    Some(match ranks.split(['[', ',', ']']).nth(1).map(str::trim) {
        None | Some("" | "0") => name,
        Some(first) => format!("{name}@{first}").into(),
    })
}

/// Returns an arg as text. A file that went through a data frame spells the text "0" as a number.
fn text(store: &Store, args: ArgsId, name: &str) -> Option<Name> {
    match store.arg(args, name)? {
        Scalar::Text(text) => Some(store.text(text).clone()),
        other => Some(store.number(other)?.to_string().into()),
    }
}
