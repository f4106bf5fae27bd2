//! Follows RCCL's calls, which the SDK reports with their arguments in ROCm 6.3 and later.
//!
//! RCCL gives a communicator no id that all its ranks share. So we make one, by hashing the
//! arguments that every rank passed to create the communicator.
#![allow(unsafe_code)]

use std::hash::{BuildHasher, Hash};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::sdk::ARGUMENTS;
use crate::os::library::Library;
use crate::os::per_process::PerProcess;
use crate::os::{self, lock, process};
use crate::trace::activity::{CollectiveRequest, LocalRank, Operation, RequestDetails};
use crate::tracer::backend::collectives::communicators::{self, MAX_COMMUNICATORS};
use crate::tracer::backend::collectives::{self, CommunicatorOrder, Grouping};
use crate::tracer::backend::record::{Malformed, RecordBytes};

const SUCCESS: u32 = 0;
const IN_PROGRESS: u32 = 7;
/// The name and size in bytes of each data type, indexed by `ncclDataType_t`.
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

/// A function of RCCL that we follow, classified by what it does.
#[derive(Clone, Copy)]
pub enum RcclFunction {
    Communicate(Operation, ArgumentOffsets),
    Group(Grouping),
    InitRank,
    InitAll,
    Split,
    Destroy,
}

/// The offsets of the arguments of a collective, a send or a receive.
#[derive(Clone, Copy)]
pub struct ArgumentOffsets {
    /// For `ncclAllToAllv`, this argument is a pointer to an array with a count for each rank.
    count: usize,
    data_type: usize,
    reduction: Option<usize>,
    other_rank: Option<usize>,
    communicator: usize,
}

impl RcclFunction {
    /// Returns `None` for a function that we do not follow.
    pub fn named(name: &str) -> Option<Self> {
        let at = |count, data_type, reduction, other_rank, communicator| {
            let offsets = ArgumentOffsets { count, data_type, reduction, other_rank, communicator };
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
            "GroupEnd" => Self::Group(Grouping::End(CommunicatorOrder::Unknown)),
            "CommInitRank" | "CommInitRankConfig" => Self::InitRank,
            "CommInitAll" => Self::InitAll,
            "CommSplit" => Self::Split,
            "CommDestroy" | "CommAbort" => Self::Destroy,
            _ => return None,
        })
    }
}

/// What we know about one `ncclComm` of this process.
#[derive(Clone, Copy)]
struct RcclCommunicator {
    id: u64,
    /// For a communicator that was made by a split, this is `None` until its first use.
    rank_and_size: Option<(u32, u32)>,
    /// How often the communicator has been split, which goes into the ids of its children.
    splits: u64,
}

/// Locks the table of communicators, which is keyed by the address of each `ncclComm`.
fn known_communicators() -> MutexGuard<'static, FxHashMap<u64, RcclCommunicator>> {
    static COMMUNICATORS: PerProcess<Mutex<FxHashMap<u64, RcclCommunicator>>> = PerProcess::empty();
    lock(COMMUNICATORS.get_or_init(Mutex::default))
}

/// # Safety
/// `payload` is that of a call of `function` in progress.
pub unsafe fn on_call(
    function: RcclFunction,
    is_enter: bool,
    payload: RecordBytes,
) -> Result<(), Malformed> {
    let arguments = RecordBytes(payload.0.get(ARGUMENTS..).unwrap_or_default());
    if !is_enter {
        collectives::leave();
        let has_failed =
            ![SUCCESS, IN_PROGRESS].contains(&payload.u32(payload.0.len().saturating_sub(8))?);
        // SAFETY: these are the arguments of a call of `function` that has just succeeded.
        return if has_failed { Ok(()) } else { unsafe { follow_membership(function, arguments) } };
    }
    let grouping = match function {
        RcclFunction::Group(grouping) => grouping,
        _ => Grouping::None,
    };
    collectives::enter(grouping);
    if let RcclFunction::Communicate(operation, offsets) = function {
        // SAFETY: the call is in progress, and `offsets` describes this function's arguments.
        collectives::request(unsafe { read_request(operation, offsets, arguments) }?);
    }
    Ok(())
}

/// # Safety
/// `arguments` are those of a call in progress, and `at` says where they are.
unsafe fn read_request(
    operation: Operation,
    at: ArgumentOffsets,
    arguments: RecordBytes,
) -> Result<CollectiveRequest, Malformed> {
    // SAFETY: the program is passing this address to RCCL as a communicator.
    let communicator = unsafe { look_up(arguments.u64(at.communicator)?) };
    let (rank, size) = communicator.and_then(|communicator| communicator.rank_and_size).unzip();
    let count = match (operation, arguments.u64(at.count)?) {
        (Operation::AllToAllV, counts) => {
            // SAFETY: the program passed a count for each rank.
            let count_for = |rank| unsafe { word_at(counts, rank) };
            (0..size.unwrap_or(0)).filter_map(count_for).fold(0, u64::saturating_add)
        }
        (_, count) => count,
    };
    let data_type = DATA_TYPES.get(arguments.u32(at.data_type)? as usize);
    let mut details = RequestDetails::default();
    if let Some(&(name, _)) = data_type
        && crate::tracer::intake::recording().is_some()
    {
        details.data_type = Some(name.into());
    }
    let number = |offset: Option<usize>| offset.map(|offset| arguments.u32(offset)).transpose();
    Ok(CollectiveRequest {
        operation,
        communicator: communicator.map(|communicator| communicator.id),
        rank,
        bytes: count.saturating_mul(data_type.map_or(0, |&(_, bytes)| bytes)),
        other_rank: number(at.other_rank)?,
        reduction: number(at.reduction)?,
        details,
        ..CollectiveRequest::default()
    })
}

/// Updates the table of communicators after a call that created or destroyed some.
///
/// # Safety
/// `arguments` are those of a call of `function` that has just succeeded.
unsafe fn follow_membership(
    function: RcclFunction,
    arguments: RecordBytes,
) -> Result<(), Malformed> {
    // SAFETY: the call has succeeded, so it has written its communicators to that array.
    let made = |offset, index| Ok(unsafe { word_at(arguments.u64(offset)?, index) });
    match function {
        RcclFunction::InitRank => {
            let (size, rank) = (arguments.u32(8)?, arguments.u32(140)?);
            remember(made(0, 0)?, hash(arguments.array::<128>(12)?), Some((rank, size)));
        }
        RcclFunction::InitAll => {
            let (size, id) = (arguments.u32(8)?, os::random());
            for rank in 0..size {
                remember(made(0, rank)?, id, Some((rank, size)));
            }
        }
        RcclFunction::Split => {
            let mut known = known_communicators();
            let Some(parent) = known.get_mut(&arguments.u64(0)?) else { return Ok(()) };
            parent.splits += 1;
            let id = hash((parent.id, parent.splits, arguments.u32(8)?));
            drop(known);
            remember(made(16, 0)?, id, None);
        }
        RcclFunction::Destroy => {
            let gone = known_communicators().remove(&arguments.u64(0)?);
            if let Some(RcclCommunicator { id, rank_and_size: Some((rank, _)), .. }) = gone {
                communicators::leave(id, rank);
            }
        }
        RcclFunction::Communicate(..) | RcclFunction::Group(_) => {}
    }
    Ok(())
}

fn remember(address: Option<u64>, id: u64, rank_and_size: Option<(u32, u32)>) {
    let mut known = known_communicators();
    if let Some(address) = address
        && address != 0
        && known.len() < MAX_COMMUNICATORS
    {
        known.insert(address, RcclCommunicator { id, rank_and_size, splits: 0 });
        if let Some((rank, size)) = rank_and_size {
            communicators::join(id, LocalRank { rank, device: None }, size);
        }
    }
}

/// Returns the communicator at `address`, and asks RCCL for its rank and size if they are unknown.
///
/// # Safety
/// The program is passing `address` to RCCL as a communicator.
unsafe fn look_up(address: u64) -> Option<RcclCommunicator> {
    let communicator = *known_communicators().get(&address)?;
    if communicator.rank_and_size.is_some() {
        return Some(communicator);
    }
    let library = process::mapped_library("librccl.so").and_then(Library::already_loaded);
    let ask = |name| {
        type Query = unsafe extern "C" fn(u64, &mut u32) -> u32;
        let mut answer = 0;
        // SAFETY: both functions have this signature, and `address` is a live communicator.
        let status =
            unsafe { library.as_ref()?.function::<Query>(name).ok()?(address, &mut answer) };
        if status == SUCCESS { Some(answer) } else { None }
    };
    let rank_and_size = ask("ncclCommUserRank").zip(ask("ncclCommCount"));
    // If RCCL gives no answer, the communicator is forgotten, so that we do not ask at every call.
    known_communicators().remove(&address);
    let (rank, size) = rank_and_size?;
    communicators::join(communicator.id, LocalRank { rank, device: None }, size);
    Some(
        *known_communicators()
            .entry(address)
            .or_insert(RcclCommunicator { rank_and_size, ..communicator }),
    )
}

/// Hashes without a random key, so that every rank gets the same result.
fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// # Safety
/// `array` is 0, or the address of more than `index` words.
unsafe fn word_at(array: u64, index: u32) -> Option<u64> {
    let first = ptr::with_exposed_provenance::<u64>(array as usize);
    if first.is_null() {
        return None;
    }
    // SAFETY: the array has more than `index` words.
    Some(unsafe { first.add(index as usize).read() })
}
