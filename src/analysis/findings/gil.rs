//! The GPU waits while the launching thread waits for Python's global interpreter lock.
//!
//! PyTorch gives the lock up for every operator, and another thread that runs Python keeps it for
//! 5 ms each time. The `source` is the line of that other thread.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The launching thread waited for Python's GIL. The finding names the thread that held \
              it, and that thread's line.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Gil,
    reason: "while the launching thread waits for the GIL",
    advice: "Move the other thread's work to another process, or into code that releases the GIL.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let sampled = wasted.sampled();
    let lines = sampled
        .line_sentences(|share, place| format!("For {share} of it, the holder is in {place}."));
    Some(Finding { source: sampled.source(), ..wasted.finding([wasted.suspect_sentence(), lines]) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_holder_is_blamed_and_not_the_line_that_waits() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.wait_for_gil(&[("train.py", 4, "forward")], &[("log.py", 7, "upload")], 5000);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 4.1 ms of each 5.1 ms step while the launching thread waits for the GIL.
        For 100.0% of it, the thread 2 holds the GIL. For 100.0% of it, the holder is in log.py:7 (upload).
        The worst instance lasts 5.0 ms.
        Move the other thread's work to another process, or into code that releases the GIL.
        ");
    }

    #[test]
    fn slow_steps_with_the_same_cause_add_their_time() {
        let jobs = [TestJob::with_steps(0, |job| {
            let wait = if job.step == 7 { 30_000 } else { 5000 };
            job.wait_for_gil(&[("train.py", 4, "forward")], &[("log.py", 7, "upload")], wait);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 4.1 ms of each 5.1 ms step while the launching thread waits for the GIL.
        For 100.0% of it, the thread 2 holds the GIL. For 100.0% of it, the holder is in log.py:7 (upload). The GPU also waits 29.0 ms in 1 slow step while the launching thread waits for the GIL.
        The worst instance lasts 5.0 ms.
        Move the other thread's work to another process, or into code that releases the GIL.
        ");
    }
}
