//! What has to be kept of each worker's tables to compare it with the others.

use crate::analysis::ranks::absences::LEAST_HANG;
use crate::analysis::ranks::matching::{Member, Pace};
use crate::analysis::ranks::step_breakdown::Habits;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::call_tree::{Site, Source};
use crate::analysis::tables::collectives::Noted;
use crate::analysis::tables::rows::{Communicating, Link, Tables};
use crate::analysis::timeline::attribution::{Ledger, Suspect, communication_and_compute};
use crate::analysis::timeline::steps::{FoundBy, Steps};
use crate::analysis::timeline::suspect::describe;
use crate::analysis::timeline::view::{Lane, View};
use crate::analysis::timeline::worker::{Worker, WorkerId};
use crate::trace::activity::{Interval, Nanos};

/// Also those that are not asked about, since the others wait for them all the same.
/// `ledgers` are those of `workers`.
pub fn members(
    view: &View<'_>,
    workers: &[Worker<'_>],
    ledgers: &[Ledger],
    names: &ShortNames,
) -> Vec<Member> {
    let tables = view.tables;
    let mut by_process = vec![Vec::new(); tables.processes.len()];
    for row @ (place, _) in &tables.collectives {
        by_process[match *place {
            Communicating::Work(work) => tables.stream_of(&tables.works[work as usize]).process,
            Communicating::Launch { process, .. } => process as usize,
        }]
        .push(row);
    }
    let member = |lane: &Lane| {
        let process = lane.process?;
        let id = WorkerId::new(&tables.processes[process].identity, lane.gpu);
        let worker = workers.iter().zip(ledgers).find(|(worker, _)| worker.id == id);
        let mut member = Member::default();
        (member.id, member.last_call) = (id, last_call(tables, process, names).unwrap_or_default());
        member.pace = worker.map(|(worker, _)| pace(&worker.steps));
        add_visits(&mut member, view, lane, worker.map(|it| it.0), &by_process[process]);
        if let Some((worker, ledger)) = worker.filter(|_| !member.visits.is_empty()) {
            member.habits = Habits::of(view, worker, ledger, names);
        }
        Some(member)
    };
    view.workers.iter().filter_map(member).collect()
}

fn add_visits(
    member: &mut Member,
    view: &View<'_>,
    lane: &Lane,
    worker: Option<&Worker<'_>>,
    rows: &[&(Communicating, Noted)],
) {
    let tables = view.tables;
    let works = view.all_in(lane).take_while(|_| !rows.is_empty());
    let (_, computing) = communication_and_compute(view, works);
    let source = |stack: Site| tables.stacks.users_source(stack).cloned().map(Box::new);
    for (place, noted) in rows {
        match *place {
            Communicating::Work(work) => {
                let work = &tables.works[work as usize];
                if tables.stream_of(work).gpu != lane.gpu {
                    continue;
                }
                let visit = member.visit(noted.clone(), work.time);
                let step = worker.and_then(|it| it.steps.on_host(tables.launch_time(work)));
                (visit.step, visit.is_asked_about) =
                    (step.map(Link::to).unwrap_or_default(), view.has(work));
                visit.source =
                    (work.time.duration() >= LEAST_HANG).then(|| source(work.stack)).flatten();
                computing.split(work.time, |time, beside| {
                    visit.exposed += if beside.is_none() { time.duration() } else { 0 };
                });
            }
            // A launch does not say which GPU it is for.
            Communicating::Launch { process, call } if worker.is_some_and(|it| it.is_main) => {
                let call = &tables.processes[process as usize].calls[call as usize];
                if call.work.get().is_none() {
                    let time = Interval::new(call.time.start, call.time.start);
                    member.visit(noted.clone(), time).source = source(call.stack);
                }
            }
            Communicating::Launch { .. } => {}
        }
    }
}

fn pace(steps: &Steps) -> Pace {
    Pace {
        has_steps: steps.found_by != FoundBy::Nothing,
        steps: steps.all.len(),
        warm_up: steps.warm_up,
        step_ns: steps.steady_span().duration() / steps.steady().len() as Nanos,
    }
}

fn last_call(
    tables: &Tables,
    process: usize,
    names: &ShortNames,
) -> Option<(String, Option<Source>)> {
    let mut calls = tables.processes[process].calls.iter();
    let call =
        calls.rfind(|it| !it.is_nested && tables.threads[it.thread as usize].launches_kernels)?;
    let suspect = Suspect::Call { call_type: call.call_type, range: call.range };
    Some((describe(suspect, tables, names), tables.stacks.users_source(call.stack).cloned()))
}
