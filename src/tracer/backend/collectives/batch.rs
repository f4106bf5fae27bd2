//! Merges the requests of a group as NCCL and RCCL do, into one kernel for each communicator.

use smallvec::SmallVec;

use super::CollectiveRequest;
use super::communicators::RequestPosition;
use crate::trace::activity::{Collective, Operation};

/// The names of the values of `ncclRedOp_t`.
const REDUCTIONS: [&str; 5] = ["sum", "prod", "max", "min", "avg"];

/// A request, with the rank and the sequence number that its communicator gave it.
type NumberedRequest = (CollectiveRequest, RequestPosition);

/// Describes the kernels that `requests` become, in the order of their launches.
///
/// `is_by_id` says that the library launches them in the order of the communicators' ids. Otherwise
/// the order is unknown, and a group with several communicators is described only as mixed.
pub fn by_kernel(requests: &[NumberedRequest], is_by_id: bool) -> Box<[Collective]> {
    let mut kernels = SmallVec::<[SmallVec<[&NumberedRequest; 4]>; 2]>::new();
    let owner = |(request, position): &NumberedRequest| (request.communicator, position.rank);
    for numbered in requests {
        match kernels.iter_mut().find(|kernel| owner(kernel[0]) == owner(numbered)) {
            Some(kernel) => kernel.push(numbered),
            None => kernels.push(SmallVec::from_elem(numbered, 1)),
        }
    }
    kernels.sort_by_key(|kernel| kernel[0].0.communicator);
    if !is_by_id && common(requests.iter().map(|(request, _)| request.communicator)).is_none() {
        return [Collective { operation: Operation::Mixed, ..Collective::default() }].into();
    }
    kernels.iter().map(|kernel| merge(kernel)).collect()
}

/// Describes the one kernel that serves `requests`, of which there is at least one.
fn merge(requests: &[&NumberedRequest]) -> Collective {
    let all = || requests.iter().map(|(request, _)| request);
    let &(CollectiveRequest { communicator, .. }, RequestPosition { size, rank, .. }) = requests[0];
    let operation = operation_of(requests);
    let other_rank = common(all().map(|request| request.other_rank)).flatten();
    let (peer, root) =
        if operation.is_point_to_point() { (other_rank, None) } else { (None, other_rank) };
    let (bytes, bytes_per_rank) = sizes(requests, operation);
    let reduction = common(all().map(|request| request.reduction)).flatten();
    // NCCL's plugin reports the algorithm and the protocol for a communicator and not for a call,
    // so they are stored with the communicator's latest request.
    let details = &requests[requests.len() - 1].0.details;
    Collective {
        operation,
        bytes,
        bytes_per_rank,
        communicator: communicator.map(|id| format!("{id:#x}").into()),
        group_size: size,
        group_rank: rank,
        peer,
        root,
        sequence: numbering_request(requests, operation).1.sequence,
        replay: None,
        grouped_calls: if requests.len() > 1 { Some(requests.len() as u32) } else { None },
        data_type: common(all().map(|request| &request.details.data_type)).cloned().flatten(),
        reduction: reduction.and_then(|code| Some((*REDUCTIONS.get(code as usize)?).into())),
        algorithm: details.algorithm.clone(),
        protocol: details.protocol.clone(),
    }
}

/// Returns the one operation that `requests` amount to.
fn operation_of(requests: &[&NumberedRequest]) -> Operation {
    let operations = || requests.iter().map(|(request, _)| request.operation);
    let sends = operations().filter(|&operation| operation == Operation::Send).count();
    match common(operations()) {
        Some(operation) => operation,
        None if !operations().all(Operation::is_point_to_point) => Operation::Mixed,
        // Frameworks write an all-to-all as a send to every rank, including the sender's own.
        None if requests[0].1.size == Some(sends as u32) && requests.iter().any(is_to_itself) => {
            Operation::AllToAllV
        }
        None => Operation::SendReceive,
    }
}

/// Returns the kernel's total bytes and its bytes for each rank, of which at most one is set. Some
/// operations state only one rank's share, and their total needs the communicator's size.
fn sizes(requests: &[&NumberedRequest], operation: Operation) -> (Option<u64>, Option<u64>) {
    let sum = |is_counted: &dyn Fn(Operation) -> bool| {
        let counted = requests.iter().filter(|(request, _)| is_counted(request.operation));
        counted.fold(0, |sum: u64, (request, _)| sum.saturating_add(request.bytes))
    };
    let sent = sum(&|operation| operation == Operation::Send);
    let received = sum(&|operation| operation == Operation::Receive);
    let shares = sum(&Operation::has_shares);
    let whole = sum(&|operation| !operation.has_shares() && !operation.is_point_to_point());
    let messages = if operation == Operation::AllToAllV { sent } else { sent.max(received) };
    let whole = whole.saturating_add(messages);
    match requests[0].1.size {
        Some(ranks) => (Some(whole.saturating_add(shares.saturating_mul(ranks.into()))), None),
        None if shares == 0 => (Some(whole), None),
        None if whole == 0 => (None, Some(shares)),
        None => (None, None),
    }
}

/// Returns the request whose sequence number the kernel gets. The other ranks must pick the
/// matching request, so that the kernel has the same number on all of them.
fn numbering_request<'a>(
    requests: &[&'a NumberedRequest],
    operation: Operation,
) -> &'a NumberedRequest {
    let gives_number = |numbered @ (request, position): &&NumberedRequest| match operation {
        Operation::AllToAllV => is_to_itself(numbered),
        // Both ranks pick the message that goes from the lower rank to the higher one.
        Operation::SendReceive => {
            (request.operation == Operation::Send) == (position.rank < request.other_rank)
        }
        _ => !request.operation.is_point_to_point(),
    };
    requests.iter().copied().find(gives_number).unwrap_or(requests[0])
}

fn is_to_itself((request, position): &&NumberedRequest) -> bool {
    request.operation == Operation::Send && request.other_rank == position.rank
}

/// Returns the value that all the items share, or `None` if they differ or there are none.
fn common<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    if values.all(|value| value == first) { Some(first) } else { None }
}
