//! All that `gpufetto diff` says. The names of the fields are the keys of `--json`.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use serde::Serialize;

use super::bounds::{BoundChange, bound_changes};
use super::changes::{Change, changes, largest_within_noise};
use super::lines::{LineChange, line_changes};
use super::memory::PeakChange;
use super::noise::TimeChange;
use super::profile::Profile;
use super::step_change::{StepChange, StepComparison};
use crate::analysis::scope::Scope;
use crate::analysis::scope_check::ScopeCheck;
use crate::analysis::short_names::ShortNames;
use crate::analysis::statistics::quantile;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::graph_sampling::GraphSampling;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::{Worker, find_workers};
use crate::analysis::warnings::{RecordProblems, Warning, WarningKind};
use crate::text;

const NO_STEPS: &str = "steps were not found in both traces, so the whole traces are compared; \
                        --step names a step's range";

/// The result of comparing two traces.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub step: StepChange,
    /// If slow steps recur, this is the step without them where `step` has them, and the reverse.
    pub other_step: Option<StepChange>,
    /// These divide the step into the time in which a kernel ran, and the rest.
    pub busy: TimeChange,
    pub idle: TimeChange,
    /// In all three lists, the largest change comes first.
    pub changes: Vec<Change>,
    /// This is empty unless the step has changed and `changes` do not explain that.
    pub within_noise: Vec<Change>,
    pub stacks: Vec<LineChange>,
    /// This is `None` unless both traces have kernel metrics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Vec<BoundChange>>,
    /// This is `None` unless both traces have a peak of the same measure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<PeakChange>,
    /// These two have each worker that replayed graphs of which only some replays were sampled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub before_graph_sampling: Vec<GraphSampling>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_graph_sampling: Vec<GraphSampling>,
    pub warnings: Vec<Warning>,
}

/// One of the two traces.
pub struct DiffInput<'a> {
    /// Messages call the trace by this name.
    pub name: &'a str,
    pub tables: &'a Tables,
    /// These are the warnings from reading it.
    pub warnings: Vec<Warning>,
}

impl Diff {
    /// Fails if either trace has nothing in scope.
    pub fn new(before: DiffInput<'_>, after: DiffInput<'_>, scope: &Scope) -> Result<Self> {
        let mut warnings = Vec::new();
        let views =
            [before.into_view(scope, &mut warnings)?, after.into_view(scope, &mut warnings)?];
        let (workers, has_steps) = comparable_workers(&views);
        let steps = StepComparison::new(&workers, has_steps);
        let mut messages = if has_steps { steps.caveats } else { vec![NO_STEPS.to_owned()] };
        messages.extend(changed_interludes(&workers));
        warnings.extend(
            messages.into_iter().map(|message| Warning { kind: WarningKind::Steps, message }),
        );

        let comparison = &steps.comparison;
        let compares_hosts = (0..2).all(|side| has_samples(views[side].tables, &workers[side]));
        let profiles = [0, 1].map(|side| {
            Profile::of(&views[side], &workers[side], steps.slow_steps, compares_hosts)
        });
        let [before_graph_sampling, after_graph_sampling] = [0, 1].map(|side| {
            workers[side].iter().filter_map(|it| GraphSampling::of(&views[side], it)).collect()
        });
        let mut diff = Self {
            step: steps.change,
            other_step: steps.other_change,
            busy: comparison.row_change(profiles.each_ref().map(|profile| profile.busy)),
            idle: comparison.row_change(profiles.each_ref().map(|profile| profile.idle)),
            changes: changes(
                &profiles,
                views.each_ref().map(|view| &view.tables.ranges),
                comparison,
            ),
            within_noise: Vec::new(),
            stacks: line_changes(&profiles, comparison),
            bounds: bound_changes(&views, &workers),
            memory: PeakChange::of(&views, &workers),
            before_graph_sampling,
            after_graph_sampling,
            warnings,
        };
        if diff.is_unexplained() {
            diff.within_noise = largest_within_noise(&profiles, comparison, diff.step.times);
        }
        Ok(diff)
    }

    /// Returns whether `--fail-over` fails with this share as its limit.
    pub fn is_slower_by(&self, share: f64) -> bool {
        self.step.slowdown().is_some_and(|slowdown| slowdown > share)
    }

    /// Returns whether the step has changed, and `changes` account for less than half of that.
    pub fn is_unexplained(&self) -> bool {
        let listed = self.changes.iter().map(|change| change.figures.times.change_ns as f64);
        self.step.may_have_changed()
            && listed.sum::<f64>() / (self.step.times.change_ns as f64) < 0.5
    }
}

/// Returns the workers of each trace, and whether their steps are real ones and not whole windows.
fn comparable_workers<'v>(views: &'v [View<'v>; 2]) -> ([Vec<Worker<'v>>; 2], bool) {
    let has_steps = |worker: &Worker<'_>| worker.steps.were_found();
    let mut workers = views.each_ref().map(|view| find_workers(view, Steps::find));
    let both_have_steps = workers.iter().all(|workers| workers.iter().any(has_steps));
    for (workers, view) in workers.iter_mut().zip(views) {
        if both_have_steps {
            // Workers with no steps are helpers. Their few kernels would distort the comparison.
            workers.retain(has_steps);
        } else if workers.iter().any(has_steps) {
            *workers = find_workers(view, Steps::whole_windows);
        }
    }
    (workers, both_have_steps)
}

/// Every line would seem new beside a process that was not sampled, so all must have been.
fn has_samples(tables: &Tables, workers: &[Worker<'_>]) -> bool {
    workers.iter().all(|worker| !tables.processes[worker.process].samples.is_empty())
}

/// Evaluation and checkpoints are in no step, so a change in them would otherwise go unsaid.
fn changed_interludes(workers: &[Vec<Worker<'_>>; 2]) -> impl Iterator<Item = String> {
    [Phase::Evaluation, Phase::Checkpoints].into_iter().filter_map(|phase| {
        let [before, after] = workers.each_ref().map(|workers| {
            let interludes = workers.iter().flat_map(|worker| &worker.steps.interludes);
            let alike = interludes.filter(|interlude| interlude.phase == phase);
            quantile(alike.map(|interlude| interlude.time.duration()), 0.5)
        });
        if before.abs_diff(after) <= before.min(after) / 4 {
            return None;
        }
        let ([before, after], title) = ([before, after].map(text::nanos), phase.title(true));
        Some(format!(
            "the median stop for {title} went from {before} to {after}, and is in no step"
        ))
    })
}

impl<'a> DiffInput<'a> {
    /// Adds the trace's warnings to `all_warnings`, each with the name of the trace or of its file.
    fn into_view(self, scope: &Scope, all_warnings: &mut Vec<Warning>) -> Result<View<'a>> {
        let Self { name, tables, mut warnings } = self;
        let view = View::new(tables, scope, None).with_context(|| name.to_owned())?;
        ScopeCheck::of(&view, scope).check(scope).with_context(|| name.to_owned())?;
        let short_names = OnceCell::new();
        let names = tables.work_types.iter().map(|work_type| &work_type.name);
        let problems =
            RecordProblems::find(&view, || short_names.get_or_init(|| ShortNames::new(names)));
        warnings.extend(problems.into_warnings(tables.extent.unwrap_or_default().start));
        for mut warning in warnings {
            if warning.kind != WarningKind::Input {
                warning.message = format!("{}: {}", text::printable(name), warning.message);
            }
            all_warnings.push(warning);
        }
        Ok(view)
    }
}
