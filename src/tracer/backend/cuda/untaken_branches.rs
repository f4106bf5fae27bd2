//! Gets back the buffers that CUPTI would keep for ever because of a conditional graph node.
//!
//! In a graph that was made before CUPTI's records were on, CUPTI begins a record for every kernel
//! of every branch. The record of a kernel in a branch that is not taken never ends, so only a
//! forced flush returns its buffer. Such a flush also takes the records of work that is really in
//! flight, without their times. So we flush just after the program has waited for its graph, and
//! only once buffers have begun to pile up.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::trace::activity::{Dependency, MILLISECOND, Nanos, StreamId};
use crate::tracer::backend::pool::OutstandingBuffers;

/// A buffer is overdue once CUPTI has had it for this long.
pub const OVERDUE: Nanos = 300 * MILLISECOND;
/// We suspect an untaken branch at this many overdue buffers. A long kernel keeps only one buffer,
/// whereas an untaken branch keeps one more with every flush.
const BUFFERS_TO_SUSPECT: usize = 3;

static WANTS_FLUSH: AtomicBool = AtomicBool::new(false);
static HAS_LAUNCHED_GRAPH: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The stream of the thread's latest graph, until the thread has waited for it.
    static GRAPH_STREAM: Cell<Option<StreamId>> = const { Cell::new(None) };
}

/// Notes a call of the program's. Returns whether the calling thread should make a forced flush
/// now.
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

/// Whether untaken branches are holding buffers, as far as the session's forced flushes have shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UntakenBranches {
    /// The session began after CUDA did, and has made no forced flush yet.
    Unknown,
    /// Some graph nodes came back without times.
    Found,
    /// Something else held the buffers, or the session saw every graph being made.
    RuledOut,
}

impl UntakenBranches {
    /// Resets the state for a new session. `is_late` says that CUDA had started before the session.
    pub fn at_start(is_late: bool) -> Self {
        WANTS_FLUSH.store(false, Relaxed);
        HAS_LAUNCHED_GRAPH.store(false, Relaxed);
        if is_late { Self::Unknown } else { Self::RuledOut }
    }

    /// Returns whether the buffers that a plain flush has left behind call for a forced flush.
    pub fn need_flush(self, outstanding: OutstandingBuffers) -> bool {
        match self {
            Self::Unknown => {
                outstanding.overdue >= BUFFERS_TO_SUSPECT && HAS_LAUNCHED_GRAPH.load(Relaxed)
            }
            Self::Found => outstanding.buffers > 0,
            Self::RuledOut => false,
        }
    }
}

/// Sets whether the next thread that has waited for its graph should flush.
pub fn ask_for_flush(is_wanted: bool) {
    WANTS_FLUSH.store(is_wanted, Relaxed);
}
