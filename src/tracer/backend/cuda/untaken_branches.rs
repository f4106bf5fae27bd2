//! Gets back the buffers that CUPTI would keep for ever because of a conditional graph node.
//!
//! In a graph that was made before its records were on, CUPTI begins a record for every kernel of
//! every branch. That of a branch which is not taken never ends, so only a forced flush returns its
//! buffer. Such a flush also takes the records of work that is really in flight, without their
//! times. So it is made just after the program has waited for its graph, and only once buffers
//! have begun to pile up.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::trace::activity::{Dependency, MILLISECOND, Nanos, StreamId};
use crate::tracer::backend::pool::Backlog;

/// A buffer that is out for this long is overdue.
pub const OVERDUE: Nanos = 300 * MILLISECOND;
/// A long kernel keeps one buffer. An untaken branch keeps another with every flush.
const BUFFERS_TO_SUSPECT: usize = 3;

static WANTS_FLUSH: AtomicBool = AtomicBool::new(false);
static HAS_LAUNCHED_GRAPH: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The stream of the thread's latest graph, until the thread has waited for it.
    static GRAPH_STREAM: Cell<Option<StreamId>> = const { Cell::new(None) };
}

/// Follows a call of the program's. Returns whether its thread is to make a forced flush now.
#[inline]
pub fn on_call(dependency: Dependency) -> bool {
    let has_waited_for_graph = match dependency {
        Dependency::LaunchGraph(stream) => {
            GRAPH_STREAM.set(Some(stream));
            HAS_LAUNCHED_GRAPH.store(true, Relaxed);
            false
        }
        Dependency::SynchronizeStream(stream) => GRAPH_STREAM.get() == Some(stream),
        Dependency::SynchronizeContext { .. } => GRAPH_STREAM.get().is_some(),
        _ => false,
    };
    if has_waited_for_graph {
        GRAPH_STREAM.set(None);
    }
    has_waited_for_graph && WANTS_FLUSH.load(Relaxed)
}

/// What a session has learned from its forced flushes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Branches {
    Unknown,
    /// Some graph nodes came back without times.
    Found,
    /// Something else held the buffers, or the session saw every graph being made.
    RuledOut,
}

impl Branches {
    pub fn at_start(is_late: bool) -> Self {
        WANTS_FLUSH.store(false, Relaxed);
        HAS_LAUNCHED_GRAPH.store(false, Relaxed);
        if is_late { Self::Unknown } else { Self::RuledOut }
    }

    /// Whether the buffers that a plain flush has left call for a forced one.
    pub fn need_flush(self, backlog: Backlog) -> bool {
        match self {
            Self::Unknown => {
                backlog.overdue >= BUFFERS_TO_SUSPECT && HAS_LAUNCHED_GRAPH.load(Relaxed)
            }
            Self::Found => backlog.buffers > 0,
            Self::RuledOut => false,
        }
    }
}

/// Says whether the next thread that has waited for its graph is to flush.
pub fn ask_for_flush(is_wanted: bool) {
    WANTS_FLUSH.store(is_wanted, Relaxed);
}
