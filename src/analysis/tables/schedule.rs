//! The states of the threads that launch kernels, from the Linux scheduler's events.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::trace::activity::{Interval, Nanos, Scheduling, ThreadId, ThreadState};

/// Collects the events of every thread, since it is not known until the end which threads matter.
#[derive(Default)]
pub struct SchedulerLog {
    threads: FxHashMap<ThreadId, ThreadLog>,
    /// This maps a pid and a thread id inside a container to the id that the scheduler uses.
    outer_ids: FxHashMap<(u32, ThreadId), ThreadId>,
}

#[derive(Default)]
struct ThreadLog {
    events: Vec<(Nanos, SchedulerEvent)>,
    name: Vec<u8>,
    named_at: Nanos,
}

#[derive(Clone, Copy)]
enum SchedulerEvent {
    Switched(ThreadState),
    Woken(Option<ThreadId>),
}

/// Says what a launching thread was doing at any time. It is empty unless the trace has scheduling.
#[derive(Default)]
pub struct Schedule {
    /// The key is a thread's index in the tables. Each status lasts until the next one.
    statuses: FxHashMap<u32, Vec<(Nanos, ThreadStatus)>>,
    names: FxHashMap<ThreadId, String>,
    launchers: FxHashSet<ThreadId>,
}

/// What a thread was doing for some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThreadStatus {
    /// This is `None` where the scheduler's events are missing.
    pub state: Option<ThreadState>,
    /// If the thread slept, this other thread woke it.
    pub woken_by: Option<ThreadId>,
}

impl SchedulerLog {
    pub fn push(&mut self, event: Scheduling<'_>) {
        let (thread, time, change) = match event {
            Scheduling::SwitchedIn { thread, time, .. } => {
                (thread, time, SchedulerEvent::Switched(ThreadState::Running))
            }
            Scheduling::SwitchedOut { thread, time, state } => {
                (thread, time, SchedulerEvent::Switched(state))
            }
            Scheduling::Woken { thread, time, by } => (thread, time, SchedulerEvent::Woken(by)),
            Scheduling::Contained { pid, inner, outer } => {
                self.outer_ids.insert((pid, inner), outer);
                return;
            }
        };
        let log = self.threads.entry(thread).or_default();
        log.events.push((time, change));
        if let Scheduling::SwitchedIn { name, .. } = event
            && time >= log.named_at
        {
            name.clone_into(&mut log.name);
            log.named_at = time;
        }
    }

    /// Takes the index in the tables, the pid and the id of each thread that launches kernels.
    pub fn finish(mut self, launchers: impl Iterator<Item = (u32, u32, ThreadId)>) -> Schedule {
        let mut schedule = Schedule::default();
        for (index, pid, thread) in launchers {
            let id = self.outer_ids.get(&(pid, thread)).copied().unwrap_or(thread);
            if let Some(log) = self.threads.get_mut(&id) {
                log.events.sort_by_key(|&(time, _)| time);
                schedule.statuses.insert(index, statuses(&log.events));
                schedule.launchers.insert(id);
            }
        }
        let names =
            self.threads.iter().map(|(&id, log)| (id, String::from_utf8_lossy(&log.name).into()));
        schedule.names = names.collect();
        schedule
    }
}

fn statuses(events: &[(Nanos, SchedulerEvent)]) -> Vec<(Nanos, ThreadStatus)> {
    let mut statuses: Vec<(Nanos, ThreadStatus)> = Vec::new();
    for &(time, change) in events {
        let mut none = ThreadStatus::default();
        let current = statuses.last_mut().map_or(&mut none, |(_, status)| status);
        let state = match (change, current.state) {
            (SchedulerEvent::Woken(_), Some(ThreadState::Running | ThreadState::Runnable)) => {
                continue;
            }
            (SchedulerEvent::Woken(by), _) => {
                current.woken_by = by;
                ThreadState::Runnable
            }
            (SchedulerEvent::Switched(state), before) => {
                // A thread is switched in and out by turns. If it is not, an event is missing,
                // and the state since the last one is unknown.
                if (state == ThreadState::Running) == (before == Some(ThreadState::Running)) {
                    current.state = None;
                }
                state
            }
        };
        statuses.push((time, ThreadStatus { state: Some(state), woken_by: None }));
    }
    statuses
}

impl Schedule {
    /// Calls `visit` with each part of `time` in which `thread` did one thing.
    #[inline]
    pub fn split(
        &self,
        thread: u32,
        time: Interval,
        mut visit: impl FnMut(Interval, ThreadStatus),
    ) {
        let statuses = self.statuses.get(&thread).map_or(&[][..], Vec::as_slice);
        let (past, coming) =
            statuses.split_at(statuses.partition_point(|status| status.0 <= time.start));
        let (mut start, mut current) =
            (time.start, past.last().map_or_else(ThreadStatus::default, |&(_, status)| status));
        for &(change, next) in coming.iter().take_while(|status| status.0 < time.end) {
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
