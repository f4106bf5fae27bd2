//! A kernel that had been launched could not start for a long time, and no other finding says why.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Something kept a launched kernel from starting for 0.1 ms or more, and the \
              trace does not show what.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::HeldBack,
    reason: "with a kernel launched that cannot start",
    advice: "Record every process that uses this GPU. Look for a wait on another GPU or on a host \
             function, and for work that was launched before the recording began.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    Some(wasted.finding_on_waiting_kernels("The trace does not show what it waits for."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_waiting_kernel_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.hold_gpu(2000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step with a kernel launched that cannot start.
        The trace does not show what it waits for. 100.0% of it comes before gemm in step.
        The worst instance lasts 2.0 ms.
        Record every process that uses this GPU. Look for a wait on another GPU or on a host function, and for work that was launched before the recording began.
        ");
    }
}
