//! The host launches in time, but the GPU spends much of its time between short kernels.
//!
//! Every kernel and every small copy takes the GPU a microsecond or more to begin. All programs pay
//! that, so it is a finding only where it is a large part of the time.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Kernels were launched in time, but the short gaps and small copies between them took \
              a quarter of the time.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::ShortGaps,
    reason: "in short gaps between kernels that were launched in time",
    advice: "Fuse small kernels and small copies into larger ones.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    if wasted.total() < wasted.facts.phase_time() / 4 {
        return None;
    }
    Some(
        wasted
            .finding_on_waiting_kernels("Each gap is shorter than 0.1 ms, and the host is ahead."),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn gaps_between_queued_kernels_are_not_the_hosts() {
        let jobs = [TestJob::with_steps(0, |job| {
            for _ in 0..20 {
                job.hold_gpu(30);
                job.launch("add", 20);
            }
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 597.0 µs of each 1.0 ms step in short gaps between kernels that were launched in time.
        Each gap is shorter than 0.1 ms, and the host is ahead. 100.0% of it comes before add in step.
        The worst instance lasts 30.0 µs.
        Fuse small kernels and small copies into larger ones.
        ");
    }
}
