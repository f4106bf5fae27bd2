//! The GPU finishes its kernels faster than the host can launch them.
//!
//! Each gap is too short to be a stall, but there are many. No one place is to blame, so the
//! evidence compares the pace of the launches with the length of the kernels.

use super::common::facts::{WasteWords, WorkerFacts};
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::statistics::quantile;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::{Nanos, Role};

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
    let pace = format!(
        "It gets {count}{a_step}, one every {interval}, and the median one runs for {median}."
    );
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
    finding.share_from_tracing =
        facts.share_of_run(time_added_to_launches(facts).min(wasted.total()));
    if wasted.total() >= facts.phase_time() / 4 {
        let cost = wasted.cost_in_words();
        finding.summary =
            format!("The GPU waits {cost} {}: the program is launch-bound.", WORDS.reason);
    }
    Some(finding)
}

/// Estimates what tracing added to the phase's launches. Tracing makes a launch about 50% longer,
/// on fast and slow hosts alike, so a third of a traced launch is the tracer's. Among kernels of a
/// few microseconds, that alone can make a program launch-bound.
fn time_added_to_launches(facts: &WorkerFacts<'_, '_>) -> Nanos {
    let tables = facts.view.tables;
    let calls = facts.works().filter_map(|work| tables.launch_of(work));
    // The nodes of a graph have no launches of their own.
    let launches = calls.filter(|call| tables.call_type_of(call).role == Role::LaunchKernel);
    let durations = Vec::from_iter(launches.map(|call| call.time.duration()));
    // A launch that blocks on a full queue is long for another reason, so the median stands for all.
    let count = durations.len() as Nanos;
    count.saturating_mul(quantile(durations.into_iter(), 0.5) / 3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, findings};

    #[test]
    fn small_kernels_are_counted() {
        let jobs = [TestJob::with_steps(0, |job| {
            for _ in 0..50 {
                job.host(20);
                job.launch("add", 2);
            }
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 1.2 ms of each 1.3 ms step for the host to launch its kernels: the program is launch-bound.
        It gets 50 kernels a step, one every 25.0 µs, and the median one runs for 2.0 µs. Any tracer slows each launch, so the untraced program waits somewhat less.
        The worst instance lasts 25.0 µs.
        Launch fewer, larger kernels, or replay them as a graph.
        ");
    }

    #[test]
    fn a_stray_wait_comes_before_a_pace_that_tracing_explains() {
        // As in a C++ solver, nearly all of the host's time is inside its calls.
        let step = |job: &mut TestJob| {
            job.launch_slowly("stencil", 12, 12);
            job.launch_slowly("boundary", 12, 8);
            job.synchronize();
            job.host(4);
            job.launch_slowly("source", 12, 6);
        };
        let found = findings([(0..30).fold(TestJob::new(0), |job, _| job.steps(step))]);
        assert_eq!([found[0].kind, found[1].kind], ["synchronization", "launch_bound"]);
        assert!(found[0].cost_ns * 3 / 2 < found[1].cost_ns, "{found:#?}");
    }
}
