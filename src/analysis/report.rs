//! All that `gpufetto report` says. The fields' names are the keys of `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::call_tree::{Line, Source};
use super::critical_path::{self, CriticalPath};
use super::findings::{self, Finding, Moment};
use super::flames::{self, Flame};
use super::gauges::{self, CounterMeans};
use super::idle_totals::{IdleTotals, LaneIdle, LongGap, Waker};
use super::lines::{self, LineTotal};
use super::range_tree::Node;
use super::short_names::ShortNames;
use super::steps::{FoundBy, Steps, quantile};
use super::tables::Tables;
use super::totals::{
    self, Communication, CopyTotal, KernelTotal, LaunchDelay, OperatorTotal, RangeTotal,
};
use super::view::{Scope, View};
use super::warnings::{self, Warning};
use super::worker::{self, Worker, WorkerId};
use crate::activity::{Name, Nanos};

#[derive(Debug, Serialize)]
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

/// The synchronizations made through one function.
#[derive(Debug, Serialize)]
pub struct SyncTotal {
    pub name: Name,
    #[serde(flatten)]
    pub cost: SyncCost,
    pub sources: Vec<SyncSource>,
}

#[derive(Debug, Serialize)]
pub struct SyncSource {
    /// The ranges around the calls, from the outermost.
    pub range: String,
    pub thread: Option<Name>,
    pub source: Option<Source>,
    #[serde(flatten)]
    pub cost: SyncCost,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SyncCost {
    pub count: u64,
    pub blocked_ns: Nanos,
    pub idle_after_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct ProcessName {
    pub pid: u32,
    pub rank: Option<u32>,
    pub name: String,
}

impl Report {
    /// `top` limits the lists that could otherwise have no end. `warnings` are those on reading.
    pub fn new(
        tables: &Tables,
        scope: &Scope,
        top: usize,
        mut warnings: Vec<Warning>,
    ) -> Result<Self> {
        let view = &View::new(tables, scope)?;
        let names = &ShortNames::new(tables.work_types.iter().map(|it| &it.name));
        let workers = &worker::workers(view, Steps::find);
        warnings.extend(warnings::on_records(view, names));
        let IdleTotals { gpus, streams, wakers, gaps } = IdleTotals::new(view, top, names);
        let (ranges, operators) = totals::ranges(view, top);
        let counters = Vec::from_iter(workers.iter().map(|worker| gauges::means(view, worker)));
        let processes = workers.iter().filter(|worker| worker.is_main).map(|worker| ProcessName {
            pid: worker.id.pid,
            rank: worker.id.rank,
            name: tables.processes[worker.process].identity.name.clone(),
        });
        Ok(Self {
            findings: findings::find(view, workers, &counters, names),
            warnings,
            steps: workers.iter().filter_map(|worker| step_times(worker, tables)).collect(),
            critical_path: workers.iter().map(|worker| critical_path::find(view, worker)).collect(),
            counters: counters.into_iter().flatten().collect(),
            kernels: totals::kernels(view, top),
            copies: totals::copies(view),
            launch_delay: totals::launch_delays(view),
            communication: totals::communication(view),
            gpus,
            streams,
            wakers,
            gaps,
            syncs: sync_totals(workers, tables, top),
            ranges,
            operators,
            stacks: lines::totals(view, workers, top),
            processes: processes.collect(),
            flames: flames::flames(view, names),
        })
    }
}

fn step_times(worker: &Worker<'_>, tables: &Tables) -> Option<StepTimes> {
    let steps = &worker.steps;
    let range = match &steps.found_by {
        FoundBy::Range(name) => Some(name.clone()),
        FoundBy::Repetition => None,
        FoundBy::Nothing => return None,
    };
    let [p10_ns, p90_ns, max_ns] = [0.1, 0.9, 1.0]
        .map(|share| quantile(steps.steady().map(|step| steps.duration(step)), share));
    let slow = steps.steady().filter(|&step| steps.is_slow(step));
    let mut outliers = Vec::from_iter(
        slow.map(|step| Outlier { step, place: Moment::new(steps.all[step].time, tables) }),
    );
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

impl SyncCost {
    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.blocked_ns = self.blocked_ns.saturating_add(other.blocked_ns);
        self.idle_after_ns = self.idle_after_ns.saturating_add(other.idle_after_ns);
    }

    fn costliest_first(self) -> impl Ord {
        Reverse((self.idle_after_ns, self.blocked_ns))
    }
}

fn sync_totals(workers: &[Worker<'_>], tables: &Tables, top: usize) -> Vec<SyncTotal> {
    let mut by_name =
        BTreeMap::<&Name, BTreeMap<(Node, &Option<Name>, Option<Line>), SyncCost>>::new();
    for sync in workers.iter().filter(|worker| worker.is_main).flat_map(|worker| &worker.syncs) {
        let sources = by_name.entry(&tables.call_type_of(sync.call).name).or_default();
        let thread = &tables.threads[sync.call.thread as usize].name;
        let source = (sync.call.range, thread, tables.stacks.users_line(sync.call.stack));
        let cost =
            SyncCost { count: 1, blocked_ns: sync.time.duration(), idle_after_ns: sync.idle_after };
        sources.entry(source).or_default().add(cost);
    }
    let mut totals = Vec::from_iter(by_name.into_iter().map(|(name, sources)| {
        let mut cost = SyncCost::default();
        sources.values().for_each(|&source| cost.add(source));
        let mut sources = Vec::from_iter(sources);
        sources.sort_by_key(|(_, cost)| cost.costliest_first());
        let sources =
            sources.into_iter().take(top).map(|((range, thread, line), cost)| SyncSource {
                range: tables.ranges.path(range),
                thread: thread.clone(),
                source: line.map(|line| tables.stacks.source(line).clone()),
                cost,
            });
        SyncTotal { name: name.clone(), cost, sources: sources.collect() }
    }));
    totals.sort_by_key(|total| total.cost.costliest_first());
    totals
}
