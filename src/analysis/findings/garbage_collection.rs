//! The GPU waits while Python's garbage collector goes through the program's objects.
//!
//! The `source` is the line whose allocation set the collection off. The length of a collection
//! depends on all the objects that are alive, and not on that line.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;
use crate::text;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "Python's garbage collector ran on the launching thread, or on the thread whose GIL \
              it waited for.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::GarbageCollection,
    reason: "for Python's garbage collector",
    advice: "Call `gc.freeze()` after start-up, or keep fewer objects alive.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let sampled = wasted.sampled();
    let evidence = [
        format!("The longest pause keeps the GPU idle for {}.", text::nanos(wasted.longest())),
        wasted.suspect_sentence(),
        sampled.line_sentences(|share, place| format!("{share} of it is set off by {place}.")),
    ];
    Some(Finding { source: sampled.source(), ..wasted.finding(evidence) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};
    use crate::trace::activity::SampleStatus;

    fn collect_garbage(job: &mut TestJob, micros: u64) {
        let status = SampleStatus { is_collecting: true, ..TestJob::running() };
        job.sampled(&[("train.py", 9, "remember")], status, micros);
    }

    #[test]
    fn one_collection_in_a_slow_step_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            if job.step == 5 {
                collect_garbage(job, 20_000);
            }
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 15.0 ms in 1 slow step for Python's garbage collector.
        The longest pause keeps the GPU idle for 15.0 ms. 100.0% of it is set off by train.py:9 (remember).
        The worst instance lasts 15.0 ms.
        Call `gc.freeze()` after start-up, or keep fewer objects alive.
        ");
    }

    #[test]
    fn two_collections_are_told_together_although_many_other_steps_are_a_little_slow() {
        let mut job = TestJob::new(0);
        for step in 0..100 {
            job.range("step", |job| {
                match step {
                    41 => collect_garbage(job, 340_000),
                    77 => collect_garbage(job, 280_000),
                    _ => {}
                }
                let is_jittery = [12, 19, 33, 50, 58, 86].contains(&step);
                job.launch("gemm", if is_jittery { 8000 } else { 5000 });
                job.synchronize();
            });
        }
        let words = describe_finding(&RULE, [job]);
        assert!(words.starts_with("The GPU waits 620.0 ms in 2 slow steps for"), "{words}");
    }

    #[test]
    fn a_step_that_is_slow_for_another_reason_is_not_counted() {
        let jobs = [TestJob::with_steps(0, |job| {
            if job.step == 5 {
                collect_garbage(job, 20_000);
            }
            job.launch("gemm", if job.step == 8 { 3000 } else { 1000 });
            job.synchronize();
        })];
        let words = describe_finding(&RULE, jobs);
        assert!(words.starts_with("The GPU waits 20.0 ms in 1 slow step for"), "{words}");
    }
}
