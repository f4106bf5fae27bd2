//! The GPU waits while the launching thread is ready to run, and has no CPU.
//!
//! The line at which the thread lost its CPU is not the cause, so the finding has no `source`.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The launching thread was ready to run and had no CPU, because other threads had them \
              or because its cgroup had used up its quota.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::CpuStarved,
    reason: "while the launching thread waits for a CPU",
    advice: "Give the job more cores, or run fewer threads and loader processes beside it. \
             `record --system` shows what had the CPUs.",
};

const QUOTA_ADVICE: &str = "Raise the job's CPU limit, or run fewer threads and loader processes \
                            under it, as with OMP_NUM_THREADS.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let throttled = wasted.sampled().throttled();
    let mut evidence =
        "The thread is ready to run, but the kernel does not schedule it.".to_owned();
    if throttled > 0 {
        let share = wasted.share(throttled);
        evidence += &format!(" For {share} of it, the job's cgroup has used up its CPU quota.");
    }
    let advice = if throttled > wasted.total() / 2 { QUOTA_ADVICE } else { WORDS.advice };
    Some(Finding { advice, ..wasted.finding([evidence]) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};
    use crate::trace::activity::{SampleStatus, ThreadState};

    #[test]
    fn a_cgroups_quota_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            let state = Some(ThreadState::Runnable);
            let status = SampleStatus { state, is_throttled: true, ..SampleStatus::default() };
            job.sampled(&[("train.py", 4, "forward")], status, 8000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 7.1 ms of each 8.1 ms step while the launching thread waits for a CPU.
        The thread is ready to run, but the kernel does not schedule it. For 100.0% of it, the job's cgroup has used up its CPU quota.
        The worst instance lasts 8.0 ms.
        Raise the job's CPU limit, or run fewer threads and loader processes under it, as with OMP_NUM_THREADS.
        ");
    }
}
