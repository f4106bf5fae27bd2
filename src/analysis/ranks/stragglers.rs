//! Which ranks arrive late, and what that costs the others.
//!
//! A rank is late by how much shorter its kernel is than the median of the others'. So all the
//! ranks of one slow host are late, and not only the last of them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::analysis::findings::wasted_time::{Moment, matters};
use crate::analysis::ranks::matching::{Meeting, Member, Pace, Settled, Visit};
use crate::analysis::ranks::step_breakdown::Excess;
use crate::analysis::tables::call_tree::Source;
use crate::analysis::timeline::attribution::Waste;
use crate::analysis::timeline::steps::quantile;
use crate::analysis::timeline::suspect::phrases;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Interval, Name, Nanos, Operation};

/// Over the kernels that were paired.
#[derive(Debug, Default, Serialize)]
pub struct RankTotal {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub count: u64,
    /// At how many of them it came last.
    pub last: u64,
    pub wait_ns: Nanos,
    pub late_ns: Nanos,
    /// For every step, at the communicator where it was most.
    pub late_by_step_ns: Vec<Nanos>,
}

#[derive(Debug, Serialize)]
pub struct Straggler {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// Where it is most late.
    pub communicator: Name,
    pub operation: &'static str,
    /// By how much when it is, at what share of those operations, and in what share of its steps.
    pub late_ns: Nanos,
    pub share: f64,
    pub share_of_steps: f64,
    /// How many other ranks wait, and for how long each does in a step.
    pub others: usize,
    pub cost_ns: Nanos,
    pub step_ns: Nanos,
    #[serde(skip)]
    pub has_steps: bool,
    /// A finding's kind, `compute`, or `unknown`.
    pub cause: &'static str,
    /// How much more of that it has in a step than the median rank.
    pub cause_ns: Nanos,
    pub source: Option<Source>,
    pub after: Option<Source>,
    /// The longest time for which the others waited, by its own clock.
    #[serde(flatten)]
    pub place: Moment,
    #[serde(skip)]
    pub doing: Option<Doing>,
}

#[derive(Debug)]
pub struct Doing {
    pub waste: Option<Waste>,
    pub suspect: String,
    /// Of `cause_ns`.
    pub suspect_ns: Nanos,
}

/// The stragglers come costliest first.
pub fn blame(settled: &Settled) -> (Vec<RankTotal>, Vec<Straggler>) {
    let members = &settled.members;
    // A rank that is late here because it had to wait elsewhere is not to blame. So each also
    // counts as having arrived that much earlier.
    let excuses = Vec::from_iter(members.iter().map(|member| waits_elsewhere(settled, member)));
    let usual = usual_visits(settled, |_, _| 0);
    let usual_with_excuses = usual_visits(settled, |member, visit| excuses[member][visit]);

    let (mut totals, mut stragglers, mut costs) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (member, excuses)) in members.iter().zip(&excuses).enumerate() {
        let Some(pace) = member.pace else { continue };
        let mut total = RankTotal { worker: member.id, ..RankTotal::default() };
        let mut by_communicator = BTreeMap::<_, Vec<(&Visit, Nanos)>>::new();
        for (visit, &excuse) in member.visits.iter().zip(excuses).filter(|it| it.0.is_asked_about) {
            let (Some((wait, last)), Some(meeting)) = (settled.wait(visit), visit.meeting.get())
            else {
                continue;
            };
            total.count += 1;
            total.last += u64::from(last == index);
            total.wait_ns = total.wait_ns.saturating_add(wait);
            // The stages of a pipeline wait for each other by design.
            if !visit.kind.operation.is_point_to_point() {
                let excused = usual_with_excuses[meeting].saturating_sub(excuse);
                let late = usual[meeting].min(excused).saturating_sub(visit.time.duration());
                by_communicator.entry(&visit.kind.communicator).or_default().push((visit, late));
            }
        }
        if total.count == 0 {
            continue;
        }
        total.late_by_step_ns = late_by_step(by_communicator.values(), pace);
        total.late_ns = sum(total.late_by_step_ns.iter().copied());
        totals.push(total);
        let found =
            by_communicator.into_values().filter_map(|it| lateness(settled, member, pace, it));
        let worst = found.max_by_key(|(it, _)| it.cost_ns);
        costs.push(worst.as_ref().map_or(0, |(it, _)| it.cost_ns));
        let worst = worst.filter(|(it, _)| matters(it.cost_ns, it.step_ns));
        stragglers.extend(worst.map(|(it, meeting)| explain(it, index, meeting, members)));
    }

    // Where all take turns at being late, none is a straggler.
    let usual_cost = quantile(costs.into_iter(), 0.5);
    stragglers.retain(|it| it.cost_ns / 2 >= usual_cost);
    stragglers.sort_by_key(|it| (Reverse(it.cost_ns), it.worker));
    totals.sort_by_key(|it| it.worker);
    (totals, stragglers)
}

/// For each visit, for how long the member waited since its last one on the same communicator.
fn waits_elsewhere(settled: &Settled, member: &Member) -> Vec<Nanos> {
    let wait = |visit: &Visit| Some((visit.time.end, settled.wait(visit)?.0));
    let mut sums =
        Vec::from_iter([(0, 0)].into_iter().chain(member.visits.iter().filter_map(wait)));
    sums.sort();
    for index in 1..sums.len() {
        sums[index].1 = sums[index].1.saturating_add(sums[index - 1].1);
    }
    let until = |time| sums[sums.partition_point(|&(end, _)| end <= time) - 1].1;
    let mut last_ends = FxHashMap::default();
    let since_last = |visit: &'_ Visit| {
        let last_end = last_ends.insert(visit.kind.communicator.clone(), visit.time.end);
        until(visit.time.start).saturating_sub(until(last_end.unwrap_or(0)))
    };
    member.visits.iter().map(since_last).collect()
}

/// For each meeting, the length that a visit is late for falling short of.
fn usual_visits(settled: &Settled, extra: impl Fn(usize, usize) -> Nanos) -> Vec<Nanos> {
    let mut lengths = Vec::new();
    let usual = |meeting| {
        let (_, first) = settled.visits(meeting).next().filter(|_| meeting.last.is_some())?;
        lengths.clear();
        lengths.extend(meeting.attendees().map(|(member, visit)| {
            settled.members[member].visits[visit]
                .time
                .duration()
                .saturating_add(extra(member, visit))
        }));
        // A broadcast's root may be done before anyone else has come, so there only a rank that
        // is later than all the others counts.
        let index = if first.kind.operation.holds_all() { lengths.len().div_ceil(2) } else { 1 };
        Some(*lengths.select_nth_unstable(index).1)
    };
    settled.meetings.iter().map(usual).map(Option::unwrap_or_default).collect()
}

/// One delay makes a rank late on each of its communicators, so they do not add up.
fn late_by_step<'a>(
    by_communicator: impl Iterator<Item = &'a Vec<(&'a Visit, Nanos)>>,
    pace: Pace,
) -> Vec<Nanos> {
    let mut most = vec![0; pace.steps];
    for visits in by_communicator {
        let mut own: Vec<Nanos> = vec![0; pace.steps];
        for (step, late) in visits.iter().filter_map(|(it, late)| Some((it.step.get()?, *late))) {
            own[step] = own[step].saturating_add(late);
            most[step] = most[step].max(own[step]);
        }
    }
    most
}

/// From a member's visits on one communicator, each with how late it was. Also returns the
/// meeting that it was most late for.
fn lateness<'a>(
    settled: &'a Settled,
    member: &Member,
    pace: Pace,
    mut visits: Vec<(&Visit, Nanos)>,
) -> Option<(Straggler, &'a Meeting)> {
    visits.retain(|(visit, _)| visit.step.get().is_some_and(|step| step >= pace.warm_up));
    visits.sort_by_key(|&(_, late)| Reverse(late));
    // Jitter would water the mean down. What is under half of the typical delay does not count,
    // and that is the one at which half of all the lateness is reached.
    let mut rest = sum(visits.iter().map(|it| it.1)).div_ceil(2);
    let &(_, typical) = visits.iter().find(|&&(_, late)| {
        rest = rest.saturating_sub(late);
        rest == 0
    })?;
    let late = &visits[..visits.partition_point(|&(_, late)| late > typical / 2)];
    let &(worst, longest) = late.first()?;
    let mut by_operation = BTreeMap::<Operation, (Nanos, u64)>::new();
    for (visit, late) in late {
        let (time, count) = by_operation.entry(visit.kind.operation).or_default();
        (*time, *count) = (time.saturating_add(*late), *count + 1);
    }
    let (operation, (time, count)) = by_operation.into_iter().max_by_key(|&(_, total)| total)?;
    let alike = visits.iter().filter(|(visit, _)| visit.kind.operation == operation).count();
    let steps = BTreeSet::from_iter(late.iter().map(|(visit, _)| visit.step.get())).len();
    let meeting = settled.meeting_of(worst)?;
    let straggler = Straggler {
        worker: member.id,
        communicator: worst.kind.communicator.clone()?,
        operation: operation.name(),
        late_ns: time / count,
        share: count as f64 / alike as f64,
        share_of_steps: steps as f64 / (pace.steps - pace.warm_up) as f64,
        others: meeting.len() - 1,
        cost_ns: sum(late.iter().map(|it| it.1)) / (pace.steps - pace.warm_up) as Nanos,
        step_ns: pace.step_ns,
        has_steps: pace.has_steps,
        cause: "unknown",
        cause_ns: 0,
        source: None,
        after: None,
        place: Moment::new(Interval::new(
            worst.time.start.saturating_sub(longest),
            worst.time.start,
        )),
        doing: None,
    };
    Some((straggler, meeting))
}

/// Compares it with the ranks that waited for it, which should be doing the same.
fn explain(straggler: Straggler, index: usize, meeting: &Meeting, members: &[Member]) -> Straggler {
    let others = meeting.attendees().filter(|it| it.0 != index).map(|it| &members[it.0]);
    let peers = Vec::from_iter(others.filter(|it| it.pace.is_some()).map(|it| &it.habits));
    let excess = members[index].habits.excess_over(&peers);
    // With no peer to go by, everything would be an excess, and above all its usual kernels.
    let is_telling = |it: &Excess| it.of_cause >= straggler.cost_ns / 4 && !peers.is_empty();
    let Some(Excess { of_cause, of_pastime, pastime }) = excess.filter(is_telling) else {
        return straggler;
    };
    Straggler {
        cause: pastime.cause.map_or("compute", |waste| phrases(waste).0),
        cause_ns: of_cause,
        source: pastime.source,
        after: pastime.after,
        doing: Some(Doing {
            waste: pastime.cause,
            suspect: pastime.suspect,
            suspect_ns: of_pastime,
        }),
        ..straggler
    }
}

fn sum(times: impl Iterator<Item = Nanos>) -> Nanos {
    times.fold(0, Nanos::saturating_add)
}
