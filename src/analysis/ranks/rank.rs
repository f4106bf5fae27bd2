//! What is kept of one worker, once its tables are gone, to compare it with the others.

use std::sync::Arc;

use serde::Serializer;

use super::step_breakdown::StepBreakdown;
use crate::analysis::tables::call_tree::SourceLine;
use crate::analysis::tables::collectives::{CollectiveNumber, InternedCollective};
use crate::analysis::tables::index::OptionalIndex;
use crate::analysis::timeline::suspect::SuspectName;
use crate::analysis::timeline::worker::WorkerId;
use crate::trace::activity::{Collective, Interval, MILLISECOND, Nanos, Operation};

/// A kernel that is shorter than this never counts as hung.
pub const MIN_HANG: Nanos = 100 * MILLISECOND;

/// One process on one GPU, with the kernels through which it took part in collectives.
#[derive(Default)]
pub struct Rank {
    pub id: WorkerId,
    /// Ranks with the same number here share a clock.
    pub clock: usize,
    /// The kernels are in the order of their launches. Collectives on the host come after them.
    pub kernels: Vec<RankKernel>,
    /// This has the number of each kernel. It is only needed until the kernels have been matched.
    pub(super) numbers: Vec<CollectiveNumber>,
    /// This is `None` if the rank is out of scope.
    pub steps: Option<StepStats>,
    pub breakdown: StepBreakdown,
    /// The last call that a launching thread of its process made, and that call's line.
    pub last_call: Option<(SuspectName, Option<SourceLine>)>,
}

/// A few figures on a rank's steps.
#[derive(Clone, Copy)]
pub struct StepStats {
    pub were_found: bool,
    pub count: usize,
    pub warm_up: usize,
    /// The mean length of all the steady steps, including the slow ones.
    pub mean_ns: Nanos,
}

/// One rank's kernel for one collective, or all the kernels or copies of one that has several.
pub struct RankKernel {
    pub description: Arc<Collective>,
    pub time: Interval,
    /// No other kernel computed during this much of its time.
    pub exposed: Nanos,
    /// The user's line is kept only for a kernel that may have hung.
    pub source: Option<Box<SourceLine>>,
    pub step: OptionalIndex,
    /// The index of the matched collective to which this kernel belongs.
    pub collective: OptionalIndex,
    /// The kernel also stands in for this many in scope, of replays that were not sampled.
    pub stands_in_for: u32,
    /// This is true for a node of a sampled graph. Each rank numbers only the replays that it
    /// sampled, and sampling makes it late for just those, so such a kernel is not paired.
    pub is_sampled: bool,
    pub is_finished: bool,
    pub is_in_scope: bool,
    /// This is true if it is in scope, and in a step that counts in the figures for each step.
    pub is_counted: bool,
    /// This is true if it is no kernel, but a range in which the host waits for the other ranks.
    /// The range's name then stands for the communicator.
    pub is_on_host: bool,
}

impl Rank {
    pub fn new(id: WorkerId) -> Self {
        Self { id, ..Self::default() }
    }

    /// Adds a kernel, and returns it so that the caller can say more about it.
    pub fn add_kernel(
        &mut self,
        collective: InternedCollective,
        time: Interval,
    ) -> &mut RankKernel {
        let InternedCollective { description, number, is_finished, .. } = collective;
        self.numbers.push(number);
        self.kernels.push(RankKernel {
            description,
            time,
            exposed: 0,
            source: None,
            step: OptionalIndex::NONE,
            collective: OptionalIndex::NONE,
            stands_in_for: 0,
            is_sampled: false,
            is_finished,
            is_in_scope: false,
            is_counted: false,
            is_on_host: false,
        });
        let newest = self.kernels.len() - 1;
        &mut self.kernels[newest]
    }
}

impl StepStats {
    pub fn steady_count(self) -> usize {
        self.count - self.warm_up
    }
}

/// Writes an operation into `--json` by its name.
pub fn serialize_operation<S: Serializer>(
    operation: &Operation,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(operation.name())
}
