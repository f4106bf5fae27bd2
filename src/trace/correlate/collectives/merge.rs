//! Merges one rank's requests in a group into one collective, as NCCL and RCCL do.

use crate::trace::activity::collective::communicator_name;
use crate::trace::activity::{Collective, CollectiveRequest, Operation};

/// The names of the values of `ncclRedOp_t`.
const REDUCTIONS: [&str; 5] = ["sum", "prod", "max", "min", "avg"];

/// Describes the collective that serves `requests`, of which there is at least one.
pub fn merge(requests: &[&CollectiveRequest]) -> Collective {
    let all = || requests.iter();
    let &CollectiveRequest { communicator, group_size, rank, .. } = requests[0];
    let operation = operation_of(requests);
    let other_rank = common(all().map(|request| request.other_rank)).flatten();
    let (peer, root) =
        if operation.is_point_to_point() { (other_rank, None) } else { (None, other_rank) };
    let (bytes, bytes_per_rank) = sizes(requests, operation);
    let reduction = common(all().map(|request| request.reduction)).flatten();
    // NCCL's plugin reports the algorithm and the protocol for a rank and not for a call, so they are
    // stored with the rank's latest request.
    let choice = all().map(|request| &request.details).rfind(|details| details.algorithm.is_some());
    Collective {
        operation,
        bytes,
        bytes_per_rank,
        communicator: communicator.map(communicator_name),
        group_size,
        group_rank: rank,
        peer,
        root,
        sequence: numbering_request(requests, operation).sequence,
        grouped_calls: if requests.len() > 1 { Some(requests.len() as u32) } else { None },
        data_type: common(all().map(|request| &request.details.data_type)).cloned().flatten(),
        reduction: reduction.and_then(|code| Some((*REDUCTIONS.get(code as usize)?).into())),
        algorithm: choice.and_then(|choice| choice.algorithm.clone()),
        protocol: choice.and_then(|choice| choice.protocol.clone()),
        ..Collective::default()
    }
}

/// Says only what is true of any kernel that serves some of `requests`.
pub fn summarize(requests: &[&CollectiveRequest]) -> Collective {
    let operation = match operation_of(requests) {
        Operation::AllToAllV if requests[0].operation.is_point_to_point() => Operation::SendReceive,
        operation => operation,
    };
    let communicator = common(requests.iter().map(|request| request.communicator)).flatten();
    Collective {
        operation,
        communicator: communicator.map(communicator_name),
        ..Collective::default()
    }
}

/// Returns the one operation that `requests` amount to.
fn operation_of(requests: &[&CollectiveRequest]) -> Operation {
    let operations = || requests.iter().map(|request| request.operation);
    let sends = operations().filter(|&operation| operation == Operation::Send).count();
    match common(operations()) {
        Some(operation) => operation,
        None if !operations().all(Operation::is_point_to_point) => Operation::Mixed,
        // Frameworks write an all-to-all as a send to every rank, including the sender's own.
        None if requests[0].group_size == Some(sends as u32)
            && requests.iter().any(is_to_itself) =>
        {
            Operation::AllToAllV
        }
        None => Operation::SendReceive,
    }
}

/// Returns the collective's total bytes and its bytes for each rank, of which at most one is set. Some
/// operations state only one rank's share, and their total needs the communicator's size.
fn sizes(requests: &[&CollectiveRequest], operation: Operation) -> (Option<u64>, Option<u64>) {
    let sum = |is_counted: &dyn Fn(Operation) -> bool| {
        let counted = requests.iter().filter(|request| is_counted(request.operation));
        counted.fold(0, |sum: u64, request| sum.saturating_add(request.bytes))
    };
    let sent = sum(&|operation| operation == Operation::Send);
    let received = sum(&|operation| operation == Operation::Receive);
    let shares = sum(&Operation::has_shares);
    let whole = sum(&|operation| !operation.has_shares() && !operation.is_point_to_point());
    let messages = if operation == Operation::AllToAllV { sent } else { sent.max(received) };
    let whole = whole.saturating_add(messages);
    match requests[0].group_size {
        Some(ranks) => (Some(whole.saturating_add(shares.saturating_mul(ranks.into()))), None),
        None if shares == 0 => (Some(whole), None),
        None if whole == 0 => (None, Some(shares)),
        None => (None, None),
    }
}

/// Returns the request whose sequence number the kernel gets. The other ranks must pick the
/// matching request, so that the kernel has the same number on all of them.
fn numbering_request<'a>(
    requests: &[&'a CollectiveRequest],
    operation: Operation,
) -> &'a CollectiveRequest {
    let gives_number = |request: &&CollectiveRequest| match operation {
        Operation::AllToAllV => is_to_itself(request),
        // Both ranks pick the message that goes from the lower rank to the higher one.
        Operation::SendReceive => {
            (request.operation == Operation::Send) == (request.rank < request.other_rank)
        }
        _ => !request.operation.is_point_to_point(),
    };
    requests.iter().copied().find(gives_number).unwrap_or(requests[0])
}

fn is_to_itself(request: &&CollectiveRequest) -> bool {
    request.operation == Operation::Send && request.other_rank == request.rank
}

/// Returns the value that all the items share, or `None` if they differ or there are none.
fn common<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    if values.all(|value| value == first) { Some(first) } else { None }
}
