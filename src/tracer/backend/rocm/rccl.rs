//! RCCL's calls, which the SDK reports with their arguments from ROCm 6.3.
//!
//! RCCL tells no id of a communicator. Ours is a hash of what all its ranks were given to make it.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, Hash};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::sdk::ARGUMENTS;
use crate::os::library::Library;
use crate::os::per_process::PerProcess;
use crate::os::{self, lock, process};
use crate::trace::activity::Operation;
use crate::tracer::backend::collectives::communicators::{self, MAX_COMMUNICATORS};
use crate::tracer::backend::collectives::{self, Details, Grouping, Request};
use crate::tracer::backend::record::{Malformed, Record};

const SUCCESS: u32 = 0;
const IN_PROGRESS: u32 = 7;
/// By `ncclDataType_t`, with their sizes.
const DATA_TYPES: [(&str, u64); 12] = [
    ("int8", 1),
    ("uint8", 1),
    ("int32", 4),
    ("uint32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("bfloat16", 2),
    ("float8e4m3", 1),
    ("float8e5m2", 1),
];

#[derive(Clone, Copy)]
pub enum Function {
    Communicate(Operation, Offsets),
    Group(Grouping),
    InitRank,
    InitAll,
    Split,
    Destroy,
}

/// Of a function's arguments. The count is that of `ncclAllToAllv`'s array of them.
#[derive(Clone, Copy)]
pub struct Offsets {
    count: usize,
    data_type: usize,
    reduction: Option<usize>,
    other_rank: Option<usize>,
    communicator: usize,
}

impl Function {
    /// None for one that we do not follow.
    pub fn named(name: &str) -> Option<Self> {
        let at = |count, data_type, reduction, other_rank, communicator| {
            let offsets = Offsets { count, data_type, reduction, other_rank, communicator };
            Self::Communicate(Operation::in_name(name), offsets)
        };
        Some(match name.strip_prefix("nccl")? {
            "AllGather" | "AllToAll" | "AlltoAll" => at(16, 24, None, None, 32),
            "AllReduce" | "ReduceScatter" => at(16, 24, Some(28), None, 32),
            "Broadcast" | "Gather" | "Scatter" => at(16, 24, None, Some(28), 32),
            "Reduce" => at(16, 24, Some(28), Some(32), 40),
            "Send" | "Recv" => at(8, 16, None, Some(20), 24),
            "AllToAllv" | "AlltoAllv" => at(8, 48, None, None, 56),
            "GroupStart" => Self::Group(Grouping::Start),
            "GroupEnd" => Self::Group(Grouping::End { is_by_id: false }),
            "CommInitRank" | "CommInitRankConfig" => Self::InitRank,
            "CommInitAll" => Self::InitAll,
            "CommSplit" => Self::Split,
            "CommDestroy" | "CommAbort" => Self::Destroy,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy)]
struct Handle {
    id: u64,
    /// Its rank and the communicator's size. A split's are asked for at its first use.
    place: Option<(u32, u32)>,
    splits: u64,
}

/// By the address of each `ncclComm`.
fn handles() -> MutexGuard<'static, FxHashMap<u64, Handle>> {
    static HANDLES: PerProcess<Mutex<FxHashMap<u64, Handle>>> = PerProcess::empty();
    lock(HANDLES.get_or_init(Mutex::default))
}

/// # Safety
/// `payload` is that of a call of `function` in progress.
pub unsafe fn on_call(
    function: Function,
    is_enter: bool,
    payload: Record,
) -> Result<(), Malformed> {
    let arguments = Record(payload.0.get(ARGUMENTS..).unwrap_or_default());
    if !is_enter {
        collectives::leave();
        let has_failed =
            ![SUCCESS, IN_PROGRESS].contains(&payload.u32(payload.0.len().saturating_sub(8))?);
        // SAFETY: the caller's promise.
        return if has_failed { Ok(()) } else { unsafe { follow_membership(function, arguments) } };
    }
    collectives::enter(if let Function::Group(grouping) = function {
        grouping
    } else {
        Grouping::None
    });
    if let Function::Communicate(operation, offsets) = function {
        // SAFETY: the caller's promise.
        collectives::request(unsafe { read_request(operation, offsets, arguments) }?);
    }
    Ok(())
}

/// # Safety
/// `arguments` are those of a call in progress, and `at` says where they are.
unsafe fn read_request(
    operation: Operation,
    at: Offsets,
    arguments: Record,
) -> Result<Request, Malformed> {
    // SAFETY: the caller's promise.
    let handle = unsafe { placed(arguments.u64(at.communicator)?) };
    let (rank, size) = handle.and_then(|handle| handle.place).unzip();
    let count = match (operation, arguments.u64(at.count)?) {
        (Operation::AllToAllV, counts) => {
            // SAFETY: the program passed a count for each rank.
            let count_for = |rank| unsafe { word_at(counts, rank) };
            (0..size.unwrap_or(0)).filter_map(count_for).fold(0, u64::saturating_add)
        }
        (_, count) => count,
    };
    let data_type = DATA_TYPES.get(arguments.u32(at.data_type)? as usize);
    let is_recording = crate::tracer::intake::recording().is_some();
    let number = |offset: Option<usize>| offset.map(|offset| arguments.u32(offset)).transpose();
    Ok(Request {
        operation,
        communicator: handle.map(|handle| handle.id),
        rank,
        bytes: count.saturating_mul(data_type.map_or(0, |it| it.1)),
        other_rank: number(at.other_rank)?,
        reduction: number(at.reduction)?,
        details: Details {
            data_type: data_type.filter(|_| is_recording).map(|it| it.0.into()),
            ..Details::default()
        },
    })
}

/// # Safety
/// `arguments` are those of a call of `function` that has just succeeded.
unsafe fn follow_membership(function: Function, arguments: Record) -> Result<(), Malformed> {
    // SAFETY: the caller's promise: the call has written its communicators there.
    let made = |offset, index| Ok(unsafe { word_at(arguments.u64(offset)?, index) });
    match function {
        Function::InitRank => {
            let (size, rank) = (arguments.u32(8)?, arguments.u32(140)?);
            remember(made(0, 0)?, hash(arguments.array::<128>(12)?), Some((rank, size)));
        }
        Function::InitAll => {
            let (size, id) = (arguments.u32(8)?, os::random());
            for rank in 0..size {
                remember(made(0, rank)?, id, Some((rank, size)));
            }
        }
        Function::Split => {
            let mut handles = handles();
            let Some(parent) = handles.get_mut(&arguments.u64(0)?) else { return Ok(()) };
            parent.splits += 1;
            let id = hash((parent.id, parent.splits, arguments.u32(8)?));
            drop(handles);
            remember(made(16, 0)?, id, None);
        }
        Function::Destroy => {
            let gone = handles().remove(&arguments.u64(0)?);
            if let Some(Handle { id, place: Some((rank, _)), .. }) = gone {
                communicators::quit(id, rank);
            }
        }
        Function::Communicate(..) | Function::Group(_) => {}
    }
    Ok(())
}

fn remember(address: Option<u64>, id: u64, place: Option<(u32, u32)>) {
    let mut handles = handles();
    if let Some(address) = address.filter(|&it| it != 0 && handles.len() < MAX_COMMUNICATORS) {
        handles.insert(address, Handle { id, place, splits: 0 });
        place.inspect(|&(rank, size)| communicators::join(id, rank, size));
    }
}

/// # Safety
/// The program is passing `address` to RCCL as a communicator.
unsafe fn placed(address: u64) -> Option<Handle> {
    let handle = *handles().get(&address)?;
    if handle.place.is_some() {
        return Some(handle);
    }
    let library = process::mapped_library("librccl.so").and_then(Library::already_loaded);
    let ask = |name| {
        type Query = unsafe extern "C" fn(u64, &mut u32) -> u32;
        let mut answer = 0;
        // SAFETY: this is the signature of both functions, and the caller's promise.
        let status =
            unsafe { library.as_ref()?.function::<Query>(name).ok()?(address, &mut answer) };
        (status == SUCCESS).then_some(answer)
    };
    let place = ask("ncclCommUserRank").zip(ask("ncclCommCount"));
    // Without an answer it is forgotten, rather than asked about at every call.
    handles().remove(&address);
    let (rank, size) = place?;
    communicators::join(handle.id, rank, size);
    Some(*handles().entry(address).or_insert(Handle { place, ..handle }))
}

/// Has no random key, so every rank gets the same.
fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// # Safety
/// `array` is 0, or the address of more than `index` words.
unsafe fn word_at(array: u64, index: u32) -> Option<u64> {
    let first = ptr::with_exposed_provenance::<u64>(array as usize);
    // SAFETY: the caller's promise.
    (array != 0).then(|| unsafe { first.add(index as usize).read() })
}
