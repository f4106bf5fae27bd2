//! Some rank is late in many steps, but it is not always the same one.
//!
//! Each rank loses only a little to the cause, while the job loses all their delays together.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, paragraph, part_of_step, rank_name, share_of_step};
use super::common::late_rank;
use super::common::rule::{Check, Rule};
use crate::analysis::ranks::step_breakdown::{TimeSink, TimeUse};
use crate::analysis::timeline::waste::Waste;
use crate::text;

pub const RULE: Rule = Rule {
    kind: "rotating_straggler",
    meaning: "[A different rank](collectives.md#in-the-report) came late from step to step. This \
              is listed as `straggler` is.",
    check: Check::Job(check),
};

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let Some(rotation) = facts.rotation else { return };
    let sink = rotation.cause.as_ref().map(|(sink, _)| sink);
    let mut cause = late_rank::cause_in_words(sink);
    if let Some(range) = sink.and_then(|sink| sink.suspect.range.as_ref()) {
        cause += &format!(", in {range}");
    }
    let names = Vec::from_iter(rotation.ranks.iter().map(|&rank| rank_name(rank)));
    let evidence = paragraph([
        format!(
            "That holds up the others for {}.",
            part_of_step(rotation.cost_ns, rotation.step_ns, true)
        ),
        format!("These take turns: {}.", text::list(&names)),
        rotation
            .cause
            .as_ref()
            .map(|(sink, share)| cause_sentence(sink, *share))
            .unwrap_or_default(),
    ]);
    let finding = Finding {
        kind: RULE.kind,
        summary: format!(
            "A different rank arrives {} late in {:.0}% of steps; {cause}.",
            text::nanos(rotation.late_ns),
            100.0 * rotation.share_of_steps
        ),
        evidence,
        advice: advice(sink, facts),
        source: sink.and_then(TimeSink::own_line).cloned(),
        phase: None,
        share: share_of_step(rotation.cost_ns, rotation.step_ns),
        cost_ns: rotation.cost_ns,
        step_ns: rotation.step_ns,
        is_estimate: false,
        span: rotation.span,
        worker: rotation.worker,
    };
    late_rank::insert_before_effects(finding, findings);
}

fn cause_sentence(sink: &TimeSink, share: f64) -> String {
    let what = if sink.time_use == TimeUse::Compute { "compute" } else { "idle time" };
    format!(
        "{} of the delay is {what}{} that a punctual rank did not have.",
        text::percent(share, 1.0),
        late_rank::place_in_words(sink)
    )
}

fn advice(sink: Option<&TimeSink>, facts: &JobFacts<'_>) -> &'static str {
    if sink.is_some_and(|sink| sink.time_use == TimeUse::Waste(Waste::GarbageCollection)) {
        "Collect garbage in the same step on all ranks: call `gc.disable()`, and `gc.collect()` \
         every so many steps."
    } else if sink.is_some_and(|sink| sink.time_use == TimeUse::Compute) {
        "Give the ranks equal work in each step, for example by grouping samples of like length."
    } else {
        late_rank::advice(sink, facts.glossary)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_range_that_only_the_late_rank_was_in_is_named() {
        let jobs = [0, 1].map(|rank| {
            TestJob::with_steps(rank, |job| {
                let is_late = job.step % 2 == rank;
                job.range("tokenize", |job| job.host(9000));
                job.launch("embed", 10);
                if is_late {
                    job.range("log", |job| job.host(5000));
                }
                job.launch("gemm", 1000);
                job.all_reduce(if is_late { 100 } else { 5100 });
                job.synchronize();
            })
        });
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        A different rank arrives 5.0 ms late in 100% of steps; it was in host code, in step > log.
        That holds up the others for 5.0 ms of each 15.1 ms step. These take turns: rank 0, rank 1. 99.8% of the delay is idle time in step > log that a punctual rank did not have.
        The worst instance lasts 5.0 ms.
        Make that code faster, move it to another thread or process, or launch GPU work before it.
        ");
    }
}
