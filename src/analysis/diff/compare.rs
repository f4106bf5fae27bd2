//! All that `gpufetto diff` says. The names of the fields are the keys of `--json`.

use std::cell::OnceCell;

use anyhow::{Context, Result};
use serde::Serialize;

use super::changes::{Change, changes};
use super::lines::{LineChange, line_changes};
use super::noise::{ChangeStatus, Comparison, TimeChange};
use super::profile::Profile;
use crate::analysis::scope::Scope;
use crate::analysis::scope_check::ScopeCheck;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::rows::Tables;
use crate::analysis::timeline::steps::Steps;
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::find_workers;
use crate::analysis::warnings::{RecordProblems, Warning, WarningKind};
use crate::text;

const NO_STEPS: &str = "steps were not found in both traces, so the whole traces are compared; \
                        --step names a step's range";
const ONE_STEP: &str = "a trace has only one steady step, so its noise is not known";

/// The result of comparing two traces.
#[derive(Debug, Serialize)]
pub struct Diff {
    pub step: StepChange,
    /// In both lists, the largest change comes first.
    pub changes: Vec<Change>,
    pub stacks: Vec<LineChange>,
    pub warnings: Vec<Warning>,
}

/// How the length of the mean step changed.
#[derive(Debug, Serialize)]
pub struct StepChange {
    #[serde(flatten)]
    pub times: TimeChange,
    pub status: ChangeStatus,
    /// This many steps were compared. Both are 0 if the whole traces were.
    pub before_steps: u64,
    pub after_steps: u64,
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
        let mut warn = |message: &str| {
            warnings.push(Warning { kind: WarningKind::Steps, message: message.to_owned() })
        };
        let mut profiles =
            views.each_ref().map(|view| Profile::of(view, &find_workers(view, Steps::find)));
        if profiles.iter().all(|profile| profile.has_steps) {
            if profiles.iter().any(|profile| profile.step_times.count == 1) {
                warn(ONE_STEP);
            }
        } else {
            warn(NO_STEPS);
            // A profile with no steps is of whole windows already.
            for (profile, view) in profiles.iter_mut().zip(&views) {
                if profile.has_steps {
                    *profile = Profile::of(view, &find_workers(view, Steps::whole_windows));
                }
            }
        }

        let comparison = Comparison::new(profiles.each_ref().map(|profile| profile.step_times));
        let times = comparison.step_change();
        let [before_steps, after_steps] = profiles
            .each_ref()
            .map(|profile| if profile.has_steps { profile.step_times.count } else { 0 });
        Ok(Self {
            step: StepChange { times, status: times.status(), before_steps, after_steps },
            changes: changes(
                &profiles,
                views.each_ref().map(|view| &view.tables.ranges),
                &comparison,
            ),
            stacks: line_changes(&profiles, &comparison),
            warnings,
        })
    }

    /// Returns whether the step is slower by more than both its noise and this share.
    pub fn is_slower_by(&self, share: f64) -> bool {
        let TimeChange { before_ns, change_ns, .. } = self.step.times;
        self.step.status == ChangeStatus::Slower && change_ns as f64 > share * before_ns as f64
    }
}

impl<'a> DiffInput<'a> {
    /// Adds the trace's warnings to `all_warnings`, each with the name of the trace or of its file.
    fn into_view(self, scope: &Scope, all_warnings: &mut Vec<Warning>) -> Result<View<'a>> {
        let Self { name, tables, mut warnings } = self;
        let view = View::new(tables, scope, None).with_context(|| name.to_owned())?;
        ScopeCheck::of(&view).check(scope).with_context(|| name.to_owned())?;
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
