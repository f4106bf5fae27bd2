//! The GPU finishes its kernels faster than the host can launch them.
//!
//! Each gap is too short to be a stall, but there are many. No one place is to blame, so the
//! evidence compares the pace of the launches with the length of the kernels.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::statistics::quantile;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::GraphNames;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The GPU waited for the host in many gaps that were each shorter than 1 ms.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::LaunchBound,
    reason: "for the host to launch its kernels",
    advice: "Launch fewer, larger kernels, or replay them as a graph.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let (facts, tables) = (wasted.facts, wasted.tables());
    let kernels = facts.works().filter(|work| tables.is_kernel(work));
    let durations = Vec::from_iter(kernels.map(|kernel| kernel.time.duration()));
    let count = text::count(facts.per_step(durations.len() as f64), "kernel", "kernels");
    let interval = text::duration(facts.phase_time() as f64 / durations.len().max(1) as f64);
    let median = text::nanos(quantile(durations.into_iter(), 0.5));
    let a_step = facts.a_step();
    let mut pace = format!(
        "It gets {count}{a_step}, one every {interval}, and the median one runs for {median}."
    );
    if facts.works().any(|work| GraphNames::is_one(&tables.type_of(work).name)) {
        pace += " A graph's replay that was recorded whole counts as one kernel.";
    }
    let line = wasted.sentence_on_line(|share, place| {
        format!("{share} of it comes before launches from {place}.")
    });
    let tracing = "Any tracer slows each launch, so the untraced program waits somewhat less.";
    let advice = match wasted.framework() {
        Framework::PyTorch => {
            "Launch fewer, larger kernels: replay a CUDA graph, use torch.compile, or raise the \
             batch size."
        }
        Framework::Jax => "Put more of the step under one jax.jit, or raise the batch size.",
        Framework::Other => WORDS.advice,
    };
    let mut finding = Finding { advice, ..wasted.finding([pace, line, tracing.to_owned()]) };
    if wasted.total() >= facts.phase_time() / 4 {
        let cost = wasted.cost_in_words();
        finding.summary =
            format!("The GPU waits {cost} {}: the program is launch-bound.", WORDS.reason);
    }
    Some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn small_kernels_are_counted() {
        let jobs = [TestJob::with_steps(0, |job| {
            for _ in 0..50 {
                job.host(20);
                job.launch("add", 2);
            }
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 1.1 ms of each 1.3 ms step for the host to launch its kernels: the program is launch-bound.
        It gets 50 kernels a step, one every 25.0 µs, and the median one runs for 2.0 µs. Any tracer slows each launch, so the untraced program waits somewhat less.
        The worst instance lasts 23.3 µs.
        Launch fewer, larger kernels, or replay them as a graph.
        ");
    }
}
