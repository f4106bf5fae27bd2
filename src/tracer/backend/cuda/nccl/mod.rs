//! Learns of NCCL's calls from the NVTX ranges that NCCL opens around them.
//!
//! Their payloads have the operation, the size and, from NCCL 2.25, the communicator. The profiler
//! plugin adds what they lack, where NCCL has loaded it.

pub mod offer;
pub mod plugin;
mod release;

use super::nvtx::{Payloads, StructuredPayload};
use crate::trace::activity::{CollectiveRequest, LocalRank, Operation};
use crate::tracer::backend::collectives::{self, Grouping, communicators};
use crate::tracer::intake::Domain;

/// NCCL's schema ids start here, and are never reused. The constants below are offsets from this
/// one, for the functions that make and destroy communicators.
const FIRST_SCHEMA: u64 = 1 << 24;
const INIT_RANK: [u64; 3] = [0, 11, 12];
const INIT_ALL: u64 = 1;
const DESTROY: [u64; 2] = [2, 3];

/// Returns whether `domain` is NCCL's NVTX domain.
#[inline]
pub fn owns(domain: Domain) -> bool {
    domain.is_some_and(|name| **name == *"NCCL")
}

/// Handles the start of the range that NCCL opens around a call of `function`.
pub fn on_push(function: &[u8], payloads: Payloads<'_>) {
    if function.starts_with(b"ncclCommInit") {
        release::look_up();
    }
    collectives::enter(match function {
        b"ncclGroupStart" => Grouping::Start,
        b"ncclGroupEnd" | b"ncclGroupSimulateEnd" => Grouping::End(release::communicator_order()),
        _ => Grouping::None,
    });
    for payload in payloads.iter() {
        match request_in(&payload) {
            Some(request) => plugin::on_request(request),
            None => _ = follow_membership(&payload),
        }
    }
}

/// Handles the end of such a range. A new communicator's id is known only once it is made, so it
/// comes in these payloads.
pub fn on_pop(payloads: Payloads<'_>) {
    for payload in payloads.iter() {
        follow_membership(&payload);
    }
    collectives::leave();
}

/// Returns the request in `payload`, if it is that of a collective, a send or a receive.
fn request_in(payload: &StructuredPayload<'_>) -> Option<CollectiveRequest> {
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
    Some(CollectiveRequest {
        operation,
        communicator: communicator_in(payload),
        bytes: payload.field("Message size [bytes]").or(payload.field("Bytes"))?.u64(0).ok()?,
        other_rank: number(payload, "Peer rank").or_else(|| number(payload, "Root")),
        reduction: number(payload, "Reduction operation"),
        ..CollectiveRequest::default()
    })
}

/// Updates the table of communicators if `payload` is that of a call that makes or destroys one. A
/// split's payload is ignored, because it has the parent's rank and size.
fn follow_membership(payload: &StructuredPayload<'_>) -> Option<()> {
    let (id, rank) = (communicator_in(payload)?, number(payload, "Rank"));
    match payload.id.checked_sub(FIRST_SCHEMA)? {
        INIT_ALL => {
            let size = number(payload, "No. of devices")?;
            // The payload does not say which GPUs those are.
            (0..size)
                .for_each(|rank| communicators::join(id, LocalRank { rank, device: None }, size));
        }
        schema if INIT_RANK.contains(&schema) => {
            let rank = LocalRank { rank: rank?, device: number(payload, "CUDA device") };
            communicators::join(id, rank, number(payload, "No. of ranks")?);
        }
        schema if DESTROY.contains(&schema) => communicators::leave(id, rank?),
        _ => {}
    }
    Some(())
}

/// Returns the communicator's id. NCCL gives 0 for a null communicator, and for one that is still
/// being made in the background, and those have no id.
fn communicator_in(payload: &StructuredPayload<'_>) -> Option<u64> {
    payload.field("NCCL communicator ID")?.u64(0).ok().filter(|&id| id != 0)
}

fn number(payload: &StructuredPayload<'_>, name: &str) -> Option<u32> {
    payload.field(name)?.u32(0).ok()
}
