//! Finds a delay that strikes a different rank from step to step, as garbage collection does.
//!
//! All ranks then look alike in a mean step. So the late rank is compared with one that waited for
//! it, over only the time that led up to that collective.

use std::collections::{BTreeMap, BTreeSet};

use super::lateness::Lateness;
use super::matching::Matches;
use super::rank::{Rank, RankKernel, StepStats};
use super::step_breakdown::{TimeSink, TimeUse};
use crate::analysis::statistics::{add_saturating, is_significant, quantile, saturating_sum};
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::waste::MIN_STALL;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Interval, Nanos};

/// Fewer late steps than this show no pattern.
const MIN_LATE_STEPS: usize = 3;
/// A rank that has a larger share of the delay than this is an ordinary straggler.
pub const MAX_SHARE_OF_ONE_RANK: f64 = 2.0 / 3.0;
/// The cause is looked for in this many of the longest delays.
const MAX_EXAMINED: usize = 256;

/// Ranks that take turns at being late.
pub struct Rotation {
    /// These ranks were late at least once.
    pub ranks: Vec<WorkerId>,
    /// The median delay of a step in which a rank was late.
    pub late_ns: Nanos,
    pub share_of_steps: f64,
    /// The others wait for this long in a mean step.
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    /// What the late ranks did more of, and the share of the delay that it explains.
    pub cause: Option<(TimeSink, f64)>,
    /// The longest delay, and the rank that had it.
    pub span: TimeSpan,
    pub worker: WorkerId,
}

/// A kernel that was later than jitter would make it.
struct Delay {
    rank: usize,
    kernel: usize,
    step: usize,
    late: Nanos,
}

pub fn find_rotation(matches: &Matches, lateness: &Lateness) -> Option<Rotation> {
    let mut delays = long_delays(matches, lateness);
    delays.sort_by_key(|delay| std::cmp::Reverse(delay.late));
    let worst = delays.first()?;
    let (rank, steps) = (&matches.ranks[worst.rank], matches.ranks[worst.rank].steps?);

    // One delay makes a rank late on each of its communicators, so only the longest counts.
    let (mut by_step, mut by_rank) = (BTreeMap::new(), BTreeMap::<usize, BTreeMap<_, _>>::new());
    for delay in &delays {
        by_step.entry(delay.step).or_insert(delay.late);
        by_rank.entry(delay.rank).or_default().entry(delay.step).or_insert(delay.late);
    }
    let sum = |by_step: &BTreeMap<usize, Nanos>| saturating_sum(by_step.values().copied());
    let (total, of_one_rank) = (sum(&by_step), by_rank.values().map(sum).max()?);
    if by_step.len() < MIN_LATE_STEPS || of_one_rank as f64 > MAX_SHARE_OF_ONE_RANK * total as f64 {
        return None;
    }

    let steady_count = steps.steady_count().max(by_step.len());
    let cost_ns = total / steady_count as Nanos;
    let cause = find_cause(matches, &delays[..delays.len().min(MAX_EXAMINED)]);
    // Kernels vary in length by nature, so without a stall to show the cost must be twice as high.
    let is_stall = cause.as_ref().is_some_and(|(sink, _)| sink.time_use != TimeUse::Compute);
    if !is_significant(if is_stall { cost_ns } else { cost_ns / 2 }, steps.mean_ns) {
        return None;
    }
    let arrival = rank.kernels[worst.kernel].time.start;
    let ranks = BTreeSet::from_iter(by_rank.keys().map(|&rank| matches.ranks[rank].id));
    Some(Rotation {
        ranks: ranks.into_iter().collect(),
        late_ns: quantile(by_step.values().copied(), 0.5),
        share_of_steps: by_step.len() as f64 / steady_count as f64,
        cost_ns,
        step_ns: steps.mean_ns,
        cause,
        span: TimeSpan::new(Interval::new(arrival.saturating_sub(worst.late), arrival)),
        worker: rank.id,
    })
}

fn long_delays(matches: &Matches, lateness: &Lateness) -> Vec<Delay> {
    let mut delays = Vec::new();
    for (index, rank) in matches.ranks.iter().enumerate() {
        let Some(StepStats { were_found: true, warm_up, mean_ns, .. }) = rank.steps else {
            continue;
        };
        for (kernel, late) in lateness.of_rank(matches, index) {
            if let Some(step) = rank.kernels[kernel].step.get().filter(|&step| step >= warm_up)
                && late >= MIN_STALL
                && is_significant(late, mean_ns)
            {
                delays.push(Delay { rank: index, kernel, step, late });
            }
        }
    }
    delays
}

/// The cause stays unknown unless it explains a quarter of the delays.
fn find_cause(matches: &Matches, delays: &[Delay]) -> Option<(TimeSink, f64)> {
    let mut explained = BTreeMap::<TimeSink, Nanos>::new();
    for delay in delays {
        let Some((peer, peers_kernel)) = typical_peer(matches, delay) else { continue };
        let usual = time_before(&matches.ranks[peer], peers_kernel);
        for (sink, time) in time_before(&matches.ranks[delay.rank], delay.kernel) {
            let excess = time.saturating_sub(usual.get(&sink).copied().unwrap_or(0));
            add_saturating(explained.entry(sink).or_default(), excess.min(delay.late));
        }
    }
    let total = saturating_sum(delays.iter().map(|delay| delay.late));
    // A pause such as a collection may strike at any line, so its lines are given up if need be.
    let mut without_lines = BTreeMap::<TimeSink, Nanos>::new();
    for (sink, &time) in &explained {
        let sink = TimeSink { source: None, after: None, ..sink.clone() };
        add_saturating(without_lines.entry(sink).or_default(), time);
    }
    let largest = |sums: BTreeMap<_, Nanos>| sums.into_iter().max_by_key(|&(_, time)| time);
    let (exact, wider) = (largest(explained)?, largest(without_lines)?);
    let (sink, time) = if exact.1 > wider.1 / 2 { exact } else { wider };
    if time < total / 4 {
        return None;
    }
    Some((sink, (time as f64 / total as f64).min(1.0)))
}

/// Returns the indexes of the rank and the kernel with the median wait among those in scope.
fn typical_peer(matches: &Matches, delay: &Delay) -> Option<(usize, usize)> {
    let collective = matches.collective_of(&matches.ranks[delay.rank].kernels[delay.kernel])?;
    let is_peer =
        |&(rank, _): &(usize, usize)| rank != delay.rank && matches.ranks[rank].steps.is_some();
    let mut peers = Vec::from_iter(collective.kernel_indexes().filter(is_peer));
    peers.sort_by_key(|&(rank, kernel)| matches.ranks[rank].kernels[kernel].time.duration());
    peers.get(peers.len() / 2).copied()
}

/// Returns a rank's stalls since it last met the ranks of a kernel, and its compute in that step.
fn time_before(rank: &Rank, kernel: usize) -> BTreeMap<TimeSink, Nanos> {
    let (earlier, kernel) = (&rank.kernels[..kernel], &rank.kernels[kernel]);
    let is_meeting = |other: &&RankKernel| {
        other.description.communicator == kernel.description.communicator
            && other.description.operation.holds_all()
    };
    let last_met = earlier.iter().rfind(is_meeting).map_or(0, |other| other.time.end);
    rank.breakdown.time_in(Interval::new(last_met, kernel.time.start), kernel.step.get())
}
