//! What the steps of one trace spend their time on, and how much that varies from step to step.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::compared_steps::{ComparedSteps, SlowSteps};
use super::host_profile::HostProfile;
use super::noise::{Samples, Total};
use super::work_sums::{WorkKey, work_samples};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::Tables;
use crate::analysis::tables::weights::WeightedWork;
use crate::analysis::timeline::idle::{self, GapExplainer, IdleCause};
use crate::analysis::timeline::syncs::Synchronization;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::waste::MIN_STALL;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Interval, Name, Nanos, WorkKind};

/// The kinds of thing whose time is compared. Programs rely on their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// Its time is the idle time after it. While the host is blocked, the GPU is mostly busy.
    Synchronization,
    Kernel,
    Copy,
    /// Its time is that of the GPU work inside it.
    Range,
    /// Its time is the idle time in which the late host was at one line, or had one obstacle.
    Host,
    Idle,
}

/// A kernel, a copy, a synchronizing function or a cause of idle time.
pub type Subject = (ChangeKind, Name);

/// The compared steps of all the workers of one trace together.
#[derive(Default)]
pub struct Profile {
    /// These are the time in which a kernel ran, and the rest of the steps.
    pub busy: Samples,
    pub idle: Samples,
    /// This has every kind but ranges and the host.
    pub by_name: FxHashMap<Subject, Samples>,
    pub by_range: FxHashMap<RangeNode, Samples>,
    pub by_line: BTreeMap<SourceLine, LineProfile>,
    /// This divides each kernel, copy and synchronization among its innermost ranges.
    pub by_place: FxHashMap<(Subject, RangeNode), Total>,
    /// This has the idle time that lies under each copy or after each synchronization, by the name
    /// of its cause.
    pub idle_by_source: FxHashMap<(Subject, &'static str), Total>,
    /// This is `None` unless both traces have samples of the host.
    pub host: Option<HostProfile>,
}

/// A copy or a synchronization that idle time goes back to, by the index of its type.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum IdleSource {
    Copy(u32),
    Synchronization(u32),
}

/// What one line of source does in the steps of a trace.
#[derive(Clone, Default)]
pub struct LineProfile {
    pub work: Samples,
    pub syncs: u64,
    /// The names of the kernels, copies and fills that it launches.
    pub work_names: BTreeSet<Name>,
}

impl ChangeKind {
    pub fn is_work(self) -> bool {
        matches!(self, Self::Kernel | Self::Copy)
    }
}

impl Profile {
    pub fn of<'v>(
        view: &'v View<'v>,
        workers: &[Worker<'v>],
        slow_steps: SlowSteps,
        compares_hosts: bool,
    ) -> Self {
        let host = if compares_hosts { Some(HostProfile::default()) } else { None };
        let mut profile = Self { host, ..Self::default() };
        for worker in workers {
            let steps = ComparedSteps::new(&worker.steps, slow_steps);
            profile.add_work(view, worker, &steps);
            profile.add_syncs(view.tables, worker, &steps);
            let after_syncs = profile.idle_after_syncs(view, worker);
            profile.add_idle_time(view, worker, &steps, &after_syncs);
            if let Some(host) = &mut profile.host {
                host.add(view, worker, &steps, &after_syncs);
            }
        }
        profile
    }

    fn add_work(&mut self, view: &View<'_>, worker: &Worker<'_>, steps: &ComparedSteps<'_>) {
        let tables = view.tables;
        let launched = view.indexes_by_launch(worker.list);
        let compared = launched.iter().filter_map(|&index| {
            Some((steps.step_of_call(tables.launch_time(&tables.works[index as usize]))?, index))
        });
        for (key, samples) in work_samples(tables, steps, compared.clone()) {
            let all = match key {
                WorkKey::Type(it) => self.by_name.entry(work_subject(tables, it)).or_default(),
                WorkKey::Range(range) => self.by_range.entry(range).or_default(),
                WorkKey::Line(line) => &mut self.line(tables, line).work,
            };
            all.merge(samples);
        }
        let mut by_place = FxHashMap::<_, Total>::default();
        let mut types_of_lines = FxHashSet::default();
        for counted @ WeightedWork { work, .. } in tables.weigh(compared.map(|(_, index)| index)) {
            let total = Total { time: counted.time() as f64, count: counted.weight };
            *by_place.entry((work.work_type, work.range)).or_default() += total;
            if let Some(line) = tables.stacks.user_line(work.stack) {
                types_of_lines.insert((line, work.work_type));
            }
        }
        for ((work_type, range), total) in by_place {
            *self.by_place.entry((work_subject(tables, work_type), range)).or_default() += total;
        }
        for (line, work_type) in types_of_lines {
            let name = tables.work_types[work_type as usize].name.clone();
            self.line(tables, line).work_names.insert(name);
        }
    }

    fn add_syncs(&mut self, tables: &Tables, worker: &Worker<'_>, steps: &ComparedSteps<'_>) {
        let mut by_function = steps.sums();
        for sync in worker.own_syncs() {
            let Some(step) = steps.step_of_call(sync.time.start) else { continue };
            let idle = self.idle_after(sync);
            by_function.add(sync.call.call_type, step, idle);
            let place = (sync_subject(tables, sync.call.call_type), sync.call.range);
            *self.by_place.entry(place).or_default() += Total::once(idle);
            if let Some(line) = tables.stacks.user_line(sync.stack) {
                self.line(tables, line).syncs += 1;
            }
        }
        for (call_type, samples) in by_function.into_samples() {
            self.by_name.entry(sync_subject(tables, call_type)).or_default().merge(samples);
        }
    }

    fn add_idle_time<'v>(
        &mut self,
        view: &'v View<'v>,
        worker: &Worker<'v>,
        steps: &ComparedSteps<'_>,
        after_syncs: &IntervalMap<u32>,
    ) {
        let (mut by_cause, mut by_step) = (steps.sums(), vec![0; worker.steps.all.len()]);
        let mut by_source = FxHashMap::<_, Total>::default();
        let explainer = GapExplainer::new(view, worker.list);
        let mut add = |time, cause: IdleCause<'_>, source: Option<IdleSource>| {
            // Perhaps only one of the two traces has the scheduler's events.
            let cause = cause.without_scheduling().name();
            worker.steps.split(time, |step, part| {
                by_cause.add(cause, step, part.duration());
                by_step[step] = part.duration().saturating_add(by_step[step]);
                if let Some(source) = source.filter(|_| steps.contains(step)) {
                    *by_source.entry((source, cause)).or_default() += Total::once(part.duration());
                }
            });
        };
        let spans = worker.steps.recorded_spans(worker.list).into_iter();
        for gap in spans.flat_map(|span| idle::gaps_in_span(view, worker.list, span)) {
            explainer.explain(gap, |time, cause| match cause {
                IdleCause::Copy(Some(copy)) => {
                    add(time, cause, Some(IdleSource::Copy(copy.work_type)))
                }
                _ => after_syncs.split(time, |part, sync| {
                    add(part, cause, sync.map(IdleSource::Synchronization))
                }),
            });
        }

        self.idle.merge(steps.samples(|step| by_step[step]));
        self.busy
            .merge(steps.samples(|step| worker.steps.duration(step).saturating_sub(by_step[step])));
        for (cause, samples) in by_cause.into_samples() {
            self.by_name.entry((ChangeKind::Idle, cause.into())).or_default().merge(samples);
        }
        for ((source, cause), total) in by_source {
            let subject = match source {
                IdleSource::Copy(work_type) => work_subject(view.tables, work_type),
                IdleSource::Synchronization(call_type) => sync_subject(view.tables, call_type),
            };
            *self.idle_by_source.entry((subject, cause)).or_default() += total;
        }
    }

    /// Returns the idle time that counts for a synchronization. A stall that is longer than the
    /// call would have stopped the GPU without it too, and so is left to the host's samples.
    fn idle_after(&self, sync: &Synchronization<'_>) -> Nanos {
        let is_the_hosts = sync.idle_after >= MIN_STALL && sync.idle_after > sync.time.duration();
        if is_the_hosts && self.host.is_some() { 0 } else { sync.idle_after }
    }

    /// Returns where the idle time of each synchronization lies, which is in the gap that it ended
    /// in, with the type of its call.
    fn idle_after_syncs(&self, view: &View<'_>, worker: &Worker<'_>) -> IntervalMap<u32> {
        let mut gaps = idle::gaps_between_kernels(view, worker.list).peekable();
        let syncs = worker.own_syncs().filter(|sync| self.idle_after(sync) > 0);
        IntervalMap::new(syncs.filter_map(|sync| {
            while gaps.next_if(|gap| gap.time.end < sync.time.end).is_some() {}
            let start = sync.time.start.max(gaps.peek()?.time.start);
            let time = Interval::new(start, start.saturating_add(sync.idle_after));
            Some((time, sync.call.call_type))
        }))
    }

    fn line(&mut self, tables: &Tables, line: LineId) -> &mut LineProfile {
        self.by_line.entry(tables.stacks.source(line).clone()).or_default()
    }
}

fn work_subject(tables: &Tables, work_type: u32) -> Subject {
    let work_type = &tables.work_types[work_type as usize];
    let is_kernel = work_type.kind == WorkKind::Kernel;
    (if is_kernel { ChangeKind::Kernel } else { ChangeKind::Copy }, work_type.name.clone())
}

fn sync_subject(tables: &Tables, call_type: u32) -> Subject {
    (ChangeKind::Synchronization, tables.call_types[call_type as usize].name.clone())
}
