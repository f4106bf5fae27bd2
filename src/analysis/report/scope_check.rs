//! Whether a trace has what the user asks about. Of several files, any one may have it.

use anyhow::{Result, bail, ensure};

use crate::analysis::timeline::view::{Scope, View};
use crate::text;

#[derive(Default)]
pub struct Presence {
    has_work: bool,
    has_work_in_scope: bool,
    /// Counted only where there is no work at all.
    launches_without_work: usize,
    has_range: bool,
    has_step: bool,
    /// Each one's rank and pid.
    processes: Vec<(Option<u32>, u32)>,
}

impl Presence {
    pub fn of(view: &View<'_>) -> Self {
        let processes = &view.tables.processes;
        let ranges = || processes.iter().flat_map(|process| &process.ranges);
        let listed = processes.iter().map(|it| &it.identity).filter(|it| it.pid != 0);
        let has_work = !view.tables.works.is_empty();
        let calls = processes.iter().flat_map(|process| &process.calls);
        let lacking = calls.filter(|call| call.lacks_work);
        Self {
            has_work,
            launches_without_work: if has_work { 0 } else { lacking.count() },
            has_work_in_scope: view.works().next().is_some(),
            has_range: ranges().any(|it| it.is_chosen_range),
            has_step: ranges().any(|it| it.is_chosen_step),
            processes: listed.map(|it| (it.rank, it.pid)).collect(),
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

    /// Refuses a name or a number that the trace does not have.
    pub fn check(&self, scope: &Scope) -> Result<()> {
        if !self.has_work && self.launches_without_work > 0 {
            let launches = text::count(self.launches_without_work as f64, "launch", "launches");
            bail!("there is no GPU work in it, though it has {launches}");
        }
        ensure!(self.has_work, "there is no GPU work in it");
        for (name, is_there) in [(&scope.range, self.has_range), (&scope.step, self.has_step)] {
            if let Some(name) = name.as_ref().filter(|_| !is_there) {
                bail!("it has no range named `{name}`");
            }
        }
        let processes = || self.processes.iter().copied();
        let ranks = scope.ranks.iter().filter(|&&rank| processes().all(|it| it.0 != Some(rank)));
        let pids = scope.pids.iter().filter(|&&pid| processes().all(|it| it.1 != pid));
        let mut missing =
            ranks.map(|rank| format!("rank {rank}")).chain(pids.map(|pid| format!("pid {pid}")));
        if let Some(missing) = missing.next() {
            let present = Vec::from_iter(processes().map(|(rank, pid)| text::process(rank, pid)));
            bail!("it has no {missing}, only {}", text::list(&present));
        }
        ensure!(
            self.has_work_in_scope,
            "none of its GPU work lies within --from, --to, --range, --rank and --pid"
        );
        Ok(())
    }
}
