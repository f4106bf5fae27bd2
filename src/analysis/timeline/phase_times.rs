//! How a worker's recorded time divides among its phases. The names of the fields are keys of
//! `--json`.

use serde::Serialize;

use super::phases::Phase;
use super::waste::WasteTotals;
use super::worker::{Worker, WorkerId};
use crate::trace::activity::Nanos;

/// All the time that one worker spent in one phase.
#[derive(Debug, Serialize)]
pub struct PhaseTime {
    #[serde(flatten)]
    pub worker: WorkerId,
    pub phase: Phase,
    #[serde(skip)]
    pub title: String,
    /// This counts the phase's steps, or how often it came. Start-up has its steps of warm-up.
    pub count: usize,
    pub total_ns: Nanos,
    /// No kernel ran for this much of the time.
    pub idle_ns: Nanos,
}

impl PhaseTime {
    /// Returns a row for each phase that took any time.
    pub fn all_of(worker: &Worker<'_>, waste: &WasteTotals) -> Vec<Self> {
        let steps = &worker.steps;
        let totals = steps.phase_totals().into_iter().filter(|&(_, (_, total))| total > 0);
        let row = |(phase, (count, total_ns))| Self {
            worker: worker.id,
            phase,
            title: phase.title(steps.were_found()),
            count: match phase {
                Phase::StartUp => steps.warm_up,
                Phase::BeforeSteps | Phase::Work | Phase::AfterSteps => 0,
                _ => count,
            },
            total_ns,
            idle_ns: waste.idle_time(phase),
        };
        totals.map(row).collect()
    }
}
