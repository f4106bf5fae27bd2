//! Some ranks hung in a collective that another rank never reached.
//!
//! A job that hangs has no worse problem, so this finding always comes first.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, at_line, rank_name};
use super::common::rule::{Check, Rule};
use crate::text;

pub const RULE: Rule = Rule {
    kind: "missing_rank",
    meaning: "[Another rank](collectives.md#in-the-report) never reached a collective in which \
              others hung. This is listed first.",
    check: Check::Job(check),
};

const ADVICE: &str = "Read that rank's log for a crash, and look for a branch that only it takes: \
                      all ranks must make the same collectives in the same order.";

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let Some(absence) = facts.absences.first() else { return };
    let names = Vec::from_iter(absence.absent.iter().map(|rank| rank_name(rank.worker)));
    let number = absence.sequence.map(|number| format!(" number {number}")).unwrap_or_default();
    let summary = format!(
        "{} never reached {}{number}, which {} entered.",
        text::capitalized(&text::list(&names)),
        absence.operation.name().replace('_', "-"),
        text::count(absence.entered as f64, "other rank", "other ranks")
    );
    let size = absence.bytes.map(|bytes| format!(", of {}", text::size(bytes))).unwrap_or_default();
    let mut evidence = format!(
        "It is on communicator {}{size}, and {} launched it{}.",
        text::name(&absence.communicator),
        rank_name(absence.worker),
        at_line(absence.source.as_ref())
    );
    let first = &absence.absent[0];
    if !first.last_call.is_empty() {
        let (name, line) = (&names[0], at_line(first.source.as_ref()));
        evidence += &format!(" The last call of {name} is {}{line}.", first.last_call);
    }
    let finding = Finding {
        kind: RULE.kind,
        summary,
        evidence,
        advice: ADVICE,
        source: first.source.clone(),
        phase: None,
        share: 1.0,
        cost_ns: absence.span.duration_ns,
        step_ns: absence.span.duration_ns,
        is_estimate: false,
        span: absence.span,
        worker: first.worker,
    };
    findings.insert(0, finding);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_absent_rank_and_its_last_call_are_named() {
        let mut jobs = [0, 1].map(|rank| {
            TestJob::with_steps(rank, |job| {
                job.launch("gemm", 1000);
                job.all_reduce(100);
            })
        });
        jobs[0].all_reduce(600_000);
        jobs[1].range("checkpoint", TestJob::synchronize);
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        Rank 1 never reached all-reduce number 10, which 1 other rank entered.
        It is on communicator world, of 1.0 MiB, and rank 0 launched it. The last call of rank 1 is cudaStreamSynchronize in checkpoint.
        The worst instance lasts 600.0 ms.
        Read that rank's log for a crash, and look for a branch that only it takes: all ranks must make the same collectives in the same order.
        ");
    }
}
