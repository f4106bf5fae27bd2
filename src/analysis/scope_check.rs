//! Checks that a trace has what the user asks about. Of several inputs, any one may have it.

use anyhow::{Result, bail, ensure};

use super::scope::Scope;
use super::timeline::view::View;
use crate::text;

/// What the inputs have of all that a scope can name. Those of several tables can be added up.
#[derive(Default)]
pub struct ScopeCheck {
    has_work: bool,
    has_work_in_scope: bool,
    /// These are counted only in tables that have no work at all.
    launches_without_work: usize,
    has_range: bool,
    has_step: bool,
    /// This has the rank and the pid of each process.
    processes: Vec<(Option<u32>, u32)>,
}

impl ScopeCheck {
    pub fn of(view: &View<'_>) -> Self {
        let processes = &view.tables.processes;
        let ranges = || processes.iter().flat_map(|process| &process.ranges);
        let calls = processes.iter().flat_map(|process| &process.calls);
        let identities = processes.iter().map(|process| &process.identity);
        let has_work = !view.tables.works.is_empty();
        Self {
            has_work,
            has_work_in_scope: view.works().next().is_some(),
            launches_without_work: if has_work {
                0
            } else {
                calls.filter(|call| call.lacks_work).count()
            },
            has_range: ranges().any(|range| range.is_chosen_range),
            has_step: ranges().any(|range| range.is_chosen_step),
            processes: identities
                .filter(|process| !process.is_placeholder())
                .map(|process| (process.rank, process.pid))
                .collect(),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.has_work |= other.has_work;
        self.has_work_in_scope |= other.has_work_in_scope;
        self.launches_without_work += other.launches_without_work;
        self.has_range |= other.has_range;
        self.has_step |= other.has_step;
        self.processes.extend(other.processes);
    }

    /// Fails if `scope` has a name or a number that the inputs lack, or leaves nothing of them.
    pub fn check(&self, scope: &Scope) -> Result<()> {
        if !self.has_work && self.launches_without_work > 0 {
            let launches = text::count(self.launches_without_work as f64, "launch", "launches");
            bail!("there is no GPU work in it, though it has {launches}");
        }
        ensure!(self.has_work, "there is no GPU work in it");
        for (name, is_present) in [(&scope.range, self.has_range), (&scope.step, self.has_step)] {
            if let Some(name) = name {
                ensure!(is_present, "it has no range named `{name}`");
            }
        }
        for &wanted in &scope.ranks {
            let is_present = self.processes.iter().any(|&(rank, _)| rank == Some(wanted));
            ensure!(is_present, "it has no rank {wanted}, only {}", self.list_processes());
        }
        for &wanted in &scope.pids {
            let is_present = self.processes.iter().any(|&(_, pid)| pid == wanted);
            ensure!(is_present, "it has no pid {wanted}, only {}", self.list_processes());
        }
        ensure!(
            self.has_work_in_scope,
            "none of its GPU work lies within --from, --to, --range, --rank and --pid"
        );
        Ok(())
    }

    fn list_processes(&self) -> String {
        text::list(&Vec::from_iter(
            self.processes.iter().map(|&(rank, pid)| text::process(rank, pid)),
        ))
    }
}
