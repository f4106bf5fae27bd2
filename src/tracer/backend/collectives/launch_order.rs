//! The order in which NCCL and RCCL launch the requests of a group.
//!
//! `ncclGroupCommJoin` keeps the ranks of a communicator together, and puts each new one in front of
//! the others. So they are launched in the reverse order of their first calls, in every release.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::trace::activity::{CollectiveBatch, CollectiveRequest};

/// The order in which a library launches the communicators of a group.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CommunicatorOrder {
    /// NCCL sorts them by their hashes, which are our ids, from 2.26 on.
    ById,
    /// Earlier releases keep the order of their first calls.
    ByCall,
    /// The release of NCCL is not known, so the order is known only where those two agree.
    ByIdOrCall,
    /// Later releases of RCCL sort them by hashes that we do not see.
    #[default]
    Unknown,
}

/// Sorts `requests` for the worker. `reported` has communicators and ranks in the order in which the
/// library said that it launched them, which counts for more than the order of the calls.
pub fn batch_of(
    requests: &[CollectiveRequest],
    order: CommunicatorOrder,
    reported: &[(u64, u32)],
) -> CollectiveBatch {
    if requests.len() == 1 {
        let requests = requests.into();
        return CollectiveBatch { requests, is_in_launch_order: true, is_correction: false };
    }
    // These have the index of the first call of each communicator, and of each rank.
    let (mut communicators, mut ranks) = (FxHashMap::default(), FxHashMap::default());
    let mut sorted = Box::<[_]>::from(requests);
    for (index, request) in requests.iter().enumerate() {
        communicators.entry(request.communicator).or_insert(index);
        ranks.entry((request.communicator, request.rank)).or_insert(index);
    }
    sorted.sort_by_cached_key(|&CollectiveRequest { communicator, rank, .. }| {
        let id = communicator.filter(|_| order == CommunicatorOrder::ById);
        let turn = reported.iter().position(|&launched| Some(launched) == communicator.zip(rank));
        (id, communicators[&communicator], turn, Reverse(ranks[&(communicator, rank)]))
    });
    let is_in_launch_order = match order {
        CommunicatorOrder::ById | CommunicatorOrder::ByCall => true,
        CommunicatorOrder::ByIdOrCall => sorted.is_sorted_by_key(|request| request.communicator),
        CommunicatorOrder::Unknown => communicators.len() == 1,
    };
    CollectiveBatch { requests: sorted, is_in_launch_order, is_correction: false }
}
