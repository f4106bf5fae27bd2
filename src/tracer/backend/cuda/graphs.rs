//! Whether a session gets the replays of graphs whole, or node by node.
//!
//! CUPTI prepares a graph for being traced whole as the program instantiates it. One that it has
//! not prepared crashes CUPTI 13.0, and gets no record at all from later versions. One that it has
//! prepared faults on the GPU once CUPTI is finalized.

use super::cupti::Version;
use super::driver::Driver;
use crate::tracer::backend::Graphs;

pub const FAULT_AFTER_DETACH: &str = "graphs that were recorded whole would fault without it";

const TOO_LATE: &str = "graphs are recorded node by node: graphs=whole has to be on before the \
    program starts CUDA, since CUPTI misses graphs that were made earlier, or crashes on them. \
    Start the program with `gpufetto record`, and without --delay";
const NO_WAY_BACK: &str = "graphs are recorded whole, and any that were made while nothing \
    recorded are missing: another recording had them whole, and CUPTI cannot go back to nodes";

/// What the process's sessions have made of CUPTI so far.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum History {
    #[default]
    Untouched,
    Nodes,
    HadWhole,
}

impl History {
    /// Whether to ask CUPTI for whole graphs.
    pub fn asks_for_whole(self, wanted: Graphs, version: Version) -> bool {
        match self {
            Self::Untouched => wanted == Graphs::Whole && !has_cuda_started(),
            Self::Nodes => false,
            Self::HadWhole => version >= Version::CUDA_13_5,
        }
    }

    /// Notes what a session got. Returns what it is to be told about that.
    pub fn note(&mut self, wanted: Graphs, is_whole: bool) -> Option<&'static str> {
        let is_as_wanted = *self == Self::Untouched && wanted == Graphs::Whole;
        *self = if is_whole || *self == Self::HadWhole { Self::HadWhole } else { Self::Nodes };
        match is_whole {
            true => (!is_as_wanted).then_some(NO_WAY_BACK),
            false => (wanted == Graphs::Whole).then_some(TOO_LATE),
        }
    }
}

pub fn has_cuda_started() -> bool {
    Driver::loaded().is_some_and(|driver| driver.gpu_count().is_some())
}
