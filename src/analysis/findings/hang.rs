//! The trace has the stacks of a job that was stuck.
//!
//! Only running out of memory, which may be what stopped a rank, comes before this finding.

use super::common::facts::JobFacts;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};

pub const RULE: Rule = Rule {
    kind: "hang",
    meaning: "The trace has [stacks](hangs.md) that show the job stuck. This is listed first, or after `out_of_memory`.",
    check: Check::Job(check),
};

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let Some(diagnosis) = facts.diagnosis.filter(|diagnosis| diagnosis.is_stuck) else { return };
    let Some((summary, evidence)) = diagnosis.statements.split_first() else { return };
    let suspect = diagnosis.suspects.first().map(|&index| &diagnosis.processes[index]);
    let finding = Finding {
        kind: RULE.kind,
        summary: summary.clone(),
        evidence: evidence.join(" "),
        advice: diagnosis.advice.unwrap_or_default(),
        source: suspect.and_then(|process| process.source.clone()),
        phase: None,
        share: 1.0,
        cost_ns: diagnosis.span.duration_ns,
        step_ns: diagnosis.span.duration_ns,
        is_estimate: false,
        span: diagnosis.span,
        worker: diagnosis.worker,
    };
    findings.insert(0, finding);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::hang::tests::{process, uploading};
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_verdict_of_the_stacks_is_the_first_finding() {
        let mut job = TestJob::with_steps(0, |job| job.launch("gemm", 1000));
        job.snapshot = Some(process(0, [uploading()]).snapshot);
        insta::assert_snapshot!(describe_finding(&RULE, [job]), @r"
        Rank 0 has been blocked in `upload` (train.py:19) throughout a watch of 1.0 s, in the system call futex.
        
        The worst instance lasts 1.0 s.
        The call may be stuck, or may only take longer than the watch. `gpufetto stacks --wait 30s` watches for longer.
        ");
    }
}
