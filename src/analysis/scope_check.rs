//! Checks that a trace has what the user asks about. Of several inputs, any one may have it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::scope::Scope;
use super::timeline::view::View;
use crate::text;
use crate::trace::activity::Name;

/// What the inputs have of all that a scope can name. Those of several tables can be added up.
#[derive(Default)]
pub struct ScopeCheck {
    has_work: bool,
    has_work_in_scope: bool,
    /// These are counted only in tables that have no work at all.
    launches_without_work: usize,
    has_range: bool,
    has_step: bool,
    /// If a flag names a range that is missing, this has how often the program opened each range.
    range_counts: BTreeMap<Name, usize>,
    /// This has the rank and the pid of each process.
    processes: Vec<(Option<u32>, u32)>,
}

impl ScopeCheck {
    pub fn of(view: &View<'_>, scope: &Scope) -> Self {
        let processes = &view.tables.processes;
        let ranges = || processes.iter().flat_map(|process| &process.ranges);
        let calls = processes.iter().flat_map(|process| &process.calls);
        let identities = processes.iter().map(|process| &process.identity);
        let has_work = !view.tables.works.is_empty();
        let has_range = ranges().any(|range| range.is_chosen_range);
        let has_step = ranges().any(|range| range.is_chosen_step);
        let mut range_counts = BTreeMap::new();
        if (scope.range.is_some() && !has_range) || (scope.step.is_some() && !has_step) {
            let tree = &view.tables.ranges;
            range_counts.extend(tree.nodes().skip(1).map(|node| (tree.name(node).clone(), 0)));
            for range in ranges().filter(|range| range.is_annotation) {
                *range_counts.entry(tree.name(range.node).clone()).or_default() += 1;
            }
        }
        Self {
            has_work,
            has_work_in_scope: view.works().next().is_some(),
            launches_without_work: if has_work {
                0
            } else {
                calls.filter(|call| call.lacks_work).count()
            },
            has_range,
            has_step,
            range_counts,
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
        for (name, count) in other.range_counts {
            *self.range_counts.entry(name).or_default() += count;
        }
        self.processes.extend(other.processes);
    }

    /// Lets inputs without any work pass. That is for a job that ran out of memory before it had run
    /// any, and for the stacks of one that is stuck.
    pub fn excuse_lack_of_work(&mut self) {
        (self.has_work, self.has_work_in_scope) = (true, true);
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
                ensure!(is_present, "it has no range named `{name}`, {}", self.list_ranges());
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

    /// The program's own ranges come first, with the most frequent of them at the front.
    fn list_ranges(&self) -> String {
        let mut ranges = Vec::from_iter(&self.range_counts);
        ranges.sort_by_key(|&(_, count)| Reverse(count));
        let names =
            Vec::from_iter(ranges.iter().map(|(name, _)| format!("`{}`", text::name(name))));
        if names.is_empty() {
            "and no other".into()
        } else {
            format!("only {}", text::list(&names))
        }
    }

    fn list_processes(&self) -> String {
        text::list(&Vec::from_iter(
            self.processes.iter().map(|&(rank, pid)| text::process(rank, pid)),
        ))
    }
}
