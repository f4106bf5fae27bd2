//! What the kernel's scheduler did with the machine's threads.

use super::{Nanos, ThreadId};

/// Each CPU's events come in order, but CPUs take turns.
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
    /// `by` is None if an interrupt woke the thread.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ThreadState {
    Running,
    Runnable,
    Sleeping,
    InIo,
}
