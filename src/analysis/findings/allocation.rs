//! The GPU waits while the host allocates or frees memory through the driver in every step.
//!
//! Frameworks cache their memory, so a healthy job makes such calls only while it starts.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU waited for calls that allocate or free memory. If there are no steps, \
              such calls count as start-up.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Allocation,
    reason: "for memory to be allocated and freed",
    advice: "Reuse buffers, and do not empty the allocator's cache. In PyTorch, try \
             PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    // Without steps, these calls cannot be told from the program's start-up, where they belong.
    if !wasted.facts.has_steps() {
        return None;
    }
    Some(wasted.finding([wasted.suspect_sentence(), wasted.line_sentence()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_call_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.call("cudaMalloc", 3000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step for memory to be allocated and freed.
        100.0% of it is due to cudaMalloc in step.
        The worst instance lasts 2.0 ms.
        Reuse buffers, and do not empty the allocator's cache. In PyTorch, try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.
        ");
    }
}
