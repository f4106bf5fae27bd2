//! The GPU waits while the host allocates or frees memory through the driver.
//!
//! Frameworks cache their memory, so a healthy job makes such calls only while it starts.

use super::common::facts::{START_UP_ADVICE, WasteWords};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU waited for calls that allocate or free memory.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Allocation,
    reason: "for memory to be allocated and freed",
    advice: "Allocate buffers once and reuse them, or take them from a pool.",
};
const PYTORCH_ADVICE: &str = "Do not empty the allocator's cache, and try \
                              PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let advice = if wasted.facts.may_be_start_up() {
        START_UP_ADVICE
    } else if wasted.framework() == Framework::PyTorch {
        PYTORCH_ADVICE
    } else {
        WORDS.advice
    };
    Some(Finding { advice, ..wasted.finding([wasted.suspect_sentence(), wasted.line_sentence()]) })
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
        Allocate buffers once and reuse them, or take them from a pool.
        ");
    }
}
