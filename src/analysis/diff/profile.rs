//! What a trace's steps spend their time on, with how much that varies from one step to the next.

use std::collections::BTreeMap;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::analysis::diff::lines::LineProfile;
use crate::analysis::tables::call_tree::{Line, Source};
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::idle::{self, Explainer};
use crate::analysis::timeline::steps::FoundBy;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Name, Nanos, WorkKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// By the idle time that follows. The time blocked is mostly the GPU's own.
    Synchronization,
    Kernel,
    Copy,
    /// By the GPU time inside it. Its name is its path.
    Range,
    Idle,
}

/// One thing's time in each of some steps. Steps without it count as zeros.
#[derive(Clone, Copy, Default)]
pub struct Samples {
    pub sum: f64,
    sum_of_squares: f64,
    /// How often it happened in all of them.
    pub count: u64,
}

#[derive(Default)]
pub struct Profile {
    /// Of all workers together.
    pub step_times: Samples,
    pub has_steps: bool,
    pub topics: BTreeMap<(Topic, Name), Samples>,
    pub lines: BTreeMap<Source, LineProfile>,
}

impl Samples {
    fn add_step(&mut self, time: f64, count: u64) {
        self.merge(Self { sum: time, sum_of_squares: time * time, count });
    }

    fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.sum_of_squares += other.sum_of_squares;
        self.count += other.count;
    }

    /// The square of the standard error of its mean over `steps`. One step shows none.
    pub fn variance_of_mean(self, steps: f64) -> f64 {
        (self.sum_of_squares - self.sum * self.sum / steps).max(0.0)
            / (steps - 1.0).max(1.0)
            / steps
    }
}

/// Adds up each key's time within a step, given in order of steps.
struct Sampler<K>(FxHashMap<K, Running>);

#[derive(Default)]
struct Running {
    earlier: Samples,
    step: usize,
    time: f64,
    count: u64,
}

impl<K: Hash + Eq> Sampler<K> {
    fn new() -> Self {
        Self(FxHashMap::default())
    }

    #[inline]
    fn add(&mut self, key: K, step: usize, time: Nanos) {
        let running = self.0.entry(key).or_default();
        if running.step != step {
            running.earlier.add_step(running.time, running.count);
            (running.step, running.time, running.count) = (step, 0.0, 0);
        }
        running.time += time as f64;
        running.count += 1;
    }

    fn finish(self, profile: &mut Profile, name: impl Fn(K) -> (Topic, Name)) {
        for (key, samples) in self.into_samples() {
            profile.topics.entry(name(key)).or_default().merge(samples);
        }
    }

    fn into_samples(self) -> impl Iterator<Item = (K, Samples)> {
        self.0.into_iter().map(|(key, mut running)| {
            running.earlier.add_step(running.time, running.count);
            (key, running.earlier)
        })
    }
}

impl Profile {
    pub fn new<'v>(view: &'v View<'v>, workers: &[Worker<'v>]) -> Self {
        let has_steps = |worker: &&Worker<'_>| worker.steps.found_by != FoundBy::Nothing;
        let mut profile =
            Self { has_steps: workers.iter().any(|it| has_steps(&it)), ..Self::default() };
        // A helper process's few kernels are no step of the job's.
        for worker in workers {
            if has_steps(&worker) == profile.has_steps {
                profile.add_work(view, worker);
                profile.add_waiting(view, worker);
                for step in worker.steps.counted() {
                    profile.step_times.add_step(worker.steps.duration(step) as f64, 1);
                }
            }
        }
        profile
    }

    fn add_work(&mut self, view: &View<'_>, worker: &Worker<'_>) {
        let (tables, steps) = (view.tables, &worker.steps);
        let (mut by_type, mut by_range) = (Sampler::new(), Sampler::new());
        let (mut by_line, mut types_of_lines) = (Sampler::new(), FxHashSet::default());
        let mut launched = worker.lane.works.clone();
        launched.sort();
        for work in
            launched.iter().map(|&index| &tables.works[index as usize]).filter(|it| view.has(it))
        {
            let Some(step) = steps.counted_on_host(tables.launch_time(work)) else { continue };
            by_type.add(work.work_type, step, work.time.duration());
            if let Some(line) = tables.stacks.users_line(work.stack) {
                by_line.add(line, step, work.time.duration());
                types_of_lines.insert((line, work.work_type));
            }
            tables
                .ranges
                .ancestry(work.range)
                .for_each(|node| by_range.add(node, step, work.time.duration()));
        }
        by_type.finish(self, |index| {
            let work_type = &tables.work_types[index as usize];
            let topic =
                if work_type.kind == WorkKind::Kernel { Topic::Kernel } else { Topic::Copy };
            (topic, work_type.name.clone())
        });
        by_range.finish(self, |node| (Topic::Range, tables.ranges.path(node).into()));
        for (line, samples) in by_line.into_samples() {
            self.line(tables, line).work.merge(samples);
        }
        for (line, work_type) in types_of_lines {
            let name = tables.work_types[work_type as usize].name.clone();
            self.line(tables, line).names.insert(name);
        }
    }

    fn line(&mut self, tables: &Tables, line: Line) -> &mut LineProfile {
        self.lines.entry(tables.stacks.source(line).clone()).or_default()
    }

    fn add_waiting<'v>(&mut self, view: &'v View<'v>, worker: &Worker<'v>) {
        let (tables, steps) = (view.tables, &worker.steps);
        let (mut by_call, mut by_cause) = (Sampler::new(), Sampler::new());
        for sync in &worker.syncs {
            if let Some(step) = steps.counted_on_host(sync.time.start) {
                by_call.add(sync.call.call_type, step, sync.idle_after);
                if let Some(line) = tables.stacks.users_line(sync.call.stack) {
                    self.line(tables, line).syncs += 1;
                }
            }
        }
        by_call.finish(self, |index| {
            (Topic::Synchronization, tables.call_types[index as usize].name.clone())
        });

        let explainer = Explainer::new(view, worker.lane);
        for gap in idle::gaps(view, worker.lane, Some(steps.span())) {
            explainer.explain(gap, |time, cause| {
                // Only one of two traces may have the scheduling that the rest of a name is from.
                let name = cause.name().split(':').next().unwrap_or_default();
                steps.split(time, |step, part| {
                    if steps.is_counted(step) {
                        by_cause.add(name, step, part.duration());
                    }
                });
            });
        }
        by_cause.finish(self, |cause| (Topic::Idle, cause.into()));
    }
}
