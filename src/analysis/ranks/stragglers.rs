//! Finds the ranks that arrive late at collectives, and what that costs the others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::lateness::Lateness;
use super::matching::{MatchedCollective, Matches};
use super::rank::{Rank, RankKernel, StepStats, serialize_operation};
use super::rotation::{MAX_SHARE_OF_ONE_RANK, Rotation};
use super::step_breakdown::{Excess, TimeUse};
use crate::analysis::statistics::{is_significant, quantile, saturating_sum};
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Interval, Name, Nanos, Operation};

/// One rank's matched kernels added up. The names of the fields are keys of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct RankTotal {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub count: u64,
    /// The rank came last to this many collectives.
    pub last: u64,
    pub wait_ns: Nanos,
    pub late_ns: Nanos,
    /// For every step, this is the lateness on the communicator where the rank was latest.
    pub late_by_step_ns: Vec<Nanos>,
}

/// A rank that holds the others up. The names of the fields are keys of `--json`.
#[derive(Debug, Serialize)]
pub struct Straggler {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// The rank is latest on this communicator, and at this operation.
    pub communicator: Name,
    #[serde(serialize_with = "serialize_operation")]
    pub operation: Operation,
    /// The mean delay at those operations for which it is late.
    pub late_ns: Nanos,
    /// It is late for this share of those operations.
    pub share: f64,
    /// It is late in this share of its steady steps.
    pub share_of_steps: f64,
    /// This many other ranks wait for it.
    pub others: usize,
    /// This is one of them.
    #[serde(skip)]
    pub waiter: WorkerId,
    /// This is true if they wait on their hosts, in the range that `communicator` names.
    #[serde(skip)]
    pub is_on_host: bool,
    /// Each of them waits for this long in a step.
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    #[serde(skip)]
    pub has_steps: bool,
    /// This is a finding's kind, `compute` or `unknown`.
    pub cause: &'static str,
    /// It spends this much more of a step on that cause than the median rank does.
    pub cause_ns: Nanos,
    pub source: Option<SourceLine>,
    pub after: Option<SourceLine>,
    /// The longest time for which the others waited for it, by its own clock.
    #[serde(flatten)]
    pub span: TimeSpan,
    /// This is the evidence for the cause, if there is any.
    #[serde(skip)]
    pub excess: Option<Excess>,
}

/// A kernel, and by how much it was late.
type LateKernel<'a> = (&'a RankKernel, Nanos);

/// Returns the totals of all ranks in scope, and the stragglers among them with the costliest
/// first. A rank that only takes its turn in `rotation` is no straggler.
pub fn find_stragglers(
    matches: &Matches,
    lateness: &Lateness,
    rotation: Option<&Rotation>,
) -> (Vec<RankTotal>, Vec<Straggler>) {
    let (mut totals, mut stragglers, mut costs) = (Vec::new(), Vec::new(), Vec::new());
    for (index, rank) in matches.ranks.iter().enumerate() {
        let Some(steps) = rank.steps else { continue };
        let mut total = RankTotal { worker: rank.id, ..RankTotal::default() };
        let in_scope = rank.kernels.iter().filter(|kernel| kernel.is_in_scope);
        for (wait, last_rank) in in_scope.filter_map(|kernel| matches.wait_of(kernel)) {
            total.count += 1;
            total.last += u64::from(last_rank == index);
            total.wait_ns = total.wait_ns.saturating_add(wait);
        }
        let mut by_communicator = BTreeMap::<_, Vec<LateKernel<'_>>>::new();
        for (kernel, late) in lateness.of_rank(matches, index) {
            let kernel = &rank.kernels[kernel];
            let kernels = by_communicator.entry(&kernel.description.communicator).or_default();
            kernels.push((kernel, late));
        }
        if total.count == 0 {
            continue;
        }
        total.late_by_step_ns = late_by_step(by_communicator.values(), steps);
        total.late_ns = saturating_sum(total.late_by_step_ns.iter().copied());
        totals.push(total);

        let communicators = by_communicator.into_values();
        let candidates = communicators.filter_map(|kernels| measure(matches, rank, steps, kernels));
        let worst = candidates.max_by_key(|(straggler, _)| straggler.cost_ns);
        costs.push(worst.as_ref().map_or(0, |(straggler, _)| straggler.cost_ns));
        if let Some((mut straggler, collective)) = worst
            && is_significant(straggler.cost_ns, straggler.step_ns)
        {
            find_cause(&mut straggler, index, collective, &matches.ranks);
            stragglers.push(straggler);
        }
    }

    // If all the ranks take turns at being late, none of them is a straggler.
    let median_cost = quantile(costs.into_iter(), 0.5);
    stragglers.retain(|straggler| straggler.cost_ns / 2 >= median_cost);
    if rotation.is_some() {
        stragglers.retain(|straggler| straggler.share_of_steps > MAX_SHARE_OF_ONE_RANK);
    }
    stragglers.sort_by_key(|straggler| (Reverse(straggler.cost_ns), straggler.worker));
    totals.sort_by_key(|total| total.worker);
    (totals, stragglers)
}

/// One delay makes a rank late on each of its communicators, so only the largest sum counts.
fn late_by_step<'a>(
    by_communicator: impl Iterator<Item = &'a Vec<LateKernel<'a>>>,
    steps: StepStats,
) -> Vec<Nanos> {
    let mut largest = vec![0; steps.count];
    for kernels in by_communicator {
        let mut sums = FxHashMap::<usize, Nanos>::default();
        for &(kernel, late) in kernels {
            if let Some(step) = kernel.step.get() {
                let sum = sums.entry(step).or_default();
                *sum = sum.saturating_add(late);
                largest[step] = largest[step].max(*sum);
            }
        }
    }
    largest
}

/// Measures a rank's lateness from its kernels on one communicator. Also returns the collective for
/// which it was latest.
fn measure<'a>(
    matches: &'a Matches,
    rank: &Rank,
    steps: StepStats,
    mut kernels: Vec<LateKernel<'_>>,
) -> Option<(Straggler, &'a MatchedCollective)> {
    kernels.retain(|(kernel, _)| kernel.step.get().is_some_and(|step| step >= steps.warm_up));
    kernels.sort_by_key(|&(_, late)| Reverse(late));
    // Jitter would water the mean down, so delays under half the time-weighted median are ignored.
    let mut remaining = total_lateness(&kernels).div_ceil(2);
    let &(_, weighted_median) = kernels.iter().find(|&&(_, late)| {
        remaining = remaining.saturating_sub(late);
        remaining == 0
    })?;
    let late_kernels = &kernels[..kernels.partition_point(|&(_, late)| late > weighted_median / 2)];
    let &(worst, longest) = late_kernels.first()?;

    let mut by_operation = BTreeMap::<Operation, (Nanos, u64)>::new();
    for &(kernel, late) in late_kernels {
        let (time, count) = by_operation.entry(kernel.description.operation).or_default();
        (*time, *count) = (time.saturating_add(late), *count + 1);
    }
    let (operation, (time, count)) = by_operation.into_iter().max_by_key(|&(_, total)| total)?;
    let all_of_operation =
        kernels.iter().filter(|(kernel, _)| kernel.description.operation == operation);
    let late_steps = BTreeSet::from_iter(late_kernels.iter().map(|(kernel, _)| kernel.step.get()));
    let collective = matches.collective_of(worst)?;
    let (waiter, _) =
        matches.kernels_of(collective).max_by_key(|(_, kernel)| kernel.time.duration())?;
    let straggler = Straggler {
        worker: rank.id,
        communicator: worst.description.communicator.clone()?,
        operation,
        late_ns: time / count,
        share: count as f64 / all_of_operation.count() as f64,
        share_of_steps: late_steps.len() as f64 / steps.steady_count() as f64,
        others: collective.rank_count() - 1,
        waiter: matches.ranks[waiter].id,
        is_on_host: worst.is_on_host,
        cost_ns: total_lateness(late_kernels) / steps.steady_count() as Nanos,
        step_ns: steps.mean_ns,
        has_steps: steps.were_found,
        cause: "unknown",
        cause_ns: 0,
        source: None,
        after: None,
        span: TimeSpan::new(Interval::new(
            worst.time.start.saturating_sub(longest),
            worst.time.start,
        )),
        excess: None,
    };
    Some((straggler, collective))
}

fn total_lateness(kernels: &[LateKernel<'_>]) -> Nanos {
    saturating_sum(kernels.iter().map(|&(_, late)| late))
}

/// Compares the straggler at `index` with the ranks that waited for it, which should be doing the
/// same work. The cause stays unknown unless the difference explains a quarter of the cost.
fn find_cause(
    straggler: &mut Straggler,
    index: usize,
    collective: &MatchedCollective,
    ranks: &[Rank],
) {
    let others =
        collective.rank_indexes().filter(|&other| other != index).map(|other| &ranks[other]);
    let peers =
        Vec::from_iter(others.filter(|rank| rank.steps.is_some()).map(|rank| &rank.breakdown));
    // With no peer to compare with, everything would be an excess, and above all the usual kernels.
    if !peers.is_empty()
        && let Some(excess) = ranks[index].breakdown.largest_excess_over(&peers)
        && excess.in_use >= straggler.cost_ns / 4
    {
        straggler.cause = match excess.sink.time_use {
            TimeUse::Compute => "compute",
            TimeUse::Waste(waste) => waste.name(),
        };
        straggler.cause_ns = excess.in_use;
        straggler.source = excess.sink.source.clone();
        straggler.after = excess.sink.after.clone();
        straggler.excess = Some(excess);
    }
}
