//! Divides one rank's exposed communication into waiting for other ranks and moving data.

use std::collections::BTreeMap;

use super::matching::Matches;
use super::rank::RankKernel;
use crate::analysis::statistics::{add_saturating, quantile, saturating_sum};
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Nanos, Operation};

/// The times are sums over the kernels of the steps that count.
#[derive(Default)]
pub struct Exposure {
    pub waiting_in_collectives: Nanos,
    pub waiting_in_messages: Nanos,
    /// This is the time after the last rank in the trace had arrived.
    pub transfer: Nanos,
    /// Nothing is known about this time, since its kernels were not paired.
    pub unpaired: Nanos,
    /// This is true if the trace is known to have all the ranks of most of `transfer`.
    pub has_all_ranks: bool,
    /// The rank that was waited for longest, and for how long.
    pub most_awaited: Option<(WorkerId, Nanos)>,
    pub main_transfer: Option<Transfer>,
}

/// The operation and the size that have the most exposed time among the paired kernels.
pub struct Transfer {
    pub operation: Operation,
    pub bytes: Option<u64>,
    /// The median time that one of them takes once all ranks have arrived.
    pub time: Nanos,
}

impl Exposure {
    pub fn of(matches: &Matches, worker: WorkerId) -> Self {
        let ranks = matches.ranks.iter().filter(|rank| rank.id == worker);
        let kernels = ranks.flat_map(|rank| &rank.kernels);
        let (mut exposure, mut with_all_ranks) = (Self::default(), 0);
        let mut awaited = BTreeMap::new();
        let mut transfers = BTreeMap::<_, (Nanos, Vec<Nanos>)>::new();
        exposure.unpaired = saturating_sum(
            kernels.clone().map(|it| it.exposed.saturating_mul(it.stands_in_for.into())),
        );
        for kernel in kernels.filter(|kernel| kernel.is_counted && !kernel.is_on_host) {
            let Some((wait, last_rank)) = matches.wait_of(kernel) else {
                add_saturating(&mut exposure.unpaired, kernel.exposed);
                continue;
            };
            // Compute hides the start of a kernel first, and that is where the kernel waits.
            let transfer = kernel.time.duration() - wait;
            let exposed_wait = kernel.exposed.saturating_sub(transfer);
            let operation = kernel.description.operation;
            if operation.is_point_to_point() {
                add_saturating(&mut exposure.waiting_in_messages, exposed_wait);
            } else {
                add_saturating(&mut exposure.waiting_in_collectives, exposed_wait);
            }
            add_saturating(&mut exposure.transfer, kernel.exposed - exposed_wait);
            if has_all_ranks(matches, kernel) {
                add_saturating(&mut with_all_ranks, kernel.exposed - exposed_wait);
            }
            add_saturating(awaited.entry(matches.ranks[last_rank].id).or_default(), exposed_wait);
            let (exposed, times) =
                transfers.entry((operation, kernel.description.bytes)).or_default();
            add_saturating(exposed, kernel.exposed);
            times.push(transfer);
        }
        exposure.has_all_ranks = with_all_ranks >= exposure.transfer / 2;
        exposure.most_awaited = awaited.into_iter().max_by_key(|&(_, time)| time);
        let largest = transfers.into_iter().max_by_key(|(_, (exposed, _))| *exposed);
        exposure.main_transfer = largest.map(|((operation, bytes), (_, times))| Transfer {
            operation,
            bytes,
            time: quantile(times.into_iter(), 0.5),
        });
        exposure
    }

    pub fn waiting(&self) -> Nanos {
        self.waiting_in_collectives.saturating_add(self.waiting_in_messages)
    }

    pub fn total(&self) -> Nanos {
        saturating_sum([self.waiting(), self.transfer, self.unpaired].into_iter())
    }
}

fn has_all_ranks(matches: &Matches, kernel: &RankKernel) -> bool {
    let entered = matches.collective_of(kernel).map(|collective| collective.rank_count() as u32);
    kernel.description.operation.is_point_to_point() || entered == kernel.description.group_size
}
