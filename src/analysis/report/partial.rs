//! What one set of tables contributes to a report: all that can be said without the other inputs.

use std::collections::BTreeMap;
use std::mem;

use anyhow::Result;

use super::contents::ProcessName;
use super::memory_picture::MemoryPicture;
use crate::analysis::findings::RULES;
use crate::analysis::findings::common::facts::WorkerFacts;
use crate::analysis::findings::common::finding::Finding;
use crate::analysis::findings::common::rule;
use crate::analysis::hang::watched_process::WatchedProcess;
use crate::analysis::kernels::metrics::sums::FittedGpus;
use crate::analysis::kernels::throughput::{Throughput, throughputs};
use crate::analysis::memory::usage::{MemoryInScope, MemoryUsage};
use crate::analysis::overlay::worker_timeline::WorkerTimeline;
use crate::analysis::ranks::from_tables::ranks_in;
use crate::analysis::ranks::rank::Rank;
use crate::analysis::scope::Scope;
use crate::analysis::scope_check::ScopeCheck;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::attribution::attribute_waste;
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::critical_path::CriticalPath;
use crate::analysis::timeline::graph_sampling::GraphSampling;
use crate::analysis::timeline::latencies::{RangeLatency, range_latencies};
use crate::analysis::timeline::phase_times::PhaseTime;
use crate::analysis::timeline::step_picture::StepPicture;
use crate::analysis::timeline::step_times::StepTimes;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::{ALL_TIME, View};
use crate::analysis::timeline::waste::Waste;
use crate::analysis::timeline::worker::{Worker, find_workers};
use crate::analysis::totals::gpus::{CommunicationTotal, LaunchDelay};
use crate::analysis::totals::idle::IdleFigures;
use crate::analysis::totals::sums::Sums;
use crate::analysis::warnings::RecordProblems;
use crate::trace::activity::Nanos;

/// What a report is to be about.
#[derive(Clone, Default)]
pub struct ReportOptions {
    pub scope: Scope,
    /// The lists that could otherwise have no end are cut to this many rows.
    pub top: usize,
    pub with_flame_graph: bool,
    pub with_step_picture: bool,
    pub with_overlay: bool,
    /// Whether a slow step is what the inputs were saved for, so that it counts however rare it is.
    pub is_about_slow_step: bool,
}

/// What one set of tables contributes to a report.
pub struct PartialReport {
    pub(super) rows: LocalRows,
    pub(super) sums: Sums,
    /// These leave start-up out.
    pub(super) steady_sums: Sums,
    pub(super) ranks: Vec<Rank>,
    pub(super) timelines: Vec<WorkerTimeline>,
    pub(super) snapshots: Vec<WatchedProcess>,
    pub(super) problems: RecordProblems,
    pub(super) scope_check: ScopeCheck,
}

/// The lists in which each row is about one worker or one GPU, and so is final as soon as it is
/// made.
#[derive(Default)]
pub(super) struct LocalRows {
    pub findings: Vec<Finding>,
    pub phases: Vec<PhaseTime>,
    pub steps: Vec<StepTimes>,
    pub graph_sampling: Vec<GraphSampling>,
    pub latencies: Vec<RangeLatency>,
    pub critical_paths: Vec<CriticalPath>,
    pub pictures: Vec<StepPicture>,
    pub counters: Vec<CounterMeans>,
    pub throughputs: Vec<Throughput>,
    pub memory: Vec<MemoryUsage>,
    pub memory_pictures: Vec<MemoryPicture>,
    pub processes: Vec<ProcessName>,
    pub launch_delays: Vec<LaunchDelay>,
    pub communication: Vec<CommunicationTotal>,
    pub idle: IdleFigures,
    pub steady_idle: IdleFigures,
}

impl PartialReport {
    /// `first_event` is the time from which `--from` and `--to` count, if other tables may have it.
    pub fn of(
        tables: &Tables,
        options: &ReportOptions,
        first_event: Option<Nanos>,
    ) -> Result<Self> {
        let view = &View::new(tables, &options.scope, first_event)?;
        let names = &ShortNames::new(tables.work_types.iter().map(|work_type| &work_type.name));
        let workers = &find_workers(view, Steps::find);
        let steady = without_start_up(view, workers);
        let (mut rows, mut totals) = (LocalRows::default(), LocalRows::default());
        let mut timelines = Vec::new();
        // The totals and the findings each go through all the gaps, so they do that side by side.
        let (sums, steady_sums, wastes) = rayon::in_place_scope(|scope| {
            scope.spawn(|_| totals = LocalRows::totals(view, steady.as_ref(), options.top, names));
            let fits = &FittedGpus::of(view);
            let sums = Sums::of(view, workers, fits);
            let steady_sums = steady
                .as_ref()
                .map_or_else(|| sums.clone(), |steady| Sums::of(steady, workers, fits));
            let mut wastes = Vec::new();
            for worker in workers {
                let watched = if options.with_overlay { Some(ALL_TIME) } else { None };
                let mut waste = attribute_waste(view, worker, watched);
                if options.with_overlay {
                    timelines.push(WorkerTimeline::new(
                        view,
                        worker,
                        mem::take(&mut waste.watched_parts),
                    ));
                }
                wastes.push(waste);
            }
            let glossary = &rule::glossary(RULES);
            for (worker, waste) in workers.iter().zip(&wastes) {
                let (phase, phase_totals) = (worker.steps.main_phase, &worker.steps.phase_totals());
                let is_about_slow_step = options.is_about_slow_step;
                let facts = WorkerFacts {
                    view,
                    worker,
                    waste,
                    names,
                    glossary,
                    phase_totals,
                    phase,
                    is_about_slow_step,
                };
                rows.add_worker(&facts, options);
            }
            (sums, steady_sums, wastes)
        });
        rows.throughputs = throughputs(view, workers);
        rows.add_memory(view, workers, options);
        rows.append(totals);
        Ok(Self {
            rows,
            sums,
            steady_sums,
            ranks: ranks_in(view, workers, &wastes, names),
            timelines,
            snapshots: WatchedProcess::all_in(tables).collect(),
            problems: RecordProblems::find(view, || names),
            scope_check: ScopeCheck::of(view, &options.scope),
        })
    }
}

/// Returns the view without what each process launched while it started up, or `None` if the trace
/// has no such launches.
fn without_start_up<'v>(view: &View<'v>, workers: &[Worker<'_>]) -> Option<View<'v>> {
    // A process has started up as soon as one of its GPUs has a steady step.
    let mut ends = BTreeMap::<usize, Nanos>::new();
    for worker in workers.iter().filter(|worker| worker.steps.were_found()) {
        let end = worker.steps.first_after_start_up().map_or(0, |step| step.on_host.start);
        ends.entry(worker.process)
            .and_modify(|earliest| *earliest = end.min(*earliest))
            .or_insert(end);
    }
    ends.retain(|_, end| *end > 0);
    if ends.is_empty() {
        return None;
    }
    let mut steady = view.clone();
    ends.into_iter().for_each(|(process, end)| steady.leave_out_before(process, end));
    Some(steady)
}

impl LocalRows {
    /// Returns the rows that need no steps. `steady` is the view without start-up, if that differs.
    fn totals(view: &View<'_>, steady: Option<&View<'_>>, top: usize, names: &ShortNames) -> Self {
        let idle = IdleFigures::of(view, top, names);
        Self {
            latencies: range_latencies(steady.unwrap_or(view), top),
            launch_delays: view.gpus.iter().filter_map(|gpu| LaunchDelay::of(view, gpu)).collect(),
            communication: view
                .gpus
                .iter()
                .filter_map(|gpu| CommunicationTotal::of(view, gpu))
                .collect(),
            steady_idle: steady
                .map_or_else(|| idle.clone(), |steady| IdleFigures::of(steady, top, names)),
            idle,
            ..Self::default()
        }
    }

    fn add_worker(&mut self, facts: &WorkerFacts<'_, '_>, options: &ReportOptions) {
        let WorkerFacts { view, worker, .. } = *facts;
        let findings = rule::check_worker(RULES, facts);
        if options.with_step_picture {
            let of_program = findings.iter().filter(|finding| finding.kind != Waste::Tracer.name());
            let first = of_program.max_by(|one, other| one.share.total_cmp(&other.share));
            let phase = first.and_then(|finding| finding.phase).unwrap_or(facts.phase);
            self.pictures.push(StepPicture::of(view, worker, phase, facts.names));
        }
        self.findings.extend(findings);
        self.phases.extend(PhaseTime::all_of(worker, facts.waste));
        self.critical_paths.push(CriticalPath::of(view, worker));
        if let Some(steps) = StepTimes::of(worker) {
            self.steps.push(steps);
        }
        self.graph_sampling.extend(GraphSampling::of(view, worker));
        if let Some(counters) = CounterMeans::of(view, worker) {
            self.counters.push(counters);
        }
        if worker.is_main {
            let name = view.tables.processes[worker.process].identity.name.clone();
            self.processes.push(ProcessName { pid: worker.id.pid, rank: worker.id.rank, name });
        }
    }

    fn add_memory(&mut self, view: &View<'_>, workers: &[Worker<'_>], options: &ReportOptions) {
        for memory in MemoryInScope::all_of(view) {
            let Some(usage) = memory.usage(workers) else { continue };
            if options.with_flame_graph {
                let picture = MemoryPicture::of(&memory, usage.worker, &view.tables.stacks);
                self.memory_pictures.push(picture);
            }
            self.memory.push(usage);
        }
    }

    pub fn append(&mut self, other: Self) {
        // Every field is named, so that a new list cannot be forgotten here.
        let Self {
            findings,
            phases,
            steps,
            graph_sampling,
            latencies,
            critical_paths,
            pictures,
            counters,
            throughputs,
            memory,
            memory_pictures,
            processes,
            launch_delays,
            communication,
            idle,
            steady_idle,
        } = other;
        self.findings.extend(findings);
        self.phases.extend(phases);
        self.steps.extend(steps);
        self.graph_sampling.extend(graph_sampling);
        self.latencies.extend(latencies);
        self.critical_paths.extend(critical_paths);
        self.pictures.extend(pictures);
        self.counters.extend(counters);
        self.throughputs.extend(throughputs);
        self.memory.extend(memory);
        self.memory_pictures.extend(memory_pictures);
        self.processes.extend(processes);
        self.launch_delays.extend(launch_delays);
        self.communication.extend(communication);
        self.idle.append(idle);
        self.steady_idle.append(steady_idle);
    }

    /// Puts the rows in an order that does not depend on how the inputs were grouped.
    pub fn sort(&mut self, top: usize) {
        self.findings.sort_by_key(|finding| finding.worker);
        self.phases.sort_by_key(|time| time.worker);
        self.steps.sort_by_key(|steps| steps.worker);
        self.graph_sampling.sort_by_key(|sampling| sampling.worker);
        self.latencies.sort_by_key(|latency| (latency.rank, latency.pid));
        self.critical_paths.sort_by_key(|path| path.worker);
        self.pictures.sort_by_key(|picture| picture.worker);
        self.counters.sort_by_key(|counters| counters.worker);
        self.throughputs.sort_by_key(|throughput| throughput.worker);
        self.memory.sort_by_key(|usage| usage.worker);
        self.memory.iter_mut().for_each(|usage| usage.lines.truncate(top));
        self.processes.sort_by_key(|process| (process.rank, process.pid));
        self.launch_delays.sort_by_key(|delay| delay.gpu);
        self.communication.sort_by_key(|total| total.gpu);
        self.idle.sort(top);
        self.steady_idle.sort(top);
    }
}
