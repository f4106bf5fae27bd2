//! What is kept of one worker's timeline, once its tables are gone.

use super::busy_rows::BusyRows;
use super::waits::Waits;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::Waste;
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::trace::activity::Interval;

/// One worker's steps and waits, and the rows on which its steady steps ran.
#[derive(Debug)]
pub struct WorkerTimeline {
    pub id: WorkerId,
    /// These are in order of time, and do not overlap.
    pub stretches: Vec<Stretch>,
    pub has_steps: bool,
    /// This is the median step of the main phase, or all the work if there are no steps.
    pub typical: Interval,
    pub waits: Waits,
    pub rows: BusyRows,
}

/// A step, or a part of the run that is no step.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub time: Interval,
    pub phase: Phase,
    pub step: Option<StepLabel>,
}

#[derive(Clone, Copy, Debug)]
pub struct StepLabel {
    pub number: usize,
    /// This is the phase that the step would have if it were neither warm-up nor slow.
    pub kind: Phase,
    pub is_slow: bool,
}

impl WorkerTimeline {
    /// `wasted` has each part of the worker's waste.
    pub fn new(view: &View<'_>, worker: &Worker<'_>, wasted: Vec<(Interval, Waste)>) -> Self {
        let (steps, stretches) = (&worker.steps, stretches_of(&worker.steps));
        Self {
            id: worker.id,
            has_steps: steps.were_found(),
            typical: steps.all[steps.typical()].time,
            waits: Waits::new(wasted, &phases_of(&stretches), steps.median),
            stretches,
            rows: BusyRows::of(view, worker),
        }
    }

    /// Returns the times of the steps that overlap `time`, or that hold it if it is a moment.
    pub fn steps_in(&self, time: Interval) -> impl DoubleEndedIterator<Item = Interval> + Clone {
        let first = self.stretches.partition_point(|it| it.time.end <= time.start);
        let end = self.stretches.partition_point(|it| it.time.start < time.end.max(time.start + 1));
        let steps = self.stretches[first..end.max(first)].iter().filter(|it| it.step.is_some());
        steps.map(|step| step.time)
    }
}

fn stretches_of(steps: &Steps) -> Vec<Stretch> {
    let of_steps = steps.all.iter().enumerate().map(|(number, step)| {
        let label = StepLabel { number, kind: step.kind, is_slow: step.is_slow };
        let label = if steps.were_found() { Some(label) } else { None };
        Stretch { time: step.time, phase: step.phase, step: label }
    });
    let others = steps.interludes.iter();
    let others = others.map(|it| Stretch { time: it.time, phase: it.phase, step: None });
    let mut stretches = Vec::from_iter(of_steps.chain(others));
    stretches.sort_by_key(|stretch| stretch.time);
    stretches
}

/// Joins the stretches of one phase that follow each other.
fn phases_of(stretches: &[Stretch]) -> Vec<(Interval, Phase)> {
    let runs =
        stretches.chunk_by(|one, next| (one.time.end, one.phase) == (next.time.start, next.phase));
    runs.map(|run| (run[0].time.union(run[run.len() - 1].time), run[0].phase)).collect()
}
