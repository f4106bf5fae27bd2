//! Collectives added up by operation, communicator and size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::matching::Matches;
use super::rank::RankKernel;
use crate::analysis::statistics::add_saturating;
use crate::trace::activity::{Collective, Name, Nanos, Operation};

/// The counts and times cover the kernels of all ranks together. The names of the fields are keys
/// of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct CollectiveTotal {
    pub operation: &'static str,
    pub communicator: Option<Name>,
    pub bytes: Option<u64>,
    pub group_size: Option<u32>,
    /// The data type and the algorithm are given only if all the kernels agree on them.
    pub data_type: Option<Name>,
    pub algorithm: Option<Name>,
    /// This is true for a range on the host, whose name is then given as the communicator.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_host: bool,
    /// The figures come from this many of the group's ranks.
    pub ranks: usize,
    pub count: u64,
    /// This many kernels were matched with another rank's, so that their waiting is known.
    pub paired: u64,
    pub total_ns: Nanos,
    pub wait_ns: Nanos,
    pub transfer_ns: Nanos,
    /// No other kernel computed during this much of the total.
    pub exposed_ns: Nanos,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
    pub algorithm_gb_per_s: Option<f64>,
    pub bus_gb_per_s: Option<f64>,
}

/// Returns the totals with the most time first.
pub fn collective_totals(matches: &Matches) -> Vec<CollectiveTotal> {
    // Each total is kept with the index of the last rank that added to it.
    let mut totals = BTreeMap::<_, (CollectiveTotal, Option<usize>)>::new();
    for (index, rank) in matches.ranks.iter().enumerate() {
        for kernel in rank.kernels.iter().filter(|kernel| runs_of(kernel) > 0 && kernel.is_finished)
        {
            let description = &*kernel.description;
            let Collective { operation, communicator, bytes, bytes_per_rank, .. } = description;
            let (total, last_rank) = totals
                .entry((*operation, communicator, bytes, bytes_per_rank))
                .or_insert_with(|| (CollectiveTotal::new(description), None));
            if last_rank.replace(index) != Some(index) {
                total.ranks += 1;
            }
            total.add(kernel, matches.wait_of(kernel).map(|(wait, _)| wait));
        }
    }
    let finish = |((operation, ..), (total, _)): ((Operation, _, _, _), (CollectiveTotal, _))| {
        total.with_bandwidth(operation)
    };
    let mut totals = Vec::from_iter(totals.into_iter().map(finish));
    totals.sort_by_key(|total| Reverse(total.total_ns));
    totals
}

/// Returns how many of the kernels in scope this one counts for.
fn runs_of(kernel: &RankKernel) -> u64 {
    u64::from(kernel.is_in_scope) + u64::from(kernel.stands_in_for)
}

impl CollectiveTotal {
    fn new(description: &Collective) -> Self {
        Self {
            operation: description.operation.name(),
            communicator: description.communicator.clone(),
            bytes: description.bytes,
            group_size: description.group_size,
            data_type: description.data_type.clone(),
            algorithm: description.algorithm.clone(),
            ..Self::default()
        }
    }

    fn add(&mut self, kernel: &RankKernel, wait: Option<Nanos>) {
        if self.data_type != kernel.description.data_type {
            self.data_type = None;
        }
        if self.algorithm != kernel.description.algorithm {
            self.algorithm = None;
        }
        self.on_host = kernel.is_on_host;
        let runs = runs_of(kernel);
        self.is_estimate |= kernel.stands_in_for > 0;
        self.count += runs;
        self.paired += u64::from(wait.is_some());
        add_saturating(&mut self.total_ns, kernel.time.duration().saturating_mul(runs));
        self.wait_ns = self.wait_ns.saturating_add(wait.unwrap_or(0));
        add_saturating(&mut self.exposed_ns, kernel.exposed.saturating_mul(runs));
    }

    fn with_bandwidth(mut self, operation: Operation) -> Self {
        self.transfer_ns = self.total_ns - self.wait_ns;
        if let Some(bytes) = self.bytes
            && self.transfer_ns > 0
        {
            // One byte in a nanosecond is 1 GB/s.
            let rate = bytes as f64 * self.count as f64 / self.transfer_ns as f64;
            self.algorithm_gb_per_s = Some(rate);
            self.bus_gb_per_s = bus_factor(operation, self.group_size).map(|factor| rate * factor);
        }
        self
    }
}

/// Returns how many times the buffer crosses each rank's link, as nccl-tests counts it.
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
