//! Kernels that communicate run with no other kernel beside them.
//!
//! The GPU is not idle then, but it computes nothing. The time includes any wait for a late rank.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Kernels that communicate ran with no other kernel beside them.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::ExposedCommunication,
    reason: "while communication runs alone",
    advice: "Overlap it with compute, send less or less often, and check whether one rank \
             arrives late.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let summary =
        format!("The GPU computes nothing for {}, {}.", wasted.cost_in_words(), WORDS.reason);
    Some(Finding { summary, ..wasted.finding([wasted.suspect_sentence(), wasted.line_sentence()]) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_kernel_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch("gemm", 1000);
            job.all_reduce(2000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU computes nothing for 2.0 ms of each 3.0 ms step, while communication runs alone.
        100.0% of it is due to ncclDevKernel_AllReduce in step.
        The worst instance lasts 2.0 ms.
        Overlap it with compute, send less or less often, and check whether one rank arrives late.
        ");
    }
}
