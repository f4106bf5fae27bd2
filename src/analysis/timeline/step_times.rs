//! A worker's steps as the report gives them. The names of the fields are keys of `--json`.

use std::cmp::Reverse;

use serde::Serialize;

use super::phases::Phase;
use super::steps::{StepSource, Steps};
use super::view::View;
use super::worker::{Worker, WorkerId, find_workers};
use crate::analysis::scope::Scope;
use crate::analysis::statistics::quantile;
use crate::analysis::tables::rows::Tables;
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
    /// This many of the first steps are warm-up.
    pub warm_up: usize,
    /// These are the figures of the kind that most steps have.
    #[serde(flatten)]
    pub main: StepLengths,
    /// This has each kind of step, with the main one first.
    pub kinds: Vec<KindOfStep>,
    /// These are the slow steps, the slowest first.
    pub outliers: Vec<SlowStep>,
    /// This has the length of every step, including the warm-up.
    pub durations_ns: Vec<Nanos>,
    /// These are the numbers of the steps that have a sampled replay.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sampled_steps: Vec<usize>,
}

/// The steady steps of one kind, including the slow ones.
#[derive(Debug, Serialize)]
pub struct KindOfStep {
    pub phase: Phase,
    pub count: usize,
    #[serde(flatten)]
    pub lengths: StepLengths,
}

/// How long some steps take.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepLengths {
    pub median_ns: Nanos,
    pub p10_ns: Nanos,
    pub p90_ns: Nanos,
    pub max_ns: Nanos,
}

/// A steady step that took much longer than the median one.
#[derive(Debug, Serialize)]
pub struct SlowStep {
    pub step: usize,
    #[serde(flatten)]
    pub span: TimeSpan,
}

impl StepTimes {
    /// Returns the steps of each worker that has any, without the rest of a report.
    pub fn all_in(tables: &Tables, scope: &Scope) -> anyhow::Result<Vec<Self>> {
        let view = &View::new(tables, scope, None)?;
        Ok(find_workers(view, Steps::find).iter().filter_map(Self::of).collect())
    }

    /// Returns `None` if no steps were found.
    pub fn of(worker: &Worker<'_>) -> Option<Self> {
        let steps = &worker.steps;
        let range = match &steps.source {
            StepSource::Range(name) => Some(name.clone()),
            StepSource::Repetition => None,
            StepSource::WholeWindows => return None,
        };
        let mut phases = Vec::from_iter(steps.steady().map(|step| steps.all[step].kind));
        phases.sort_by_key(|&phase| (phase != steps.main_phase, phase));
        phases.dedup();
        let kinds = Vec::from_iter(phases.into_iter().map(|phase| KindOfStep::of(steps, phase)));
        let slow = steps.steady().filter(|&step| steps.all[step].is_slow);
        let mut outliers = Vec::from_iter(
            slow.map(|step| SlowStep { step, span: TimeSpan::new(steps.all[step].time) }),
        );
        outliers.sort_by_key(|outlier| Reverse(outlier.span.duration_ns));
        Some(Self {
            worker: worker.id,
            range,
            count: steps.all.len(),
            warm_up: steps.warm_up,
            main: kinds[0].lengths,
            kinds,
            outliers,
            durations_ns: steps.all.iter().map(|step| step.time.duration()).collect(),
            sampled_steps: (0..steps.all.len()).filter(|&it| steps.all[it].has_sample).collect(),
        })
    }
}

impl KindOfStep {
    fn of(steps: &Steps, phase: Phase) -> Self {
        let alike = steps.steady().filter(|&step| steps.all[step].kind == phase);
        let timed = alike.clone().filter(|&step| steps.all[step].is_timed);
        let durations = Vec::from_iter(timed.map(|step| steps.duration(step)));
        let [median_ns, p10_ns, p90_ns, max_ns] =
            [0.5, 0.1, 0.9, 1.0].map(|share| quantile(durations.iter().copied(), share));
        Self {
            phase,
            count: alike.count(),
            lengths: StepLengths { median_ns, p10_ns, p90_ns, max_ns },
        }
    }
}
