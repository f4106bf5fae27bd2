//! What the kernel's scheduler did with the machine's threads.

use super::{Nanos, ThreadId};

/// One event of the scheduler. Each CPU's events come in order of time, but they come in batches,
/// so those of different CPUs do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduling<'a> {
    SwitchedIn {
        thread: ThreadId,
        time: Nanos,
        name: &'a [u8],
    },
    SwitchedOut {
        thread: ThreadId,
        time: Nanos,
        state: ThreadState,
    },
    /// `by` is `None` if an interrupt woke the thread.
    Woken {
        thread: ThreadId,
        time: Nanos,
        by: Option<ThreadId>,
    },
    /// A thread of process `pid` has the number `inner` inside its container.
    Contained {
        pid: u32,
        inner: ThreadId,
        outer: ThreadId,
    },
}

/// What a thread is doing, as far as the scheduler is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ThreadState {
    Running,
    Runnable,
    Sleeping,
    InIo,
}
