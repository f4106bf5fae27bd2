//! Makes the overlay's tracks: one for each finding, and the steps and the waits of each worker.

use std::collections::BTreeMap;

use super::facts::OverlayFacts;
use super::finding_slices::finding_slices;
use super::titles::{self, WorkerTitles};
use super::waits::{ShortCause, Wait, Waits};
use super::worker_timeline::{StepLabel, Stretch, WorkerTimeline};
use crate::analysis::findings::common::finding::rank_name;
use crate::analysis::report::contents::Report;
use crate::analysis::timeline::phases::Phase;
use crate::text;
use crate::trace::activity::overlay::{OverlayContent, OverlaySlice, OverlayTrack};
use crate::trace::activity::{Arg, Nanos};

const ABOUT_FINDINGS: &str = "Each slice is one of the worst instances of a finding of `gpufetto \
    report`. Select it for the evidence, the advice and the source line.";
const ABOUT_STEPS: &str = "Each slice is a step or another phase of the run. A step lasts until its \
    work has ended on the GPU.";
const ABOUT_LONG_WAITS: &str = "Each slice is a time in which the GPU computed nothing for this \
    process, named for its cause. Waits that are too short to see are on the tracks of short waits.";
const ABOUT_SHORT_WAITS: &str = "This is the share of the time that went to waits which are each too \
    short for a slice.";

/// Returns the tracks in the order in which they are listed.
pub fn overlay_tracks(report: &Report) -> Vec<OverlayTrack> {
    let facts = &report.overlay;
    let mut tracks = finding_tracks(report, facts);
    for worker in &facts.workers {
        let titles = WorkerTitles::new(worker.id, facts);
        let steps = worker.stretches.iter().map(|stretch| step_slice(stretch, worker));
        tracks.push(slices(titles.steps(), ABOUT_STEPS, steps.collect()));
        tracks.push(slices(
            titles.long_waits(),
            ABOUT_LONG_WAITS,
            worker.waits.long.iter().map(wait_slice).collect(),
        ));
        tracks.extend(short_waits_by_track(&worker.waits).into_iter().map(|(cause, sums)| {
            OverlayTrack {
                title: titles.short_waits(cause),
                description: ABOUT_SHORT_WAITS,
                content: OverlayContent::Percentages(percentages(&worker.waits, &sums)),
            }
        }));
    }
    tracks
}

fn slices(title: String, description: &'static str, slices: Vec<OverlaySlice>) -> OverlayTrack {
    OverlayTrack { title, description, content: OverlayContent::Slices(slices) }
}

fn finding_tracks(report: &Report, facts: &OverlayFacts) -> Vec<OverlayTrack> {
    let mut tracks = Vec::new();
    if report.findings.is_empty() && !facts.workers.is_empty() {
        let (time, name) = (facts.extent, report.lack_of_findings());
        let slice = OverlaySlice {
            time,
            name,
            category: "gpufetto.caption",
            args: Vec::new(),
            child: None,
        };
        tracks.push(slices(titles::NO_FINDINGS.to_owned(), ABOUT_FINDINGS, vec![slice]));
    }
    for (number, finding) in (1..).zip(&report.findings) {
        let title = titles::finding(number, report.findings.len());
        tracks.push(slices(title, ABOUT_FINDINGS, finding_slices(finding, Some(number), facts)));
    }
    for cost in &report.tracer {
        tracks.push(slices(
            titles::TRACER.to_owned(),
            ABOUT_FINDINGS,
            finding_slices(cost, None, facts),
        ));
    }
    tracks
}

fn step_slice(&Stretch { time, phase, step }: &Stretch, worker: &WorkerTimeline) -> OverlaySlice {
    let mut args = vec![Arg::new("phase", phase.name())];
    let (mut name, mut category) = (phase.title(worker.has_steps), "gpufetto.phase");
    if let Some(StepLabel { number, kind: kind @ Phase::Steps(kind_of_step), is_slow }) = step {
        let mark = match phase {
            Phase::StartUp => "warm-up ",
            _ if is_slow => "slow ",
            _ => "",
        };
        name =
            format!("{mark}{} {number}: {}", kind_of_step.singular(), text::nanos(time.duration()));
        category = "gpufetto.step";
        args.extend([
            Arg::new("step", number as u64),
            Arg::new("kind", kind.name()),
            Arg::new("is_slow", is_slow),
        ]);
    }
    OverlaySlice { time, name: text::capitalized(&name), category, args, child: None }
}

fn wait_slice(&Wait { time, phase, waste, late_rank }: &Wait) -> OverlaySlice {
    let mut args = vec![Arg::new("kind", waste.name()), Arg::new("phase", phase.name())];
    args.extend(late_rank.and_then(|worker| worker.rank).map(|rank| Arg::new("late_rank", rank)));
    let name = match late_rank {
        Some(worker) => format!("Waiting for {}", rank_name(worker)),
        None => text::capitalized(titles::of_waste(waste)),
    };
    OverlaySlice { time, name, category: "gpufetto.wait", args, child: None }
}

/// Returns the time of the short waits in each bucket, for each cause that has a hundredth of the
/// steady steps' time. The other causes are added up under `None`.
pub(super) fn short_waits_by_track(waits: &Waits) -> BTreeMap<Option<ShortCause>, Vec<Nanos>> {
    let counts = |phase: Phase| phase.is_steady() || phase == Phase::Evaluation;
    let steady = || waits.buckets.iter().enumerate().filter(|&(_, &(_, phase))| counts(phase));
    let least = steady().map(|(_, (time, _))| time.duration()).sum::<Nanos>() / 100;
    let mut tracks = BTreeMap::new();
    for (&cause, sums) in &waits.short {
        let matters = steady().map(|(index, _)| sums[index]).sum::<Nanos>() >= least;
        let track = tracks.entry(if matters { Some(cause) } else { None });
        for (total, sum) in track.or_insert_with(|| vec![0; sums.len()]).iter_mut().zip(sums) {
            *total += sum;
        }
    }
    tracks
}

/// Turns the time in each bucket into the values of a counter, which is 0 outside the buckets.
fn percentages(waits: &Waits, sums: &[Nanos]) -> Vec<(Nanos, f64)> {
    let mut values: Vec<(Nanos, f64)> = Vec::new();
    for (&(bucket, _), &sum) in waits.buckets.iter().zip(sums) {
        values.pop_if(|&mut (time, _)| time == bucket.start);
        values.push((bucket.start, 100.0 * sum as f64 / bucket.duration() as f64));
        values.push((bucket.end, 0.0));
    }
    values.dedup_by(|next, earlier| next.1 == earlier.1);
    values
}
