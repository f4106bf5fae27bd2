//! Collectives added up by operation, communicator and size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::ranks::matching::Settled;
use crate::trace::activity::{Collective, Name, Nanos, Operation};

/// Counts and times are of all ranks' kernels together.
#[derive(Debug, Default, Serialize)]
pub struct CollectiveTotal {
    pub operation: &'static str,
    pub communicator: Option<Name>,
    pub bytes: Option<u64>,
    pub group_size: Option<u32>,
    /// Both are None unless all agree.
    pub data_type: Option<Name>,
    pub algorithm: Option<Name>,
    /// How many of the group's ranks the figures are from.
    pub ranks: usize,
    pub count: u64,
    /// How many of them were paired with another rank's, and so are split into the next two.
    pub paired: u64,
    pub total_ns: Nanos,
    pub wait_ns: Nanos,
    pub transfer_ns: Nanos,
    /// With no kernel computing beside it.
    pub exposed_ns: Nanos,
    pub algorithm_gb_per_s: Option<f64>,
    pub bus_gb_per_s: Option<f64>,
}

/// The longest first.
pub fn totals(settled: &Settled) -> Vec<CollectiveTotal> {
    // Each with the last member that it has seen.
    let mut totals = BTreeMap::<_, (CollectiveTotal, Option<usize>)>::new();
    for (index, member) in settled.members.iter().enumerate() {
        for visit in member.visits.iter().filter(|it| it.is_asked_about && it.is_finished) {
            let kind = &*visit.kind;
            let key = (kind.operation, &kind.communicator, kind.bytes, kind.bytes_per_rank);
            let (total, latest) =
                totals.entry(key).or_insert_with(|| (CollectiveTotal::of(kind), None));
            total.ranks += usize::from(latest.replace(index) != Some(index));
            total.data_type.take_if(|it| Some(&*it) != kind.data_type.as_ref());
            total.algorithm.take_if(|it| Some(&*it) != kind.algorithm.as_ref());
            let wait = settled.wait(visit).map(|(wait, _)| wait);
            total.count += 1;
            total.paired += u64::from(wait.is_some());
            total.total_ns = total.total_ns.saturating_add(visit.time.duration());
            total.wait_ns = total.wait_ns.saturating_add(wait.unwrap_or(0));
            total.exposed_ns = total.exposed_ns.saturating_add(visit.exposed);
        }
    }
    let mut totals = Vec::from_iter(totals.into_iter().map(|((operation, ..), (mut total, _))| {
        total.transfer_ns = total.total_ns - total.wait_ns;
        // Bytes a nanosecond are GB/s.
        let rate = |bytes| bytes as f64 * total.count as f64 / total.transfer_ns as f64;
        total.algorithm_gb_per_s = total.bytes.filter(|_| total.transfer_ns > 0).map(rate);
        let factor = bus_factor(operation, total.group_size);
        total.bus_gb_per_s =
            total.algorithm_gb_per_s.zip(factor).map(|(rate, factor)| rate * factor);
        total
    }));
    totals.sort_by_key(|total| Reverse(total.total_ns));
    totals
}

impl CollectiveTotal {
    fn of(kind: &Collective) -> Self {
        Self {
            operation: kind.operation.name(),
            communicator: kind.communicator.clone(),
            bytes: kind.bytes,
            group_size: kind.group_size,
            data_type: kind.data_type.clone(),
            algorithm: kind.algorithm.clone(),
            ..Self::default()
        }
    }
}

/// How often the buffer crosses a rank's link, as nccl-tests has it.
fn bus_factor(operation: Operation, ranks: Option<u32>) -> Option<f64> {
    use Operation::*;
    let others_share = ranks.filter(|&ranks| ranks > 0).map(|ranks| 1.0 - 1.0 / f64::from(ranks));
    match operation {
        AllReduce => Some(2.0 * others_share?),
        AllGather | ReduceScatter | AllToAll | AllToAllV | Gather | Scatter => others_share,
        Broadcast | Reduce | Send | Receive | SendReceive => Some(1.0),
        Barrier | Mixed | Other => None,
    }
}
