//! All that `gpufetto report` says. The fields' names are the keys of `--json`.

use std::cmp::Reverse;

use serde::Serialize;

use crate::analysis::findings::wasted_time::{Finding, Moment};
use crate::analysis::ranks::{Absence, CollectiveTotal, RankTotal, Straggler};
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::critical_path::CriticalPath;
use crate::analysis::timeline::steps::{FoundBy, quantile};
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::analysis::totals::flames::Flame;
use crate::analysis::totals::idle::{LaneIdle, LongGap, Waker};
use crate::analysis::totals::lines::LineTotal;
use crate::analysis::totals::syncs::SyncTotal;
use crate::analysis::totals::work::{
    Communication, CopyTotal, KernelTotal, LaunchDelay, OperatorTotal, RangeTotal,
};
use crate::analysis::warnings::Warning;
use crate::trace::activity::{Name, Nanos};

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub warnings: Vec<Warning>,
    pub steps: Vec<StepTimes>,
    pub critical_path: Vec<CriticalPath>,
    pub counters: Vec<CounterMeans>,
    pub kernels: Vec<KernelTotal>,
    pub copies: Vec<CopyTotal>,
    pub launch_delay: Vec<LaunchDelay>,
    pub communication: Vec<Communication>,
    pub collectives: Vec<CollectiveTotal>,
    pub ranks: Vec<RankTotal>,
    pub stragglers: Vec<Straggler>,
    pub absences: Vec<Absence>,
    pub gpus: Vec<LaneIdle>,
    pub streams: Vec<LaneIdle>,
    pub wakers: Vec<Waker>,
    pub gaps: Vec<LongGap>,
    pub syncs: Vec<SyncTotal>,
    pub ranges: Vec<RangeTotal>,
    pub operators: Vec<OperatorTotal>,
    pub stacks: Vec<LineTotal>,
    pub processes: Vec<ProcessName>,
    #[serde(skip)]
    pub flames: Vec<Flame>,
}

#[derive(Debug, Serialize)]
pub struct StepTimes {
    #[serde(flatten)]
    pub worker: WorkerId,
    /// The name of the range that marks them. None if they were found by repetition.
    pub range: Option<Name>,
    pub count: usize,
    /// How many of the first ones are warm-up. The times that follow leave them out.
    pub warm_up: usize,
    pub median_ns: Nanos,
    pub p10_ns: Nanos,
    pub p90_ns: Nanos,
    pub max_ns: Nanos,
    /// The slowest first.
    pub outliers: Vec<Outlier>,
    /// Of every step.
    pub durations_ns: Vec<Nanos>,
}

#[derive(Debug, Serialize)]
pub struct Outlier {
    pub step: usize,
    #[serde(flatten)]
    pub place: Moment,
}

#[derive(Debug, Serialize)]
pub struct ProcessName {
    pub pid: u32,
    pub rank: Option<u32>,
    pub name: String,
}

pub fn step_times(worker: &Worker<'_>) -> Option<StepTimes> {
    let steps = &worker.steps;
    let range = match &steps.found_by {
        FoundBy::Range(name) => Some(name.clone()),
        FoundBy::Repetition => None,
        FoundBy::Nothing => return None,
    };
    let [p10_ns, p90_ns, max_ns] = [0.1, 0.9, 1.0]
        .map(|share| quantile(steps.steady().map(|step| steps.duration(step)), share));
    let slow = steps.steady().filter(|&step| steps.is_slow(step));
    let mut outliers =
        Vec::from_iter(slow.map(|step| Outlier { step, place: Moment::new(steps.all[step].time) }));
    outliers.sort_by_key(|outlier| Reverse(outlier.place.duration_ns));
    Some(StepTimes {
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
