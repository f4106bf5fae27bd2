//! What a program asks of NCCL or RCCL, before it is known which GPU work carries it out.

use std::sync::Arc;

use super::{Name, Operation};

/// The requests that one call into the library launches: its own, or those of the group that it ends.
#[derive(Clone, Debug, Default)]
pub struct CollectiveBatch {
    /// The requests of a communicator lie together. Within those, the requests of each known rank
    /// lie together, and the ranks are in the order of their launches.
    pub requests: Box<[CollectiveRequest]>,
    /// Whether the communicators are known to be in the order of their launches too.
    pub is_in_launch_order: bool,
    /// Whether this replaces the batch that has the same time, with what the library said later.
    pub is_correction: bool,
}

/// One call of a collective, or one send or receive.
#[derive(Clone, Debug, Default)]
pub struct CollectiveRequest {
    pub operation: Operation,
    pub communicator: Option<u64>,
    pub group_size: Option<u32>,
    /// The calling rank. NCCL does not always say which of a process's ranks that is.
    pub rank: Option<u32>,
    /// The communicator's ranks in this process, if it is known to have several.
    pub local_ranks: Option<Arc<[LocalRank]>>,
    /// The number of earlier collectives. For a send or a receive, it is the number of earlier
    /// messages in the same direction with the same peer.
    pub sequence: Option<u64>,
    /// Whether `sequence` counts the calls of all the ranks in this process together.
    pub is_sequence_shared: bool,
    /// The size of the data. For an operation that splits it among ranks, this is one rank's share.
    pub bytes: u64,
    /// The peer of a send or a receive, or the root of a collective that has one.
    pub other_rank: Option<u32>,
    /// The reduction, as a value of `ncclRedOp_t`.
    pub reduction: Option<u32>,
    pub details: RequestDetails,
}

/// The facts about a request that NVTX's payloads lack. NCCL's plugin supplies them, and RCCL's
/// arguments supply the data type.
#[derive(Clone, Debug, Default)]
pub struct RequestDetails {
    pub data_type: Option<Name>,
    pub algorithm: Option<Name>,
    pub protocol: Option<Name>,
}

/// A rank that this process has in a communicator.
#[derive(Clone, Copy, Debug)]
pub struct LocalRank {
    pub rank: u32,
    /// The ordinal of the rank's GPU.
    pub device: Option<u32>,
}

impl CollectiveRequest {
    /// Returns whether the library discards the request, as it does a collective with no data.
    pub fn is_discarded(&self) -> bool {
        let has_messages =
            self.operation.is_point_to_point() || self.operation == Operation::AllToAllV;
        self.bytes == 0 && !has_messages
    }

    /// Returns whether this is a collective of one rank. The library carries that out during the
    /// call itself, even inside a group.
    pub fn is_solitary(&self) -> bool {
        self.group_size == Some(1) && !self.operation.is_point_to_point()
    }

    /// Returns whether NCCL may carry the request out on the copy engines, with no kernel.
    pub fn may_use_copy_engines(&self) -> bool {
        use Operation::*;
        matches!(self.operation, AllGather | AllToAll | Gather | Scatter)
    }

    /// Returns the communicator's rank on the GPU with this ordinal, if exactly one is there.
    pub fn local_rank_on(&self, device: u32) -> Option<u32> {
        let mut ranks = self.local_ranks.as_ref()?.iter().filter(|it| it.device == Some(device));
        let first = ranks.next()?;
        if ranks.next().is_none() { Some(first.rank) } else { None }
    }
}
