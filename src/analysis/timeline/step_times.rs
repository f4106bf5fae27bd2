//! A worker's steps as the report gives them. The names of the fields are keys of `--json`.

use std::cmp::Reverse;

use serde::Serialize;

use super::steps::StepSource;
use super::worker::{Worker, WorkerId};
use crate::analysis::statistics::quantile;
use crate::analysis::time_span::TimeSpan;
use crate::trace::activity::{Name, Nanos};

/// How long one worker's steps take.
#[derive(Debug, Serialize)]
pub struct StepTimes {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// The name of the range that marks the steps, or `None` if they were found by repetition.
    pub range: Option<Name>,
    pub count: usize,
    /// This many of the first steps are warm-up. The next five fields leave them out.
    pub warm_up: usize,
    pub median_ns: Nanos,
    pub p10_ns: Nanos,
    pub p90_ns: Nanos,
    pub max_ns: Nanos,
    /// These are the slow steps, the slowest first.
    pub outliers: Vec<SlowStep>,
    /// This has the length of every step, including the warm-up.
    pub durations_ns: Vec<Nanos>,
}

/// A steady step that took much longer than the median one.
#[derive(Debug, Serialize)]
pub struct SlowStep {
    pub step: usize,
    #[serde(flatten)]
    pub span: TimeSpan,
}

impl StepTimes {
    /// Returns `None` if no steps were found.
    pub fn of(worker: &Worker<'_>) -> Option<Self> {
        let steps = &worker.steps;
        let range = match &steps.source {
            StepSource::Range(name) => Some(name.clone()),
            StepSource::Repetition => None,
            StepSource::WholeWindows => return None,
        };
        let [p10_ns, p90_ns, max_ns] = [0.1, 0.9, 1.0]
            .map(|share| quantile(steps.steady().map(|step| steps.duration(step)), share));
        let slow = steps.steady().filter(|&step| steps.is_slow(step));
        let mut outliers = Vec::from_iter(
            slow.map(|step| SlowStep { step, span: TimeSpan::new(steps.all[step].time) }),
        );
        outliers.sort_by_key(|outlier| Reverse(outlier.span.duration_ns));
        Some(Self {
            worker: worker.id,
            range,
            count: steps.all.len(),
            warm_up: steps.warm_up,
            median_ns: steps.median,
            p10_ns,
            p90_ns,
            max_ns,
            outliers,
            durations_ns: steps.all.iter().map(|step| step.time.duration()).collect(),
        })
    }
}
