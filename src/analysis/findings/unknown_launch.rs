//! The GPU is idle before kernels whose launches are not in the trace, so nothing says why.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU was idle before kernels whose launches are not in the trace.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::UnknownLaunch,
    reason: "before kernels whose launches were not recorded",
    advice: "Record the host's calls too, as `gpufetto record` does unless `host_calls=none` is set.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    Some(
        wasted
            .finding_on_waiting_kernels("The trace cannot tell a late host from any other cause."),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn idle_time_with_no_launches_has_no_cause() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch_unseen("gemm", 1000);
            job.host(3000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 1.8 ms of each 3.0 ms step before kernels whose launches were not recorded.
        The trace cannot tell a late host from any other cause. 100.0% of it comes before gemm.
        The worst instance lasts 2.0 ms.
        Record the host's calls too, as `gpufetto record` does unless `host_calls=none` is set.
        ");
    }
}
