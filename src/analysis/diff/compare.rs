//! What changed from one trace's steps to another's. The fields' names are the keys of `--json`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::analysis::diff::lines::{self as line_changes, LineChange};
use crate::analysis::diff::profile::{Profile, Samples, Topic};
use crate::analysis::report::scope_check::Presence;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::{Scope, View};
use crate::analysis::timeline::worker;
use crate::analysis::warnings::{Faults, Warning};
use crate::text;
use crate::trace::activity::Name;

/// In standard errors. The step is one comparison, but among many rows some pass two by chance.
const STEP_NOISE: f64 = 2.0;
pub const ROW_NOISE: f64 = 3.0;
/// Runs differ by more than their steps do. So a change must also reach this share of a step.
const LEAST_SHARE: f64 = 0.01;

#[derive(Debug, Serialize)]
pub struct Diff {
    pub step: StepChange,
    /// The largest first.
    pub changes: Vec<Change>,
    pub stacks: Vec<LineChange>,
    pub warnings: Vec<Warning>,
}

/// Means for a step, in nanoseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Times {
    pub before_ns: i64,
    pub after_ns: i64,
    pub change_ns: i64,
    /// A change up to this size may be chance.
    pub noise_ns: i64,
}

#[derive(Debug, Serialize)]
pub struct StepChange {
    #[serde(flatten)]
    pub times: Times,
    pub status: Status,
    /// How many steps were compared. 0 where whole traces were.
    pub before_steps: u64,
    pub after_steps: u64,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub kind: Topic,
    pub name: Name,
    #[serde(skip)]
    pub short_name: String,
    pub status: Status,
    #[serde(flatten)]
    pub times: Times,
    /// How often it happens in a step.
    pub before_count: f64,
    pub after_count: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    New,
    Gone,
    Slower,
    Faster,
    Same,
}

/// One of the two traces, with its name for messages and the warnings on reading it.
pub struct Side<'a> {
    pub name: &'a str,
    pub tables: &'a Tables,
    pub warnings: Vec<Warning>,
}

impl Diff {
    pub fn new(sides: [Side<'_>; 2], scope: &Scope) -> Result<Self> {
        let mut views = Vec::new();
        let mut all_warnings = Vec::new();
        for Side { name, tables, warnings } in sides {
            let view = View::new(tables, scope);
            Presence::of(&view).check(scope).with_context(|| name.to_owned())?;
            let names = ShortNames::new(tables.work_types.iter().map(|it| &it.name));
            let origin = tables.extent.unwrap_or_default().start;
            let on_records = Faults::find(&view, &names).warnings(origin);
            for Warning { kind, message } in warnings.into_iter().chain(on_records) {
                let prefix = if kind == "input" {
                    String::new()
                } else {
                    format!("{}: ", text::printable(name))
                };
                all_warnings.push(Warning { kind, message: prefix + &message });
            }
            views.push(view);
        }
        let profiles = |find| {
            [0, 1].map(|side| Profile::new(&views[side], &worker::workers(&views[side], find)))
        };
        let [mut before, mut after] = profiles(Steps::find);
        let caveat = if !before.has_steps || !after.has_steps {
            [before, after] = profiles(Steps::whole);
            Some(
                "steps were not found in both traces, so the whole traces are compared; --step names a step's range",
            )
        } else {
            let is_single = before.step_times.count.min(after.step_times.count) == 1;
            is_single.then_some("a trace has only one steady step, so its noise is not known")
        };
        all_warnings
            .extend(caveat.map(|message| Warning { kind: "steps", message: message.to_owned() }));
        Ok(Self::between(&before, &after, all_warnings))
    }

    fn between(before: &Profile, after: &Profile, warnings: Vec<Warning>) -> Self {
        let steps = [before, after].map(|profile| profile.step_times.count as f64);
        let least = LEAST_SHARE * before.step_times.sum / steps[0];
        let times = Times::of([before.step_times, after.step_times], steps, STEP_NOISE, least);
        let [before_steps, after_steps] =
            [before, after].map(|it| it.step_times.count * u64::from(it.has_steps));

        let keys = BTreeSet::from_iter(before.topics.keys().chain(after.topics.keys()));
        let mut changes = Vec::from_iter(keys.into_iter().filter_map(|key| {
            let samples = [before, after].map(|it| it.topics.get(key).copied().unwrap_or_default());
            Change::of(key, samples, steps, least)
        }));
        drop_ranges_that_repeat_a_child(&mut changes);
        let kernels = changes.iter().filter(|change| change.kind == Topic::Kernel);
        let names = ShortNames::new(kernels.map(|change| &change.name));
        for change in &mut changes {
            let is_path = change.kind == Topic::Range;
            change.short_name =
                if is_path { text::path(&change.name) } else { names.get(&change.name) };
        }
        changes.sort_by_key(|change| std::cmp::Reverse(change.times.change_ns.unsigned_abs()));
        Self {
            step: StepChange { times, status: times.status(), before_steps, after_steps },
            changes,
            stacks: line_changes::between([&before.lines, &after.lines], steps, least),
            warnings,
        }
    }

    /// Whether the step is slower beyond its noise, and by more than this share.
    pub fn is_slower_by(&self, share: f64) -> bool {
        let Times { before_ns, change_ns, .. } = self.step.times;
        self.step.status == Status::Slower && change_ns as f64 > share * before_ns as f64
    }
}

impl Times {
    pub fn of(samples: [Samples; 2], steps: [f64; 2], errors: f64, least: f64) -> Self {
        let [before, after] = [0, 1].map(|side| samples[side].sum / steps[side]);
        let variance: f64 =
            [0, 1].map(|side| samples[side].variance_of_mean(steps[side])).iter().sum();
        let noise = (errors * variance.sqrt()).max(least);
        let [before_ns, after_ns, change_ns, noise_ns] =
            [before, after, after - before, noise].map(|it| it.round() as i64);
        Self { before_ns, after_ns, change_ns, noise_ns }
    }

    pub fn status(self) -> Status {
        match self.change_ns {
            change if change > self.noise_ns => Status::Slower,
            change if change < -self.noise_ns => Status::Faster,
            _ => Status::Same,
        }
    }
}

impl Change {
    /// None if nothing changed beyond the noise.
    fn of(
        &(kind, ref name): &(Topic, Name),
        samples: [Samples; 2],
        steps: [f64; 2],
        least: f64,
    ) -> Option<Self> {
        let times = Times::of(samples, steps, ROW_NOISE, least);
        let [before_count, after_count] =
            [0, 1].map(|side| samples[side].count as f64 / steps[side]);
        // What happens in under half of the steps may be missing from a trace by chance.
        let has_other_count = (after_count - before_count).abs() >= 0.5;
        let is_event = matches!(kind, Topic::Synchronization | Topic::Kernel | Topic::Copy);
        let status = match (samples[0].count, samples[1].count, times.status()) {
            // As many calls with more idle time after them are not the cause of it.
            _ if kind == Topic::Synchronization && !has_other_count => return None,
            (0, _, status) if is_event && has_other_count || status != Status::Same => Status::New,
            (_, 0, status) if is_event && has_other_count || status != Status::Same => Status::Gone,
            (.., Status::Same) => return None,
            (.., status) => status,
        };
        Some(Self {
            kind,
            name: name.clone(),
            short_name: String::new(),
            status,
            times,
            before_count,
            after_count,
        })
    }
}

/// A range's change is mostly that of one range inside it, which says more.
fn drop_ranges_that_repeat_a_child(changes: &mut Vec<Change>) {
    let mut repeated = BTreeSet::new();
    for child in changes.iter().filter(|change| change.kind == Topic::Range) {
        let Some((path, _)) = child.name.rsplit_once(" > ") else { continue };
        let parent = changes.binary_search_by_key(&(Topic::Range, path), |it| (it.kind, &it.name));
        let is_most = |&parent: &usize| {
            child.times.change_ns as f64 / changes[parent].times.change_ns as f64 >= 0.8
        };
        repeated.extend(parent.ok().filter(is_most));
    }
    let mut indexes = 0..;
    changes.retain(|_| indexes.next().is_some_and(|index| !repeated.contains(&index)));
}
