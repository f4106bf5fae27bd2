//! A kernel that was ready to run had to wait, because another process had the GPU.
//!
//! The other process must be in the trace. If it is not, the wait is found as `held_back`.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "A kernel waited while another traced process had the same GPU.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::OtherProcess,
    reason: "while another process has the GPU",
    advice: "Give each process a GPU of its own, or share it through MPS.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    Some(wasted.finding_on_waiting_kernels(""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn two_processes_that_take_turns_are_found() {
        let jobs = [0, 1].map(|rank| {
            let mut job = TestJob::new(rank).on_gpu(0);
            job.hold_gpu(1000 * u64::from(rank));
            job.steps(|job| {
                job.launch("gemm", 1000);
                job.hold_gpu(1000);
            })
        });
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 995.0 µs of each 2.0 ms step while another process has the GPU.
        100.0% of it comes before gemm in step. This is rank 0, GPU 0. It is found on 2 of 2 processes or GPUs.
        The worst instance lasts 995.0 µs.
        Give each process a GPU of its own, or share it through MPS.
        ");
    }
}
