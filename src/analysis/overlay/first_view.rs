//! Chooses the time and the rows that answer the user's question on the first screen.

use anyhow::{Result, bail, ensure};

use super::busy_rows::BusyStream;
use super::finding_slices::{finding_slices, with_room_for_words};
use super::titles::{self, WorkerTitles};
use super::tracks::short_waits_by_track;
use super::waits::Wait;
use super::worker_timeline::WorkerTimeline;
use crate::analysis::findings::ABOUT_MEMORY;
use crate::analysis::findings::common::finding::Finding;
use crate::analysis::memory::usage::Measure;
use crate::analysis::report::contents::Report;
use crate::analysis::timeline::waste::Waste;
use crate::analysis::timeline::worker::WorkerId;
use crate::text;
use crate::trace::activity::{Interval, Nanos, ThreadId};

/// With more steps on the screen than this, their names cannot be read.
const MAX_STEPS: usize = 6;
/// The UI gives pinned rows two fifths of its height, which is this many pixels in a window of 800.
/// If they need more, it scrolls the first of them out of sight. The heights below are pixels too.
const ROOM_FOR_ROWS: usize = 250;
const COUNTER_HEIGHT: usize = 42;
const LANE_HEIGHT: usize = 18;
const ROW_PADDING: usize = 6;
const MAX_STREAMS: usize = 2;
/// A cause of waits gets rows of its own if it takes this share of the time on the screen.
const MIN_SHARE: f64 = 0.05;

/// The place in a trace that the user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Destination {
    /// This is the first finding, or typical steps if there is none.
    #[default]
    Answer,
    /// The number counts from 1, as the report does.
    Finding(usize),
    /// The time counts from the first event, as the report's times do.
    Moment(Nanos),
}

/// What the first screen shows.
#[derive(Debug)]
pub struct FirstView {
    /// The UI adds an eighth of this on each side.
    pub time: Interval,
    /// These rows are pinned, in this order.
    pub rows: Vec<Row>,
    /// The view is mostly about this worker.
    pub worker: Option<WorkerId>,
    /// The rows take this many pixels.
    height: usize,
}

/// A row of the timeline, or a few that belong together.
#[derive(Debug, PartialEq, Eq)]
pub enum Row {
    /// This is the overlay's track with that title.
    Overlay(String),
    Stream {
        worker: WorkerId,
        number: u64,
        has_lanes: bool,
    },
    Thread(WorkerId, ThreadId),
    Samples(WorkerId, ThreadId),
    Memory(WorkerId, Measure),
}

impl FirstView {
    /// Fails if the report has no such place.
    pub fn of(report: &Report, destination: Destination) -> Result<Self> {
        let (facts, count) = (&report.overlay, report.findings.len());
        let main = report.main_worker().and_then(|id| facts.worker(id));
        let time = match destination {
            Destination::Answer if count > 0 => return Ok(Self::of_finding(report, 1)),
            Destination::Finding(number) if (1..=count).contains(&number) => {
                return Ok(Self::of_finding(report, number));
            }
            Destination::Finding(number) => {
                let findings = text::count(count as f64, "finding", "findings");
                bail!("there is no finding {number}; the report has {findings}")
            }
            Destination::Answer => main.map_or(facts.extent, typical_steps),
            Destination::Moment(at) => {
                let [asked, last] = [at, facts.extent.duration()].map(text::moment);
                ensure!(
                    at <= facts.extent.duration(),
                    "{asked} is after the trace, which ends at {last}"
                );
                around_moment(facts.extent.start + at, main, facts.extent)
            }
        };
        let mut view = Self::new(time.intersection(facts.extent), main.map(|worker| worker.id));
        let is_in_view = |finding: &Finding| finding.span.interval().touches(time);
        if let Some(index) = report.findings.iter().position(is_in_view) {
            view.pin(Row::Overlay(titles::finding(index + 1, count)), slices_height(2));
        } else if count == 0 {
            view.pin(Row::Overlay(titles::NO_FINDINGS.to_owned()), slices_height(1));
        }
        if report.tracer.iter().any(is_in_view) {
            view.pin(Row::Overlay(titles::TRACER.to_owned()), slices_height(2));
        }
        if let Some(worker) = main {
            view.pin_steps_and_waits(worker, report);
            view.pin_streams_and_threads(worker);
        }
        Ok(view)
    }

    fn new(time: Interval, worker: Option<WorkerId>) -> Self {
        Self { time, rows: Vec::new(), worker, height: 0 }
    }

    fn of_finding(report: &Report, number: usize) -> Self {
        let (facts, finding) = (&report.overlay, &report.findings[number - 1]);
        let worker = facts.worker(finding.worker);
        let mut time = with_room_for_words(finding.span.interval(), finding, facts);
        if let Some(step) = worker.and_then(|worker| worker.steps_in(time).nth_back(MAX_STEPS)) {
            time.start = step.end;
        } else {
            time = time.padded(time.duration() / 10).intersection(facts.extent.union(time));
        }
        let mut view = Self::new(time, Some(finding.worker));
        let has_captions = finding_slices(finding, None, facts).iter().any(|it| it.child.is_some());
        let title = titles::finding(number, report.findings.len());
        view.pin(Row::Overlay(title), slices_height(if has_captions { 2 } else { 1 }));
        if let Some(worker) = worker {
            view.pin_steps_and_waits(worker, report);
            view.pin_rank_that_waits_for(worker.id, report);
        }
        if ABOUT_MEMORY.contains(&finding.kind)
            && let Some(usage) = report.memory.iter().find(|usage| usage.worker == finding.worker)
        {
            view.pin(Row::Memory(finding.worker, usage.measure), COUNTER_HEIGHT);
        }
        if let Some(worker) = worker {
            view.pin_streams_and_threads(worker);
        }
        view
    }

    /// Leaves out a row for which there is no room. It is still there among the rows below.
    fn pin(&mut self, row: Row, height: usize) {
        if self.height + height <= ROOM_FOR_ROWS {
            self.height += height;
            self.rows.push(row);
        }
    }

    fn pin_steps_and_waits(&mut self, worker: &WorkerTimeline, report: &Report) {
        let (titles, waits) = (WorkerTitles::new(worker.id, &report.overlay), &worker.waits);
        self.pin(Row::Overlay(titles.steps()), slices_height(1));
        self.pin(Row::Overlay(titles.long_waits()), slices_height(1));
        let in_view = |sums: Vec<Nanos>| -> Nanos {
            let buckets = waits.buckets.iter().zip(sums);
            buckets.filter(|((time, _), _)| time.touches(self.time)).map(|(_, sum)| sum).sum()
        };
        let tracks = short_waits_by_track(waits).into_iter();
        let largest = tracks.map(|(cause, sums)| (in_view(sums), cause)).max();
        if let Some((_, cause)) = largest.filter(|&(time, _)| self.is_much(time)) {
            self.pin(Row::Overlay(titles.short_waits(cause)), COUNTER_HEIGHT);
        }
    }

    /// Pins the rows of the worker that waits longest for `late`, if that is long.
    fn pin_rank_that_waits_for(&mut self, late: WorkerId, report: &Report) {
        let workers = report.overlay.workers.iter();
        let waits =
            workers.map(|it| (self.time_waited(it, |wait| wait.late_rank == Some(late)), it));
        let longest = waits.max_by_key(|&(time, _)| time);
        let Some((_, waiter)) = longest.filter(|&(time, _)| self.is_much(time)) else { return };
        let titles = WorkerTitles::new(waiter.id, &report.overlay);
        self.pin(Row::Overlay(titles.long_waits()), slices_height(1));
        if let Some(stream) = waiter.rows.streams.iter().find(|stream| stream.communicates) {
            self.pin_stream(waiter.id, stream);
        }
    }

    fn pin_streams_and_threads(&mut self, worker: &WorkerTimeline) {
        for stream in worker.rows.streams.iter().take(MAX_STREAMS) {
            self.pin_stream(worker.id, stream);
        }
        if let Some(thread) = worker.rows.sampled_thread
            && self.is_much(self.time_waited(worker, |wait| is_stall(wait.waste)))
        {
            self.pin(Row::Samples(worker.id, thread), slices_height(2));
        }
        if let Some((thread, depth)) = worker.rows.launching_thread {
            self.pin(Row::Thread(worker.id, thread), slices_height(depth));
        }
    }

    fn pin_stream(&mut self, worker: WorkerId, &BusyStream { number, has_lanes, .. }: &BusyStream) {
        let rows = if has_lanes { 2 } else { 1 };
        self.pin(Row::Stream { worker, number, has_lanes }, rows * slices_height(1));
    }

    fn time_waited(&self, worker: &WorkerTimeline, counts: impl Fn(&Wait) -> bool) -> Nanos {
        let waits = worker.waits.long.iter().filter(|wait| counts(wait));
        waits.map(|wait| wait.time.intersection(self.time).duration()).sum()
    }

    fn is_much(&self, time: Nanos) -> bool {
        time as f64 > self.time.duration() as f64 * MIN_SHARE
    }
}

fn slices_height(depth: usize) -> usize {
    depth * LANE_HEIGHT + ROW_PADDING
}

/// Returns whether the host is sampled during this waste.
fn is_stall(waste: Waste) -> bool {
    matches!(waste, Waste::InputStall | Waste::HostStall) || waste.explains_slow_steps()
}

/// Returns the median step with those of its neighbours that are not much longer, or all the work
/// if there are no steps.
fn typical_steps(worker: &WorkerTimeline) -> Interval {
    let typical = worker.typical;
    let neighbours = worker.steps_in(typical.padded(1));
    let alike = neighbours.filter(|step| step.duration() / 5 <= typical.duration() / 4);
    alike.fold(typical, Interval::union)
}

/// Returns a time that has `moment` in its middle, and is three steps long.
fn around_moment(moment: Nanos, worker: Option<&WorkerTimeline>, extent: Interval) -> Interval {
    let moment = Interval::new(moment, moment);
    match worker.filter(|worker| worker.has_steps) {
        Some(worker) => moment.padded(worker.typical.duration() / 2 * 3),
        None => moment.padded(extent.duration() / 100),
    }
}
