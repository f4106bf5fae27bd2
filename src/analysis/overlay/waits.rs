//! A worker's wasted time, made fit for a timeline: each long wait by itself, and the short ones as
//! a share of the time.
//!
//! A short wait is narrower than a pixel, and the UI would draw thousands of them as a solid bar.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;

use crate::analysis::interval_map::IntervalMap;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::waste::Waste;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Interval, MILLISECOND, Nanos};

/// A wait is long if it takes a hundredth of the median step, within these bounds.
const MIN_LONG: Nanos = 5_000;
const ALWAYS_LONG: Nanos = MILLISECOND;
/// Only about this many waits count as long, however many reach that length.
const MAX_LONG_WAITS: usize = 100_000;
/// Short waits are added up in this many buckets for each median step, as long as the whole run then
/// has between `MIN_BUCKETS` and `MAX_BUCKETS`.
const BUCKETS_PER_STEP: u64 = 24;
const MIN_BUCKETS: u64 = 1_000;
const MAX_BUCKETS: u64 = 20_000;

/// All the waits of one worker.
#[derive(Debug)]
pub struct Waits {
    /// These are in order of time, and do not overlap.
    pub long: Vec<Wait>,
    /// The buckets are in order of time, and each lies in one phase.
    pub buckets: Vec<(Interval, Phase)>,
    /// This has the time of each cause's short waits in each bucket.
    pub short: BTreeMap<ShortCause, Vec<Nanos>>,
    /// A wait is long if it takes this much time.
    pub min_long: Nanos,
    /// These are kept apart until the ranks have been compared.
    in_communication: Vec<Wait>,
}

/// One stretch in which the GPU computed nothing, for one reason.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub time: Interval,
    pub phase: Phase,
    pub waste: Waste,
    /// This is set while a collective waits for the last rank to enter it.
    pub late_rank: Option<WorkerId>,
}

/// What short waits are added up by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShortCause {
    Waste(Waste),
    LateRank,
}

impl Waits {
    /// `parts` is all the waste, as the attribution found it. `phases` has the times of the phases
    /// in order, and `median` is the length of the median step.
    pub fn new(
        mut parts: Vec<(Interval, Waste)>,
        phases: &[(Interval, Phase)],
        median: Nanos,
    ) -> Self {
        parts.sort_by_key(|&(time, _)| time.start);
        let waits = || join_parts(&parts, phases);
        let min_long = (median / 100).clamp(MIN_LONG, ALWAYS_LONG);
        let lengths = waits().map(|wait| wait.time.duration());
        let mut long = Vec::from_iter(lengths.filter(|&length| length >= min_long).map(Reverse));
        let min_long = if long.len() > MAX_LONG_WAITS {
            long.select_nth_unstable(MAX_LONG_WAITS).1.0 + 1
        } else {
            min_long
        };
        let mut all = Self {
            long: Vec::new(),
            buckets: buckets(phases, median),
            short: BTreeMap::new(),
            min_long,
            in_communication: Vec::new(),
        };
        for wait in waits() {
            if wait.waste == Waste::ExposedCommunication {
                all.in_communication.push(wait);
            } else {
                all.add(wait);
            }
        }
        all
    }

    /// Divides the exposed communication. `late_ranks` says when it waited, and for which rank.
    pub fn add_communication(&mut self, late_ranks: &IntervalMap<WorkerId>) {
        for wait in mem::take(&mut self.in_communication) {
            late_ranks
                .split(wait.time, |time, late_rank| self.add(Wait { time, late_rank, ..wait }));
        }
        self.long.sort_by_key(|wait| wait.time);
    }

    #[inline]
    fn add(&mut self, wait: Wait) {
        if wait.time.duration() >= self.min_long {
            return self.long.push(wait);
        }
        let cause = wait.late_rank.map_or(ShortCause::Waste(wait.waste), |_| ShortCause::LateRank);
        let sums = self.short.entry(cause).or_insert_with(|| vec![0; self.buckets.len()]);
        let first = self.buckets.partition_point(|(bucket, _)| bucket.end <= wait.time.start);
        let buckets = self.buckets[first..].iter().take_while(|(it, _)| it.start < wait.time.end);
        for (sum, (bucket, _)) in sums[first..].iter_mut().zip(buckets) {
            *sum += bucket.intersection(wait.time).duration();
        }
    }
}

/// Joins the parts that follow each other with one cause in one phase. They must be in order.
fn join_parts(
    parts: &[(Interval, Waste)],
    phases: &[(Interval, Phase)],
) -> impl Iterator<Item = Wait> {
    // A server that has no request keeps nobody waiting.
    let is_idle = |phase| matches!(phase, Phase::WaitingForRequests | Phase::BetweenRequests);
    phases.iter().filter(move |&&(_, phase)| !is_idle(phase)).flat_map(|&(span, phase)| {
        let [first, end] =
            [span.start, span.end].map(|time| parts.partition_point(|(part, _)| part.start < time));
        let runs =
            parts[first..end].chunk_by(|one, next| (one.0.end, one.1) == (next.0.start, next.1));
        // Autotuning counts as waste even while kernels run, and so may overlap communication.
        let mut covered_until = span.start;
        runs.filter_map(move |run| {
            let time = Interval::new(run[0].0.start.max(covered_until), run[run.len() - 1].0.end);
            covered_until = covered_until.max(time.end);
            if time.duration() == 0 {
                return None;
            }
            Some(Wait { time, phase, waste: run[0].1, late_rank: None })
        })
    })
}

fn buckets(phases: &[(Interval, Phase)], median: Nanos) -> Vec<(Interval, Phase)> {
    let total: Nanos = phases.iter().map(|(time, _)| time.duration()).sum();
    let length =
        (median / BUCKETS_PER_STEP).clamp(total / MAX_BUCKETS, total / MIN_BUCKETS).max(MIN_LONG);
    let mut buckets = Vec::new();
    for &(mut rest, phase) in phases {
        // Equal lengths avoid a sliver at the end, which one wait could fill.
        for remaining in (1..=rest.duration().div_ceil(length)).rev() {
            let bucket = rest.take_until(rest.start + rest.duration() / remaining);
            buckets.extend(bucket.map(|bucket| (bucket, phase)));
        }
    }
    buckets
}
