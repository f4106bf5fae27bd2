//! What the threads that launch kernels were doing, by the scheduler's account.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::tables::rows::Tables;
use crate::trace::activity::{Interval, Nanos, Scheduling, ThreadId, ThreadState};

/// Every thread's events, since it is not known until the end which threads matter.
#[derive(Default)]
pub struct SchedulerLog {
    threads: FxHashMap<ThreadId, ThreadLog>,
    outer_ids: FxHashMap<(u32, ThreadId), ThreadId>,
}

#[derive(Default)]
struct ThreadLog {
    changes: Vec<(Nanos, Change)>,
    name: Vec<u8>,
    named_at: Nanos,
}

#[derive(Clone, Copy)]
enum Change {
    Switched(ThreadState),
    Woken(Option<ThreadId>),
}

#[derive(Default)]
pub struct Schedule {
    /// By thread index. Each spell lasts until the next.
    spells: FxHashMap<u32, Vec<(Nanos, Spell)>>,
    names: FxHashMap<ThreadId, String>,
    launchers: FxHashSet<ThreadId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spell {
    /// None where the scheduler's events are missing.
    pub state: Option<ThreadState>,
    /// The thread that ended a sleep.
    pub woken_by: Option<ThreadId>,
}

impl SchedulerLog {
    pub fn push(&mut self, event: Scheduling<'_>) {
        let (thread, time, change) = match event {
            Scheduling::SwitchedIn { thread, time, .. } => {
                (thread, time, Change::Switched(ThreadState::Running))
            }
            Scheduling::SwitchedOut { thread, time, state } => {
                (thread, time, Change::Switched(state))
            }
            Scheduling::Woken { thread, time, by } => (thread, time, Change::Woken(by)),
            Scheduling::Contained { pid, inner, outer } => {
                self.outer_ids.insert((pid, inner), outer);
                return;
            }
        };
        let log = self.threads.entry(thread).or_default();
        log.changes.push((time, change));
        if let Scheduling::SwitchedIn { name, .. } = event
            && time >= log.named_at
        {
            name.clone_into(&mut log.name);
            log.named_at = time;
        }
    }

    pub fn finish(mut self, tables: &Tables) -> Schedule {
        let mut schedule = Schedule::default();
        for (index, thread) in (0..).zip(&tables.threads) {
            let pid = tables.processes[thread.process].identity.pid;
            let id = self.outer_ids.get(&(pid, thread.id)).copied().unwrap_or(thread.id);
            if let Some(log) = self.threads.get_mut(&id).filter(|_| thread.launches_kernels) {
                log.changes.sort_by_key(|&(time, _)| time);
                schedule.spells.insert(index, spells(&log.changes));
                schedule.launchers.insert(id);
            }
        }
        let names =
            self.threads.iter().map(|(&id, log)| (id, String::from_utf8_lossy(&log.name).into()));
        schedule.names = names.collect();
        schedule
    }
}

fn spells(changes: &[(Nanos, Change)]) -> Vec<(Nanos, Spell)> {
    let mut spells: Vec<(Nanos, Spell)> = Vec::new();
    for &(time, change) in changes {
        let mut none = Spell::default();
        let current = spells.last_mut().map_or(&mut none, |(_, spell)| spell);
        let state = match (change, current.state) {
            (Change::Woken(_), Some(ThreadState::Running | ThreadState::Runnable)) => continue,
            (Change::Woken(by), _) => {
                current.woken_by = by;
                ThreadState::Runnable
            }
            (Change::Switched(state), before) => {
                // Switches go in and out by turns. Otherwise one is missing, at an unknown time.
                if (state == ThreadState::Running) == (before == Some(ThreadState::Running)) {
                    current.state = None;
                }
                state
            }
        };
        spells.push((time, Spell { state: Some(state), woken_by: None }));
    }
    spells
}

impl Schedule {
    /// Calls `visit` with each part of `time` in which `thread` did one thing.
    #[inline]
    pub fn split(&self, thread: u32, time: Interval, mut visit: impl FnMut(Interval, Spell)) {
        let spells = self.spells.get(&thread).map_or(&[][..], Vec::as_slice);
        let (past, coming) = spells.split_at(spells.partition_point(|spell| spell.0 <= time.start));
        let (mut start, mut current) =
            (time.start, past.last().map_or_else(Spell::default, |it| it.1));
        for &(change, next) in coming.iter().take_while(|spell| spell.0 < time.end) {
            if start < change {
                visit(Interval::new(start, change), current);
            }
            (start, current) = (change, next);
        }
        visit(Interval::new(start, time.end), current);
    }

    pub fn name(&self, thread: ThreadId) -> &str {
        self.names.get(&thread).map_or("", String::as_str)
    }

    pub fn launches_kernels(&self, thread: ThreadId) -> bool {
        self.launchers.contains(&thread)
    }
}
