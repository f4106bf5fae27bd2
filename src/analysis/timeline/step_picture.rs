//! A typical step as a few rows of bars, for the HTML page to draw.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::attribution::attribute_waste;
use super::phases::Phase;
use super::view::View;
use super::worker::{Worker, WorkerId};
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::time_span::TimeSpan;
use crate::text;
use crate::trace::activity::{Interval, Nanos};

/// What is shorter than a step divided by this is joined with its neighbours.
const RESOLUTION: Nanos = 500;
const MAX_STREAMS: usize = 6;
const MAX_RANGE_ROWS: usize = 3;

/// One step of one worker.
#[derive(Debug)]
pub struct StepPicture {
    pub worker: WorkerId,
    pub phase: Phase,
    /// This is the step's number, unless no steps were found.
    pub step: Option<usize>,
    pub span: TimeSpan,
    pub rows: Vec<PictureRow>,
}

/// One row of a picture. Its bars are in order, and do not overlap.
#[derive(Debug)]
pub struct PictureRow {
    pub subject: RowSubject,
    pub bars: Vec<PictureBar>,
}

/// What a row shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSubject {
    /// The row has the host's ranges that lie inside this many others.
    Ranges(usize),
    Stream(u64),
    /// The row has the time that a finding of this `kind` is about.
    Waste(&'static str),
}

/// One thing, or several short ones that lie close together.
#[derive(Debug)]
pub struct PictureBar {
    /// This counts from the start of the step.
    pub time: Interval,
    /// The things take this much of the bar's time.
    pub filled_ns: Nanos,
    pub count: usize,
    /// This names a long one of the things, and is safe to print.
    pub name: String,
    pub is_copy: bool,
}

impl StepPicture {
    /// Draws the median step of `phase`, or of the main phase if `phase` has no steps.
    pub fn of<'v>(
        view: &'v View<'v>,
        worker: &Worker<'v>,
        phase: Phase,
        names: &ShortNames,
    ) -> Self {
        let (tables, steps) = (view.tables, &worker.steps);
        let step = steps.median_step(phase).unwrap_or_else(|| steps.typical());
        let span = steps.all[step].time;
        let mut rows = Vec::new();

        let ranges = tables.processes[worker.process].ranges.iter().filter(|range| {
            range.time.intersection(span).duration() > span.duration() / RESOLUTION
                && tables.threads[range.thread as usize].launches_kernels
        });
        // Each range goes on the first row that is free when it begins.
        let mut levels: [(Nanos, Vec<PictureBar>); MAX_RANGE_ROWS] = Default::default();
        for range in ranges {
            if let Some((end, bars)) = levels.iter_mut().find(|(end, _)| *end <= range.time.start) {
                *end = range.time.end;
                add_bar(bars, span, range.time, false, || {
                    text::name(tables.ranges.name(range.node))
                });
            }
        }
        let levels = levels.into_iter().enumerate();
        rows.extend(
            levels
                .map(|(level, (_, bars))| PictureRow { subject: RowSubject::Ranges(level), bars }),
        );

        let mut streams = BTreeMap::<u64, Vec<PictureBar>>::new();
        for work in view.all_works(worker.list) {
            if work.time.intersection(span).duration() > 0 {
                let (bars, work_type) = (
                    streams.entry(tables.stream_of(work).number).or_default(),
                    tables.type_of(work),
                );
                add_bar(bars, span, work.time, work_type.is_copy_or_fill(), || {
                    names.get(&work_type.name)
                });
            }
        }
        let mut streams = Vec::from_iter(streams);
        streams
            .sort_by_key(|(_, bars)| Reverse(saturating_sum(bars.iter().map(|bar| bar.filled_ns))));
        let streams = streams.into_iter().take(MAX_STREAMS);
        rows.extend(
            streams.map(|(number, bars)| PictureRow { subject: RowSubject::Stream(number), bars }),
        );

        let mut wasted = attribute_waste(view, worker, Some(span)).watched_parts;
        wasted.sort_by_key(|&(time, waste)| (waste, time));
        for parts in wasted.chunk_by(|one, next| one.1 == next.1) {
            let mut bars = Vec::new();
            parts.iter().for_each(|&(time, _)| add_bar(&mut bars, span, time, false, String::new));
            rows.push(PictureRow { subject: RowSubject::Waste(parts[0].1.name()), bars });
        }
        rows.retain(|row| !row.bars.is_empty());
        Self {
            worker: worker.id,
            phase: steps.all[step].phase,
            step: if steps.were_found() { Some(step) } else { None },
            span: TimeSpan::new(span),
            rows,
        }
    }
}

/// Adds the part of `time` that lies in `span`. Times must come in order of their starts.
fn add_bar(
    bars: &mut Vec<PictureBar>,
    span: Interval,
    time: Interval,
    is_copy: bool,
    name: impl FnOnce() -> String,
) {
    let (time, shortest) = (time.intersection(span), span.duration() / RESOLUTION);
    let start = (time.start - span.start).max(bars.last().map_or(0, |last| last.time.end));
    let time = Interval::new(start, (time.end - span.start).max(start));
    match bars.last_mut() {
        Some(last) if time.end - last.time.start <= shortest || time.duration() == 0 => {
            (last.time.end, last.count) = (time.end, last.count + 1);
            if time.duration() > last.filled_ns {
                (last.name, last.is_copy) = (name(), is_copy);
            }
            last.filled_ns += time.duration();
        }
        _ => bars.push(PictureBar {
            time,
            filled_ns: time.duration(),
            count: 1,
            name: name(),
            is_copy,
        }),
    }
}
