//! Puts a report together from parts, each of which needs only the tables of one group of inputs.
//!
//! So the files of a large job are analysed side by side, and are never all in memory.

use std::cmp::Reverse;

use anyhow::Result;

use super::contents::{ProcessName, Report};
use crate::analysis::findings::RULES;
use crate::analysis::findings::common::facts::{JobFacts, WorkerFacts};
use crate::analysis::findings::common::finding::Finding;
use crate::analysis::findings::common::rule;
use crate::analysis::ranks::absences::find_absences;
use crate::analysis::ranks::from_tables::ranks_in;
use crate::analysis::ranks::lateness::Lateness;
use crate::analysis::ranks::matching::Matcher;
use crate::analysis::ranks::rank::Rank;
use crate::analysis::ranks::rotation::find_rotation;
use crate::analysis::ranks::stragglers::find_stragglers;
use crate::analysis::ranks::totals::collective_totals;
use crate::analysis::scope::Scope;
use crate::analysis::scope_check::ScopeCheck;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::attribution::attribute_waste;
use crate::analysis::timeline::counters::CounterMeans;
use crate::analysis::timeline::critical_path::CriticalPath;
use crate::analysis::timeline::step_times::StepTimes;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::find_workers;
use crate::analysis::totals::flames::flame_graph;
use crate::analysis::totals::gpus::{CommunicationTotal, LaunchDelay};
use crate::analysis::totals::idle::IdleFigures;
use crate::analysis::totals::lines::line_totals;
use crate::analysis::totals::ranges::{operator_totals, range_totals};
use crate::analysis::totals::sums::{JobSums, Sums};
use crate::analysis::totals::syncs::sync_totals;
use crate::analysis::totals::work::{copy_totals, kernel_totals};
use crate::analysis::warnings::{RecordProblems, Warning};
use crate::trace::activity::{Interval, Nanos};

/// What a report is to be about.
#[derive(Clone, Default)]
pub struct ReportOptions {
    pub scope: Scope,
    /// The lists that could otherwise have no end are cut to this many rows.
    pub top: usize,
    pub with_flame_graph: bool,
}

/// What one set of tables contributes to a report.
pub struct PartialReport {
    rows: LocalRows,
    sums: Sums,
    ranks: Vec<Rank>,
    problems: RecordProblems,
    scope_check: ScopeCheck,
}

/// Adds up partial reports, and then works out what needs all of them.
pub struct ReportBuilder<'a> {
    options: &'a ReportOptions,
    rows: LocalRows,
    sums: JobSums,
    matcher: Matcher,
    problems: RecordProblems,
    scope_check: ScopeCheck,
    extent: Option<Interval>,
}

/// The lists in which each row is about one worker or one GPU, and so is final as soon as it is
/// made.
#[derive(Default)]
struct LocalRows {
    findings: Vec<Finding>,
    steps: Vec<StepTimes>,
    critical_paths: Vec<CriticalPath>,
    counters: Vec<CounterMeans>,
    processes: Vec<ProcessName>,
    launch_delays: Vec<LaunchDelay>,
    communication: Vec<CommunicationTotal>,
    idle: IdleFigures,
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
        let mut rows = LocalRows {
            launch_delays: view.gpus.iter().filter_map(|gpu| LaunchDelay::of(view, gpu)).collect(),
            communication: view
                .gpus
                .iter()
                .filter_map(|gpu| CommunicationTotal::of(view, gpu))
                .collect(),
            idle: IdleFigures::of(view, options.top, names),
            ..LocalRows::default()
        };
        let wastes = Vec::from_iter(workers.iter().map(|worker| attribute_waste(view, worker)));
        let glossary = &rule::glossary(RULES);
        for (worker, waste) in workers.iter().zip(&wastes) {
            let counters = CounterMeans::of(view, worker);
            let step_ns = worker.steps.mean_duration();
            let facts = WorkerFacts { view, worker, waste, names, step_ns, glossary };
            rows.findings.extend(rule::check_worker(RULES, &facts));
            rows.critical_paths.push(CriticalPath::of(view, worker));
            if let Some(steps) = StepTimes::of(worker) {
                rows.steps.push(steps);
            }
            if let Some(counters) = counters {
                rows.counters.push(counters);
            }
            if worker.is_main {
                let name = tables.processes[worker.process].identity.name.clone();
                rows.processes.push(ProcessName { pid: worker.id.pid, rank: worker.id.rank, name });
            }
        }
        Ok(Self {
            rows,
            sums: Sums::of(view, workers),
            ranks: ranks_in(view, workers, &wastes, names),
            problems: RecordProblems::find(view, || names),
            scope_check: ScopeCheck::of(view),
        })
    }
}

impl<'a> ReportBuilder<'a> {
    pub fn new(options: &'a ReportOptions) -> Self {
        Self {
            options,
            rows: LocalRows::default(),
            sums: JobSums::default(),
            matcher: Matcher::default(),
            problems: RecordProblems::default(),
            scope_check: ScopeCheck::default(),
            extent: None,
        }
    }

    /// Adds `part`, which must have been made from `tables`.
    pub fn add(&mut self, tables: &Tables, part: PartialReport) {
        let PartialReport { rows, sums, ranks, problems, scope_check } = part;
        self.rows.append(rows);
        self.sums.add(tables, sums);
        for rank in ranks {
            self.matcher.add(rank);
        }
        self.problems.add(problems);
        self.scope_check.add(scope_check);
        if let Some(extent) = tables.extent {
            extent.widen(&mut self.extent);
        }
    }

    /// `warnings` are the ones from reading the inputs. Fails if nothing is in scope.
    pub fn finish(self, mut warnings: Vec<Warning>) -> Result<Report> {
        let Self { options, mut rows, sums, matcher, problems, scope_check, extent } = self;
        scope_check.check(&options.scope)?;
        let (first_event, top) = (extent.unwrap_or_default().start, options.top);
        warnings.extend(problems.into_warnings(first_event));
        rows.sort(top);

        let matches = matcher.finish();
        warnings.extend(Warning::of_unaligned_ranks(&matches.unaligned));
        let lateness = Lateness::of(&matches);
        let rotation = find_rotation(&matches, &lateness);
        let (ranks, stragglers) = find_stragglers(&matches, &lateness, rotation.as_ref());
        let absences = find_absences(&matches);
        let glossary = &rule::glossary(RULES);
        let facts = JobFacts {
            stragglers: &stragglers,
            absences: &absences,
            rotation: rotation.as_ref(),
            matches: &matches,
            counters: &rows.counters,
            glossary,
        };
        let worker_count = rows.critical_paths.len();
        let mut report = Report {
            findings: rule::check_job(RULES, &facts, rows.findings, worker_count),
            warnings,
            steps: rows.steps,
            critical_path: rows.critical_paths,
            counters: rows.counters,
            kernels: kernel_totals(&sums, top),
            copies: copy_totals(&sums),
            launch_delay: rows.launch_delays,
            communication: rows.communication,
            collectives: collective_totals(&matches),
            ranks,
            stragglers,
            absences,
            gpus: rows.idle.gpus,
            streams: rows.idle.streams,
            wakers: rows.idle.wakers,
            gaps: rows.idle.gaps,
            syncs: sync_totals(&sums, top),
            ranges: range_totals(&sums),
            operators: operator_totals(&sums, top),
            stacks: line_totals(&sums, top),
            processes: rows.processes,
            flame_graph: if options.with_flame_graph { flame_graph(&sums) } else { Vec::new() },
        };
        report.count_times_from(first_event);
        Ok(report)
    }
}

impl LocalRows {
    fn append(&mut self, other: Self) {
        let Self {
            findings,
            steps,
            critical_paths,
            counters,
            processes,
            launch_delays,
            communication,
            idle,
        } = other;
        let IdleFigures { gpus, streams, wakers, gaps } = idle;
        self.findings.extend(findings);
        self.steps.extend(steps);
        self.critical_paths.extend(critical_paths);
        self.counters.extend(counters);
        self.processes.extend(processes);
        self.launch_delays.extend(launch_delays);
        self.communication.extend(communication);
        self.idle.gpus.extend(gpus);
        self.idle.streams.extend(streams);
        self.idle.wakers.extend(wakers);
        self.idle.gaps.extend(gaps);
    }

    /// Puts the rows in an order that does not depend on how the inputs were grouped.
    fn sort(&mut self, top: usize) {
        let Self {
            findings,
            steps,
            critical_paths,
            counters,
            processes,
            launch_delays,
            communication,
            idle,
        } = self;
        let IdleFigures { gpus, streams, wakers, gaps } = idle;
        findings.sort_by_key(|finding| finding.worker);
        steps.sort_by_key(|steps| steps.worker);
        critical_paths.sort_by_key(|path| path.worker);
        counters.sort_by_key(|counters| counters.worker);
        processes.sort_by_key(|process| (process.rank, process.pid));
        launch_delays.sort_by_key(|delay| delay.gpu);
        communication.sort_by_key(|total| total.gpu);
        gpus.sort_by_key(|total| total.gpu);
        streams.sort_by_key(|total| (Reverse(total.span_ns - total.idle_ns), total.gpu));
        wakers.sort_by_key(|waker| (Reverse(waker.ns), waker.gpu));
        wakers.truncate(top);
        gaps.sort_by_key(|gap| (Reverse(gap.span.duration_ns), gap.gpu));
        gaps.truncate(top);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::analysis::tables::builder::TableBuilder;
    use crate::trace::activity::{Activity, Arg, HostEvent, Process, operator};
    use crate::trace::correlate::programs::{Tick, in_time, late_program, replay_live};
    use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings, Timeline};

    struct OneRecording<'a>(TableBuilder<'a>, RecordingId);

    impl Timeline for OneRecording<'_> {
        fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
            self.0.emit(self.1, item)
        }
    }

    /// Returns `None` for a program that launches nothing.
    fn report(ticks: &[Tick]) -> Option<String> {
        let options =
            ReportOptions { top: 100, with_flame_graph: true, ..ReportOptions::default() };
        let mut tables = TableBuilder::new(&options.scope);
        let recording = tables.open(Process::default());
        let mut timeline = OneRecording(tables, recording);
        replay_live(ticks, &mut timeline);
        let (tables, mut builder) = (timeline.0.finish(), ReportBuilder::new(&options));
        builder.add(&tables, PartialReport::of(&tables, &options, None).unwrap());
        Some(format!("{:?}", builder.finish(Vec::new()).ok()?))
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn a_report_does_not_depend_on_when_work_arrived(mut ticks in late_program()) {
            // Each range becomes a call of one operator, with inputs of its own.
            for (size, record) in ticks[0].0.iter_mut().enumerate() {
                if let Activity::Host(HostEvent::RangeBegin { name, args, .. }) = record {
                    *name = "aten::add".into();
                    *args = vec![Arg::new(operator::SHAPES, format!("[[{size}]]"))].into();
                }
            }
            prop_assert_eq!(report(&ticks), report(&in_time(&ticks)));
        }
    }
}
