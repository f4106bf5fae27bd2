//! Puts a report together from parts, each of which needs only the tables of one group of inputs.
//!
//! So the files of a large job are analysed side by side, and are never all in memory.

use anyhow::Result;

use super::contents::{Report, Totals};
use super::partial::{LocalRows, PartialReport, ReportOptions};
use crate::analysis::findings::common::facts::JobFacts;
use crate::analysis::findings::common::rule;
use crate::analysis::findings::{RULES, SLOW_STEPS};
use crate::analysis::hang::diagnosis::Diagnosis;
use crate::analysis::hang::watched_process::WatchedProcess;
use crate::analysis::memory::usage::MemoryUsage;
use crate::analysis::overlay::facts::OverlayFacts;
use crate::analysis::ranks::absences::find_absences;
use crate::analysis::ranks::lateness::Lateness;
use crate::analysis::ranks::matching::Matcher;
use crate::analysis::ranks::rotation::find_rotation;
use crate::analysis::ranks::stragglers::find_stragglers;
use crate::analysis::ranks::totals::collective_totals;
use crate::analysis::scope_check::ScopeCheck;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::waste::Waste;
use crate::analysis::totals::classes::class_totals;
use crate::analysis::totals::flames::{idle_flame_graph, work_flame_graph};
use crate::analysis::totals::idle::IdleFigures;
use crate::analysis::totals::idle_stacks::idle_lines;
use crate::analysis::totals::lines::line_totals;
use crate::analysis::totals::ranges::{operator_totals, range_totals};
use crate::analysis::totals::sums::JobSums;
use crate::analysis::totals::syncs::sync_totals;
use crate::analysis::totals::work::{copy_totals, kernel_totals};
use crate::analysis::warnings::{RecordProblems, Warning};
use crate::trace::activity::Interval;

/// Adds up partial reports, and then works out what needs all of them.
pub struct ReportBuilder<'a> {
    options: &'a ReportOptions,
    rows: LocalRows,
    sums: JobSums,
    matcher: Matcher,
    snapshots: Vec<WatchedProcess>,
    problems: RecordProblems,
    scope_check: ScopeCheck,
    extent: Option<Interval>,
    overlay: OverlayFacts,
}

impl<'a> ReportBuilder<'a> {
    pub fn new(options: &'a ReportOptions) -> Self {
        Self {
            options,
            rows: LocalRows::default(),
            sums: JobSums::default(),
            matcher: Matcher::default(),
            snapshots: Vec::new(),
            problems: RecordProblems::default(),
            scope_check: ScopeCheck::default(),
            extent: None,
            overlay: OverlayFacts::default(),
        }
    }

    /// Adds `part`, which must have been made from `tables`.
    pub fn add(&mut self, tables: &Tables, part: PartialReport) {
        let PartialReport {
            rows,
            sums,
            steady_sums,
            ranks,
            timelines,
            snapshots,
            problems,
            scope_check,
        } = part;
        self.rows.append(rows);
        self.sums.add(tables, sums, steady_sums);
        for rank in ranks {
            self.matcher.add(rank);
        }
        if self.options.with_overlay {
            self.overlay.add(tables, timelines);
        }
        self.snapshots.extend(snapshots);
        self.problems.add(problems);
        self.scope_check.add(scope_check);
        if let Some(extent) = tables.extent {
            extent.widen(&mut self.extent);
        }
    }

    /// `warnings` are the ones from reading the inputs. Fails if nothing is in scope.
    pub fn finish(self, mut warnings: Vec<Warning>) -> Result<Report> {
        let Self {
            options,
            mut rows,
            mut sums,
            matcher,
            snapshots,
            problems,
            mut scope_check,
            extent,
            mut overlay,
        } = self;
        let first_snapshot = snapshots.iter().map(|process| process.snapshot.time).min();
        let diagnosis = Diagnosis::of(snapshots);
        if diagnosis.is_some() || rows.memory.iter().any(|usage| usage.failure.is_some()) {
            scope_check.excuse_lack_of_work();
        }
        scope_check.check(&options.scope)?;
        let extent = extent.or(first_snapshot).unwrap_or_default();
        let (first_event, top) = (extent.start, options.top);
        warnings.extend(problems.into_warnings(first_event));
        rows.sort(top);

        let matches = matcher.finish();
        warnings.extend(Warning::of_unaligned_ranks(&matches.unaligned));
        if options.with_overlay {
            overlay.finish(&matches, extent);
        }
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
            memory: &rows.memory,
            diagnosis: diagnosis.as_ref(),
            glossary,
        };
        let worker_count = rows.critical_paths.len();
        let mut findings = rule::check_job(RULES, &facts, rows.findings, worker_count);
        if options.is_about_slow_step {
            // The findings about a job that has stopped have a share of 1, and stay in front.
            findings.sort_by_key(|finding| (finding.share < 1.0, finding.kind != SLOW_STEPS));
        }
        let tracer =
            findings.extract_if(.., |finding| finding.kind == Waste::Tracer.name()).collect();
        let pictured = findings.first().map(|finding| finding.worker);
        let picture = rows.pictures.iter().position(|picture| Some(picture.worker) == pictured);
        let fullest = MemoryUsage::most_pressing(&rows.memory).map(|usage| usage.worker);
        let memory_picture = rows.memory_pictures.into_iter().find(|it| Some(it.worker) == fullest);
        let whole = Totals::new(&sums, rows.idle, top);
        let is_drawn = options.with_flame_graph;
        let flame_graph = if is_drawn { work_flame_graph(&sums) } else { Vec::new() };
        sums.leave_out_start_up();
        // Loading and compiling leave the GPU idle for so long that they would dwarf all else.
        let steady_gpus = &rows.steady_idle.gpus;
        let idle_flame_graph =
            if is_drawn { idle_flame_graph(&sums, steady_gpus) } else { Vec::new() };
        let mut report = Report {
            phases: rows.phases,
            findings,
            tracer,
            graph_sampling: rows.graph_sampling,
            warnings,
            hang: diagnosis,
            saved_for: Vec::new(),
            trend: None,
            steps: rows.steps,
            latencies: rows.latencies,
            critical_path: rows.critical_paths,
            counters: rows.counters,
            throughput: rows.throughputs,
            memory: rows.memory,
            launch_delay: rows.launch_delays,
            communication: rows.communication,
            collectives: collective_totals(&matches),
            ranks,
            stragglers,
            absences,
            processes: rows.processes,
            whole,
            steady: Totals::new(&sums, rows.steady_idle, top),
            flame_graph,
            idle_flame_graph,
            memory_picture,
            overlay,
            step_picture: rows.pictures.into_iter().nth(picture.unwrap_or(0)),
        };
        report.count_times_from(first_event);
        Ok(report)
    }
}

impl Totals {
    fn new(sums: &JobSums, idle: IdleFigures, top: usize) -> Self {
        let IdleFigures { gpus, streams, wakers, gaps } = idle;
        Self {
            kernels: kernel_totals(sums, top),
            classes: class_totals(sums),
            copies: copy_totals(sums),
            idle_stacks: idle_lines(sums, &gpus, top),
            gpus,
            streams,
            wakers,
            gaps,
            syncs: sync_totals(sums, top),
            ranges: range_totals(sums),
            operators: operator_totals(sums, top),
            stacks: line_totals(sums, top),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::analysis::tables::builder::TableBuilder;
    use crate::trace::activity::{Activity, Arg, HostEvent, Process, operator};
    use crate::trace::correlate::programs::{Tick, in_time, late_program, replay_live};
    use crate::trace::correlate::{OneRecording, Recordings};

    /// Returns `None` for a program that launches nothing.
    fn report(ticks: &[Tick]) -> Option<String> {
        let options =
            ReportOptions { top: 100, with_flame_graph: true, ..ReportOptions::default() };
        let mut tables = TableBuilder::new(&options.scope);
        let recording = tables.open(Process::default());
        replay_live(ticks, &mut OneRecording(&mut tables, recording));
        let (tables, mut builder) = (tables.finish(), ReportBuilder::new(&options));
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
