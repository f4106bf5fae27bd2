//! Puts a finding on the timeline, at its worst instances.

use std::cmp::Reverse;

use super::facts::OverlayFacts;
use crate::analysis::findings::common::finding::Finding;
use crate::analysis::findings::{SLOW_STEPS, STRAGGLER};
use crate::analysis::timeline::phases::Phase;
use crate::text;
use crate::trace::activity::overlay::OverlaySlice;
use crate::trace::activity::{Arg, Interval, source_line};

const MAX_INSTANCES: usize = 5;

/// Returns the slices of a finding in order of time. `number` is the one that the report gives it.
pub fn finding_slices(
    finding: &Finding,
    number: Option<usize>,
    facts: &OverlayFacts,
) -> Vec<OverlaySlice> {
    let worst = finding.span.interval();
    let mut others = other_instances(finding, facts);
    others.retain(|other| other.duration() >= worst.duration() / 2);
    others.sort_by_key(|other| Reverse(other.duration()));

    let mut slices = vec![slice_at(worst, finding, number, facts)];
    for other in others {
        if slices.len() == MAX_INSTANCES {
            break;
        }
        let time = with_room_for_words(other, finding, facts);
        if slices.iter().all(|slice| slice.time.end <= time.start || time.end <= slice.time.start) {
            slices.push(slice_at(other, finding, number, facts));
        }
    }
    slices.sort_by_key(|slice| slice.time);
    slices
}

/// Returns the time over which the sentence about `instance` is shown. A short instance has no room
/// for it, so it gets the time of its step, or as much time as a step takes.
pub fn with_room_for_words(
    instance: Interval,
    finding: &Finding,
    facts: &OverlayFacts,
) -> Interval {
    let worker = facts.worker(finding.worker).filter(|worker| worker.has_steps);
    let in_steps =
        worker.map_or(instance, |it| it.steps_in(instance).fold(instance, Interval::union));
    let least =
        worker.map_or(facts.extent.duration() / 100, |worker| worker.typical.duration() / 2);
    let room = in_steps.padded(least.saturating_sub(in_steps.duration()) / 2);
    let room = room.intersection(facts.extent.union(instance));
    if instance.duration() >= room.duration() / 3 * 2 { instance } else { room }
}

fn other_instances(finding: &Finding, facts: &OverlayFacts) -> Vec<Interval> {
    let worker = facts.worker(finding.worker);
    match finding.kind {
        SLOW_STEPS => {
            let stretches = worker.into_iter().flat_map(|worker| &worker.stretches);
            let slow = stretches.filter(|stretch| stretch.step.is_some_and(|step| step.is_slow));
            slow.map(|step| step.time).collect()
        }
        STRAGGLER => {
            let waits = facts.workers.iter().flat_map(|worker| &worker.waits.long);
            let waits = waits.filter(|wait| wait.late_rank == Some(finding.worker));
            waits.filter(|wait| wait.phase != Phase::StartUp).map(|wait| wait.time).collect()
        }
        kind => {
            let waits = worker.into_iter().flat_map(|worker| &worker.waits.long);
            let waits =
                waits.filter(|it| it.waste.name() == kind && Some(it.phase) == finding.phase);
            waits.map(|wait| wait.time).collect()
        }
    }
}

fn slice_at(
    instance: Interval,
    finding: &Finding,
    number: Option<usize>,
    facts: &OverlayFacts,
) -> OverlaySlice {
    let is_worst = instance == finding.span.interval();
    let mut args = vec![Arg::new("summary", &*finding.summary)];
    args.extend(finding.source.as_ref().map(|line| Arg::new(source_line::ARG, line.in_words())));
    args.extend([
        Arg::new("evidence", &*finding.evidence),
        Arg::new("advice", finding.advice),
        Arg::new("kind", finding.kind),
        Arg::new("is_worst", is_worst),
    ]);
    args.extend(number.map(|number| Arg::new("number", number as u64)));
    let slice = |time, name, category| OverlaySlice {
        time,
        name,
        category,
        args: args.clone(),
        child: None,
    };

    let room = with_room_for_words(instance, finding, facts);
    if room == instance {
        return slice(instance, finding.summary.clone(), "gpufetto.finding");
    }
    let name = format!("Here: {}", text::nanos(instance.duration()));
    let child = Some(Box::new(slice(instance, name, "gpufetto.finding")));
    OverlaySlice { child, ..slice(room, finding.summary.clone(), "gpufetto.caption") }
}
