//! What the steps of one trace spend their time on, and how much that varies from step to step.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::noise::Samples;
use crate::analysis::tables::call_tree::{LineId, SourceLine};
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::idle::{self, GapExplainer};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Name, Nanos, WorkKind};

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
    Idle,
}

/// The steps of all the workers of one trace together.
#[derive(Default)]
pub struct Profile {
    pub step_times: Samples,
    pub has_steps: bool,
    /// This has every kind but ranges.
    pub by_name: FxHashMap<(ChangeKind, Name), Samples>,
    pub by_range: FxHashMap<RangeNode, Samples>,
    pub by_line: BTreeMap<SourceLine, LineProfile>,
}

/// What one line of source does in the steps of a trace.
#[derive(Clone, Default)]
pub struct LineProfile {
    pub work: Samples,
    pub syncs: u64,
    /// The names of the kernels, copies and fills that it launches.
    pub work_names: BTreeSet<Name>,
}

impl Profile {
    pub fn of<'v>(view: &'v View<'v>, workers: &[Worker<'v>]) -> Self {
        let has_steps = workers.iter().any(|worker| worker.steps.were_found());
        let mut profile = Self { has_steps, ..Self::default() };
        // If some workers have steps, those with none are helpers. Their few kernels would only
        // distort the comparison.
        for worker in workers.iter().filter(|worker| worker.steps.were_found() == has_steps) {
            profile.add_work(view, worker);
            profile.add_syncs(view.tables, worker);
            profile.add_idle_time(view, worker);
            for step in worker.steps.counted() {
                profile.step_times.add_step(worker.steps.duration(step) as f64, 1);
            }
        }
        profile
    }

    fn add_work(&mut self, view: &View<'_>, worker: &Worker<'_>) {
        let tables = view.tables;
        let (mut by_type, mut by_range, mut by_line) =
            (StepSums::new(), StepSums::new(), StepSums::new());
        let mut types_of_lines = FxHashSet::default();
        for index in view.indexes_by_launch(worker.list) {
            let work = &tables.works[index as usize];
            let Some(step) = worker.steps.counted_step_of_call(tables.launch_time(work)) else {
                continue;
            };
            by_type.add(work.work_type, step, work.time.duration());
            for range in tables.ranges.ancestry(work.range) {
                by_range.add(range, step, work.time.duration());
            }
            if let Some(line) = tables.stacks.user_line(work.stack) {
                by_line.add(line, step, work.time.duration());
                types_of_lines.insert((line, work.work_type));
            }
        }
        self.by_name.reserve(by_type.0.len());
        for (work_type, samples) in by_type.into_samples() {
            let work_type = &tables.work_types[work_type as usize];
            let kind = if work_type.kind == WorkKind::Kernel {
                ChangeKind::Kernel
            } else {
                ChangeKind::Copy
            };
            self.add_named(kind, work_type.name.clone(), samples);
        }
        for (range, samples) in by_range.into_samples() {
            self.by_range.entry(range).or_default().merge(samples);
        }
        for (line, samples) in by_line.into_samples() {
            self.line(tables, line).work.merge(samples);
        }
        for (line, work_type) in types_of_lines {
            let name = tables.work_types[work_type as usize].name.clone();
            self.line(tables, line).work_names.insert(name);
        }
    }

    fn add_syncs(&mut self, tables: &Tables, worker: &Worker<'_>) {
        let mut by_function = StepSums::new();
        for sync in &worker.syncs {
            if let Some(step) = worker.steps.counted_step_of_call(sync.time.start) {
                by_function.add(sync.call.call_type, step, sync.idle_after);
                if let Some(line) = tables.stacks.user_line(sync.call.stack) {
                    self.line(tables, line).syncs += 1;
                }
            }
        }
        for (call_type, samples) in by_function.into_samples() {
            let function = tables.call_types[call_type as usize].name.clone();
            self.add_named(ChangeKind::Synchronization, function, samples);
        }
    }

    fn add_idle_time<'v>(&mut self, view: &'v View<'v>, worker: &Worker<'v>) {
        let (steps, mut by_cause) = (&worker.steps, StepSums::new());
        let explainer = GapExplainer::new(view, worker.list);
        for gap in
            steps.unbroken_spans().flat_map(|span| idle::gaps_in_span(view, worker.list, span))
        {
            explainer.explain(gap, |time, cause| {
                // Perhaps only one of the two traces has the scheduler's events.
                let cause = cause.without_scheduling().name();
                steps.split(time, |step, part| {
                    if steps.is_counted(step) {
                        by_cause.add(cause, step, part.duration());
                    }
                });
            });
        }
        for (cause, samples) in by_cause.into_samples() {
            self.add_named(ChangeKind::Idle, cause.into(), samples);
        }
    }

    fn add_named(&mut self, kind: ChangeKind, name: Name, samples: Samples) {
        self.by_name.entry((kind, name)).or_default().merge(samples);
    }

    fn line(&mut self, tables: &Tables, line: LineId) -> &mut LineProfile {
        self.by_line.entry(tables.stacks.source(line).clone()).or_default()
    }
}

/// Adds up the time of each key within each step. The times must come in the order of the steps.
struct StepSums<K>(FxHashMap<K, RunningSum>);

#[derive(Default)]
struct RunningSum {
    earlier_steps: Samples,
    /// The latest step, with the time and the count in it so far.
    step: usize,
    time: f64,
    count: u64,
}

impl<K: Hash + Eq> StepSums<K> {
    fn new() -> Self {
        Self(FxHashMap::default())
    }

    #[inline]
    fn add(&mut self, key: K, step: usize, time: Nanos) {
        let sum = self.0.entry(key).or_default();
        if sum.step != step {
            sum.earlier_steps.add_step(sum.time, sum.count);
            (sum.step, sum.time, sum.count) = (step, 0.0, 0);
        }
        sum.time += time as f64;
        sum.count += 1;
    }

    fn into_samples(self) -> impl Iterator<Item = (K, Samples)> {
        self.0.into_iter().map(|(key, mut sum)| {
            sum.earlier_steps.add_step(sum.time, sum.count);
            (key, sum.earlier_steps)
        })
    }
}
