//! Puts a group's requests together as the library does: into one kernel for each communicator.

use smallvec::SmallVec;

use super::Request;
use super::communicators::Place;
use crate::trace::activity::{Collective, Operation};

const REDUCTIONS: [&str; 5] = ["sum", "prod", "max", "min", "avg"];

type Placed = (Request, Place);

/// In the order of the kernels' launches. See [`super::Grouping::End`] for `is_by_id`.
pub fn by_kernel(requests: &[Placed], is_by_id: bool) -> Box<[Collective]> {
    let mut kernels = SmallVec::<[SmallVec<[&Placed; 4]>; 2]>::new();
    let owner = |(request, place): &Placed| (request.communicator, place.rank);
    for placed in requests {
        match kernels.iter_mut().find(|kernel| owner(kernel[0]) == owner(placed)) {
            Some(kernel) => kernel.push(placed),
            None => kernels.push(SmallVec::from_elem(placed, 1)),
        }
    }
    kernels.sort_by_key(|kernel| kernel[0].0.communicator);
    if !is_by_id && common(requests.iter().map(|it| it.0.communicator)).is_none() {
        return [Collective { operation: Operation::Mixed, ..Collective::default() }].into();
    }
    kernels.iter().map(|kernel| merge(kernel)).collect()
}

/// `requests` is not empty.
fn merge(requests: &[&Placed]) -> Collective {
    let all = || requests.iter().map(|(request, _)| request);
    let &(Request { communicator, .. }, Place { size, rank, .. }) = requests[0];
    let operation = operation_of(requests);
    let other_rank = common(all().map(|it| it.other_rank)).flatten();
    let (bytes, bytes_per_rank) = sizes(requests, operation);
    let reduction = common(all().map(|it| it.reduction)).flatten();
    // NCCL's plugin says these for a communicator, and they go to its latest request.
    let details = &requests[requests.len() - 1].0.details;
    Collective {
        operation,
        bytes,
        bytes_per_rank,
        communicator: communicator.map(|id| format!("{id:#x}").into()),
        group_size: size,
        group_rank: rank,
        peer: other_rank.filter(|_| operation.is_point_to_point()),
        root: other_rank.filter(|_| !operation.is_point_to_point()),
        sequence: leader(requests, operation).1.sequence,
        replay: None,
        grouped_calls: (requests.len() > 1).then_some(requests.len() as u32),
        data_type: common(all().map(|it| &it.details.data_type)).cloned().flatten(),
        reduction: reduction.and_then(|it| Some((*REDUCTIONS.get(it as usize)?).into())),
        algorithm: details.algorithm.clone(),
        protocol: details.protocol.clone(),
    }
}

fn operation_of(requests: &[&Placed]) -> Operation {
    let operations = || requests.iter().map(|(request, _)| request.operation);
    let sends = operations().filter(|&it| it == Operation::Send).count();
    match common(operations()) {
        Some(operation) => operation,
        None if !operations().all(Operation::is_point_to_point) => Operation::Mixed,
        // This is how frameworks write it, with a send to each rank, their own too.
        None if requests[0].1.size == Some(sends as u32) && requests.iter().any(is_to_itself) => {
            Operation::AllToAllV
        }
        None => Operation::SendReceive,
    }
}

/// The whole, or else one rank's share.
fn sizes(requests: &[&Placed], operation: Operation) -> (Option<u64>, Option<u64>) {
    let sum = |is_counted: &dyn Fn(Operation) -> bool| {
        let counted = requests.iter().filter(|(request, _)| is_counted(request.operation));
        counted.fold(0, |sum: u64, (request, _)| sum.saturating_add(request.bytes))
    };
    let [sent, received] = [Operation::Send, Operation::Receive].map(|one| sum(&|it| it == one));
    let shares = sum(&Operation::has_shares);
    let whole = sum(&|it| !it.has_shares() && !it.is_point_to_point());
    let messages = if operation == Operation::AllToAllV { sent } else { sent.max(received) };
    let whole = whole.saturating_add(messages);
    match requests[0].1.size.or((shares == 0).then_some(0)) {
        Some(ranks) => (Some(whole.saturating_add(shares.saturating_mul(ranks.into()))), None),
        None => (None, (whole == 0).then_some(shares)),
    }
}

/// The request whose number the kernel gets: one that the other ranks choose too.
fn leader<'a>(requests: &[&'a Placed], operation: Operation) -> &'a Placed {
    let leads = |placed @ (request, place): &&Placed| match operation {
        Operation::AllToAllV => is_to_itself(placed),
        // Of two ranks' messages, the one from the lower to the higher.
        Operation::SendReceive => {
            (request.operation == Operation::Send) == (place.rank < request.other_rank)
        }
        _ => !request.operation.is_point_to_point(),
    };
    requests.iter().copied().find(leads).unwrap_or(requests[0])
}

fn is_to_itself((request, place): &&Placed) -> bool {
    request.operation == Operation::Send && request.other_rank == place.rank
}

/// The value that all have, if they agree.
fn common<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}
