//! Decides what one process was doing, from its own snapshot alone.

use serde::Serialize;

use super::waits::Wait;
use crate::analysis::tables::call_tree::SourceLine;
use crate::trace::activity::snapshot::{Motion, Snapshot, ThreadSnapshot};
use crate::trace::activity::{CodeOwner, ThreadState};

/// What a process was doing. Programs rely on the names. The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityKind {
    WaitsForGpu,
    Blocked,
    NoAnswer,
    /// It ran, and was never seen to get anywhere.
    Busy,
    /// Its main thread did not move, but that may well be as it should.
    Unclear,
    Idle,
    Running,
}

/// What a process was doing, and the threads that show it.
#[derive(Clone, Copy)]
pub struct Activity<'a> {
    pub kind: ActivityKind,
    pub thread: Option<&'a ThreadSnapshot>,
    /// This holds the GIL that `thread` waits for, or is the reason for which the kind is unclear.
    pub other: Option<&'a ThreadSnapshot>,
}

impl<'a> Activity<'a> {
    pub fn of(snapshot: &'a Snapshot) -> Self {
        let Some((main, others)) = snapshot.threads.split_first() else {
            return Self { kind: ActivityKind::NoAnswer, thread: None, other: None };
        };
        let sequences = snapshot.communicators.iter().flat_map(|it| &it.sequences);
        let mut last_calls = sequences.filter_map(|sequence| sequence.latest.last());
        if last_calls.any(|call| call.age < snapshot.time.duration()) {
            return Self::new(ActivityKind::Running, main);
        }
        let own = Self::of_thread(main);
        // A thread that is stuck on the GPU matters more than an event loop that waits for it. The
        // thread of autograd has no Python frames, so the line is then the main thread's.
        let on_gpu = others.iter().find(|it| Self::of_thread(it).kind == ActivityKind::WaitsForGpu);
        match (own.kind, on_gpu) {
            (ActivityKind::Running | ActivityKind::WaitsForGpu, _) => own,
            (_, Some(thread)) if thread.stack.is_some() => Self::of_thread(thread),
            (ActivityKind::Blocked, Some(_)) => Self::new(ActivityKind::WaitsForGpu, main),
            (ActivityKind::Blocked, None) => Self::of_blocked(main, others),
            (ActivityKind::Idle, _) => {
                let is_working = |it: &&ThreadSnapshot| it.motion > Motion::Busy && is_users(it);
                others.iter().find(is_working).map_or(own, Self::of_thread)
            }
            _ => own,
        }
    }

    fn new(kind: ActivityKind, thread: &'a ThreadSnapshot) -> Self {
        Self { kind, thread: Some(thread), other: None }
    }

    fn of_thread(thread: &'a ThreadSnapshot) -> Self {
        let kind = match (thread.motion, Wait::of(thread)) {
            (Motion::Moving, _) => ActivityKind::Running,
            // A server wakes now and then even when it has no requests.
            (_, Wait::Input) => ActivityKind::Idle,
            (Motion::Returning, _) => ActivityKind::Running,
            (Motion::Busy, _) => ActivityKind::Busy,
            (Motion::Still, Wait::Gpu) => ActivityKind::WaitsForGpu,
            (Motion::Still, Wait::Unknown) => ActivityKind::Unclear,
            (Motion::Still, _) => ActivityKind::Blocked,
        };
        Self::new(kind, thread)
    }

    /// A main thread may stand still only because other threads do the work.
    fn of_blocked(main: &'a ThreadSnapshot, others: &'a [ThreadSnapshot]) -> Self {
        let blocked = Self::new(ActivityKind::Blocked, main);
        let is_running = |thread: &&ThreadSnapshot| thread.state == Some(ThreadState::Running);
        match Wait::of(main) {
            Wait::Gil => Self { other: others.iter().find(|thread| thread.holds_gil), ..blocked },
            Wait::OtherThread => {
                let workers = others.iter().filter(|it| {
                    is_users(it)
                        || is_running(it)
                        || Wait::of(it) == Wait::Input && it.stack.is_some()
                });
                let most_active = workers.map(Self::of_thread).max_by_key(|it| match it.kind {
                    ActivityKind::Running => 3,
                    ActivityKind::Busy => 2,
                    ActivityKind::Idle => 0,
                    _ => 1,
                });
                match most_active {
                    Some(worker) if worker.source().is_none() => Self::new(worker.kind, main),
                    worker => worker.unwrap_or(blocked),
                }
            }
            Wait::Event => {
                // Without Python's stacks, the program's threads cannot be told from a library's.
                let may_do_the_work = |thread: &&ThreadSnapshot| match (&main.stack, &thread.stack)
                {
                    (Some(_), None) => false,
                    (Some(_), Some(_)) => {
                        Wait::of(thread) == Wait::Input && (is_users(thread) || is_serving(thread))
                            || is_users(thread) && thread.motion > Motion::Still
                    }
                    (None, _) => is_running(thread) || Wait::of(thread) == Wait::Input,
                };
                match others.iter().find(may_do_the_work) {
                    None => blocked,
                    other => Self { kind: ActivityKind::Unclear, thread: Some(main), other },
                }
            }
            Wait::Gpu | Wait::Input | Wait::Unknown | Wait::Other => blocked,
        }
    }

    pub fn source(&self) -> Option<SourceLine> {
        source_of(self.thread?)
    }
}

/// Returns the line of `thread` that a user would look at.
pub fn source_of(thread: &ThreadSnapshot) -> Option<SourceLine> {
    Some(SourceLine::of_frame(thread.stack.as_ref()?.user_frame()))
}

/// Returns whether the thread runs any of the user's own code.
fn is_users(thread: &ThreadSnapshot) -> bool {
    source_of(thread).is_some_and(|line| CodeOwner::of(&line.file) == CodeOwner::User)
}

/// Returns whether the thread runs one of the servers in Python's own library.
fn is_serving(thread: &ThreadSnapshot) -> bool {
    let mut frames = thread.stack.iter().flat_map(|stack| stack.frames());
    frames.any(|frame| frame.file.ends_with("/socketserver.py") || frame.file.contains("/asyncio/"))
}
