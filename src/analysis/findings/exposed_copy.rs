//! The GPU waits for large copies that could have run beside its kernels.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Any other copy of 128 KiB or more went into or out of the GPU with no kernel \
              beside it.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::ExposedCopy,
    reason: "for copies that no kernel runs beside",
    advice: "Copy on a stream of its own while kernels run, or copy less.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    Some(wasted.finding([
        wasted.copy_sentence(),
        wasted.suspect_sentence(),
        wasted.line_sentence(),
    ]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_size_and_the_rate_are_given() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.upload("Memcpy HtoD (Pinned -> Device)", 2000, 64 << 20);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step for copies that no kernel runs beside.
        Memcpy HtoD (Pinned -> Device) moves 64.0 MiB a step, at 33.6 GB/s. 100.0% of it is due to Memcpy HtoD (Pinned -> Device) in step.
        The worst instance lasts 2.0 ms.
        Copy on a stream of its own while kernels run, or copy less.
        ");
    }
}
