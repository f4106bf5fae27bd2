//! Decides whether a session records the replays of graphs whole, or node by node.
//!
//! CUPTI prepares a graph for being traced whole as the program instantiates it. A graph that it
//! has not prepared crashes CUPTI 13.0, and gets no record at all from later versions. A graph that
//! it has prepared faults on the GPU once CUPTI is finalized.

use super::cupti::Version;
use super::driver::Driver;
use crate::tracer::backend::Graphs;

pub const FAULT_AFTER_DETACH: &str = "graphs that were recorded whole would fault without it";

const TOO_LATE: &str = "graphs are recorded node by node: graphs=whole has to be on before the \
    program starts CUDA, since CUPTI misses graphs that were made earlier, or crashes on them. \
    Start the program with `gpufetto record`, and without --delay";
const NO_WAY_BACK: &str = "graphs are recorded whole, and any that were made while nothing \
    recorded are missing: another recording had them whole, and CUPTI cannot go back to nodes";

/// How the process's sessions have recorded graphs so far. It limits what the next session can do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum GraphHistory {
    /// No session has attached CUPTI yet.
    #[default]
    Untouched,
    /// Every session has recorded graphs node by node.
    Nodes,
    /// Some session has recorded graphs whole.
    HadWhole,
}

impl GraphHistory {
    /// Returns whether the next session should ask CUPTI for whole graphs.
    pub fn asks_for_whole(self, wanted: Graphs, version: Version) -> bool {
        match self {
            Self::Untouched => wanted == Graphs::Whole && !has_cuda_started(),
            Self::Nodes => false,
            Self::HadWhole => version >= Version::CUDA_13_5,
        }
    }

    /// Notes whether a session got whole graphs. Returns a warning for the user if the history, and
    /// not the setting, decided that.
    pub fn note(&mut self, wanted: Graphs, is_whole: bool) -> Option<&'static str> {
        let is_as_wanted = *self == Self::Untouched && wanted == Graphs::Whole;
        *self = if is_whole || *self == Self::HadWhole { Self::HadWhole } else { Self::Nodes };
        if is_whole && !is_as_wanted {
            Some(NO_WAY_BACK)
        } else if !is_whole && wanted == Graphs::Whole {
            Some(TOO_LATE)
        } else {
            None
        }
    }
}

pub fn has_cuda_started() -> bool {
    Driver::loaded().is_some_and(|driver| driver.gpu_count().is_some())
}
