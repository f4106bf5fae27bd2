//! Puts a report together from parts, each of which needs only its own tables.
//! So a large job's files are analysed side by side, and never all in memory.

use std::cmp::Reverse;

use anyhow::Result;

use crate::analysis::findings::wasted_time::{self as findings, Moment};
use crate::analysis::ranks::{self as collectives, Meetings, Member};
use crate::analysis::report::contents::{ProcessName, Report, step_times};
use crate::analysis::report::scope_check::Presence;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::attribution as waste;
use crate::analysis::timeline::counters as gauges;
use crate::analysis::timeline::critical_path;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::{Scope, View};
use crate::analysis::timeline::worker;
use crate::analysis::totals::flames;
use crate::analysis::totals::idle::IdleTotals;
use crate::analysis::totals::lines;
use crate::analysis::totals::sums::{Digest, Sums};
use crate::analysis::totals::syncs as sync_totals;
use crate::analysis::totals::work as totals;
use crate::analysis::warnings::{Faults, Warning};
use crate::trace::activity::{Interval, Nanos};

pub struct Part {
    /// Has only the lists whose rows are each of one process or GPU.
    rows: Report,
    sums: Sums,
    members: Vec<Member>,
    faults: Faults,
    presence: Presence,
}

#[derive(Default)]
pub struct Assembly {
    rows: Report,
    digest: Digest,
    meetings: Meetings,
    faults: Faults,
    presence: Presence,
    extent: Option<Interval>,
}

impl Part {
    pub fn new(tables: &Tables, scope: &Scope, top: usize) -> Self {
        let view = &View::new(tables, scope);
        let names = &ShortNames::new(tables.work_types.iter().map(|it| &it.name));
        let workers = &worker::workers(view, Steps::find);
        let IdleTotals { gpus, streams, wakers, gaps } = IdleTotals::new(view, top, names);
        let mut rows = Report {
            launch_delay: totals::launch_delays(view),
            communication: totals::communication(view),
            gpus,
            streams,
            wakers,
            gaps,
            ..Report::default()
        };
        let mut ledgers = Vec::new();
        for worker in workers {
            let (ledger, counters) = (waste::audit(view, worker), gauges::means(view, worker));
            rows.findings.extend(findings::find(view, worker, &ledger, counters.as_ref(), names));
            rows.steps.extend(step_times(worker));
            rows.critical_path.push(critical_path::find(view, worker));
            rows.counters.extend(counters);
            rows.processes.extend(worker.is_main.then(|| ProcessName {
                pid: worker.id.pid,
                rank: worker.id.rank,
                name: tables.processes[worker.process].identity.name.clone(),
            }));
            ledgers.push(ledger);
        }
        Self {
            rows,
            sums: Sums::of(view, workers),
            members: collectives::members(view, workers, &ledgers, names),
            faults: Faults::find(view, names),
            presence: Presence::of(view),
        }
    }
}

impl Assembly {
    /// `part` is that of `tables`.
    pub fn add(&mut self, tables: &Tables, part: Part) {
        macro_rules! append {
            ($($list:ident),*) => { $(self.rows.$list.extend(part.rows.$list);)* };
        }
        append!(findings, steps, critical_path, counters, processes);
        append!(launch_delay, communication, gpus, streams, wakers, gaps);
        self.digest.add(tables, part.sums);
        part.members.into_iter().for_each(|member| self.meetings.add(member));
        self.faults.add(part.faults);
        self.presence.add(part.presence);
        tables.extent.inspect(|extent| extent.widen(&mut self.extent));
    }

    /// `top` limits the lists that could otherwise have no end. `warnings` are those on reading.
    pub fn finish(self, scope: &Scope, top: usize, mut warnings: Vec<Warning>) -> Result<Report> {
        let Self { mut rows, digest, meetings, faults, presence, extent } = self;
        presence.check(scope)?;
        let origin = extent.unwrap_or_default().start;
        warnings.extend(faults.warnings(origin));
        put_in_order(&mut rows, top);

        let meetings = &meetings.settle();
        let (ranks, stragglers) = collectives::blame(meetings);
        let absences = collectives::absences(meetings);
        let mut findings = findings::costliest(rows.findings, rows.critical_path.len());
        collectives::add_findings(&mut findings, &stragglers, &absences);
        let (ranges, operators) = totals::ranges(&digest, top);
        let mut report = Report {
            findings,
            warnings,
            kernels: totals::kernels(&digest, top),
            copies: totals::copies(&digest),
            collectives: collectives::totals(meetings),
            ranks,
            stragglers,
            absences,
            syncs: sync_totals::totals(&digest, top),
            ranges,
            operators,
            stacks: lines::totals(&digest, top),
            flames: flames::flames(&digest),
            ..rows
        };
        count_from(origin, &mut report);
        Ok(report)
    }
}

fn put_in_order(rows: &mut Report, top: usize) {
    rows.findings.sort_by_key(|it| it.worker);
    rows.steps.sort_by_key(|it| it.worker);
    rows.critical_path.sort_by_key(|it| it.worker);
    rows.counters.sort_by_key(|it| it.worker);
    rows.processes.sort_by_key(|it| (it.rank, it.pid));
    rows.launch_delay.sort_by_key(|it| it.gpu);
    rows.communication.sort_by_key(|it| it.gpu);
    rows.gpus.sort_by_key(|it| it.gpu);
    rows.streams.sort_by_key(|it| (Reverse(it.span_ns - it.idle_ns), it.gpu));
    rows.wakers.sort_by_key(|it| (Reverse(it.ns), it.gpu));
    rows.wakers.truncate(top);
    rows.gaps.sort_by_key(|it| (Reverse(it.place.duration_ns), it.gpu));
    rows.gaps.truncate(top);
}

/// The first event is known only once all parts are in.
fn count_from(origin: Nanos, report: &mut Report) {
    let outliers = report.steps.iter_mut().flat_map(|steps| &mut steps.outliers);
    (report.findings.iter_mut().map(|it| &mut it.place))
        .chain(outliers.map(|it| &mut it.place))
        .chain(report.critical_path.iter_mut().map(|it| &mut it.place))
        .chain(report.gaps.iter_mut().map(|it| &mut it.place))
        .chain(report.stragglers.iter_mut().map(|it| &mut it.place))
        .chain(report.absences.iter_mut().map(|it| &mut it.place))
        .for_each(|place: &mut Moment| place.at_ns = place.ts.saturating_sub(origin));
}
