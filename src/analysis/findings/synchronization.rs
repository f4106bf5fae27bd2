//! The host blocks until the GPU has caught up, and the GPU then waits for the host.
//!
//! The cost is not the time for which the host is blocked, since the GPU is busy then. It is the
//! idle time afterwards, which the host's lead would otherwise have hidden.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::timeline::waste::Waste;
use crate::text;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host blocked on the GPU, so the GPU's queue ran empty afterwards. A call \
              that blocked for 10 ms is blamed for up to 10 ms of the idle time that follows.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Synchronization,
    reason: "after synchronizations that drain it",
    advice: "Keep values on the GPU, or read them less often: look for .item(), .cpu(), print \
             and `if` on a tensor.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let (facts, worker) = (wasted.facts, wasted.facts.worker);
    let (mut count, mut time) = (0.0, 0.0);
    for sync in &worker.syncs {
        if sync.holds_launches && worker.steps.counted_step_of_call(sync.time.start).is_some() {
            count += 1.0;
            time += sync.time.duration() as f64;
        }
    }
    let blocked = format!(
        "The host is blocked for {} in {}{}, and the GPU's queue runs dry.",
        text::duration(facts.per_step(time)),
        text::count(facts.per_step(count), "call", "calls"),
        facts.a_step()
    );
    Some(wasted.finding([blocked, wasted.suspect_sentence(), wasted.line_sentence()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_blocking_call_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch("gemm", 2000);
            job.range("aten::item", TestJob::synchronize);
            job.host(600);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 604.5 µs of each 2.6 ms step after synchronizations that drain it.
        The host is blocked for 2.0 ms in 1 call a step, and the GPU's queue runs dry. 100.0% of it is due to cudaStreamSynchronize in step > aten::item.
        The worst instance lasts 600.0 µs.
        Keep values on the GPU, or read them less often: look for .item(), .cpu(), print and `if` on a tensor.
        ");
    }
}
