//! NCCL's calls, from the NVTX ranges that it opens around them.
//!
//! Their payloads have the operation, the size and, from NCCL 2.25, the communicator. The profiler
//! plugin adds what they lack, where NCCL has loaded it.

pub mod offer;
pub mod plugin;

use super::nvtx::{Payloads, Structured};
use crate::trace::activity::Operation;
use crate::tracer::backend::collectives::{self, Grouping, Request, communicators};
use crate::tracer::intake::Domain;

/// NCCL's ids for its schemas count from here, and are never reused.
const FIRST_SCHEMA: u64 = 1 << 24;
const INIT_RANK: [u64; 3] = [0, 11, 12];
const INIT_ALL: u64 = 1;
const DESTROY: [u64; 2] = [2, 3];

#[inline]
pub fn owns(domain: Domain) -> bool {
    domain.is_some_and(|name| **name == *"NCCL")
}

pub fn on_push(function: &[u8], payloads: Payloads<'_>) {
    collectives::enter(match function {
        b"ncclGroupStart" => Grouping::Start,
        b"ncclGroupEnd" | b"ncclGroupSimulateEnd" => Grouping::End { is_by_id: true },
        _ => Grouping::None,
    });
    for payload in payloads.iter() {
        match request_in(&payload) {
            Some(request) => plugin::pass_on(request),
            None => _ = follow_membership(&payload),
        }
    }
}

/// A communicator's id is known only once it is made, and so comes with the range's end.
pub fn on_pop(payloads: Payloads<'_>) {
    payloads.iter().for_each(|payload| _ = follow_membership(&payload));
    collectives::leave();
}

fn request_in(payload: &Structured<'_>) -> Option<Request> {
    let operation = match payload.id.checked_sub(FIRST_SCHEMA)? {
        4 => Operation::AllGather,
        5 => Operation::AllReduce,
        6 => Operation::Broadcast,
        7 => Operation::ReduceScatter,
        8 => Operation::Reduce,
        9 => Operation::Send,
        10 => Operation::Receive,
        16 => Operation::AllToAll,
        17 => Operation::Gather,
        18 => Operation::Scatter,
        _ => return None,
    };
    Some(Request {
        operation,
        communicator: communicator_in(payload),
        bytes: payload.field("Message size [bytes]").or(payload.field("Bytes"))?.u64(0).ok()?,
        other_rank: number(payload, "Peer rank").or_else(|| number(payload, "Root")),
        reduction: number(payload, "Reduction operation"),
        ..Request::default()
    })
}

/// A split's payload is left out: it has the parent's rank and size.
fn follow_membership(payload: &Structured<'_>) -> Option<()> {
    let (id, rank) = (communicator_in(payload)?, number(payload, "Rank"));
    match payload.id.checked_sub(FIRST_SCHEMA)? {
        INIT_ALL => {
            let size = number(payload, "No. of devices")?;
            (0..size).for_each(|rank| communicators::join(id, rank, size));
        }
        schema if INIT_RANK.contains(&schema) => {
            communicators::join(id, rank?, number(payload, "No. of ranks")?);
        }
        schema if DESTROY.contains(&schema) => communicators::quit(id, rank?),
        _ => {}
    }
    Some(())
}

/// It is 0 for a null communicator, and for one that is still being made in the background.
fn communicator_in(payload: &Structured<'_>) -> Option<u64> {
    payload.field("NCCL communicator ID")?.u64(0).ok().filter(|&id| id != 0)
}

fn number(payload: &Structured<'_>, name: &str) -> Option<u32> {
    payload.field(name)?.u32(0).ok()
}
