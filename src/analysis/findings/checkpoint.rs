//! The GPU is idle while the program saves checkpoints.

use super::common::facts::{CHECKPOINT_ADVICE, MIN_SHARE, WorkerFacts};
use super::common::finding::{Finding, at_line, paragraph};
use super::common::rule::{Check, Rule};
use super::common::sampled_time::SampledTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::waste::{Blame, Waste};
use crate::text;

pub const RULE: Rule = Rule {
    kind: "checkpoint",
    meaning: "The GPU was idle for 5% of the run in the [phase](steps.md#phases) of saving checkpoints.",
    check: Check::Worker(check),
};

const PYTORCH_ADVICE: &str = "Save less often, or write the files while the steps go on, as \
                              torch.distributed.checkpoint.async_save does.";

fn check(facts: &WorkerFacts<'_, '_>) -> Option<Finding> {
    let (facts, tables) = (facts.in_phase(Phase::Checkpoints), facts.view.tables);
    let idle = facts.waste.idle_time(Phase::Checkpoints);
    let share = facts.share_of_run(idle);
    if share < MIN_SHARE {
        return None;
    }
    let interludes = facts.worker.steps.interludes.iter();
    let times =
        Vec::from_iter(interludes.filter(|part| part.phase == facts.phase).map(|part| part.time));
    let longest = *times.iter().max_by_key(|time| time.duration())?;
    let summary = format!(
        "The GPU waits {} for {}, which is {:.0}% of the run.",
        text::nanos(idle),
        text::count(times.len() as f64, "checkpoint", "checkpoints"),
        100.0 * share
    );
    let stalls = facts.waste.breakdown(facts.phase, Waste::HostStall);
    let sampled =
        stalls.map(|stalls| stalls.largest_first(Blame::sampled_stack)).unwrap_or_default();
    let mut stacks =
        sampled.iter().map(|&(stack, _)| stack).chain(facts.works().map(|work| work.stack));
    let line = stacks.find_map(|stack| tables.stacks.line_that_enters(stack, Meaning::Checkpoint));
    let source = line.map(|line| tables.stacks.source(line).clone());
    let evidence = paragraph([
        format!("The host leaves its steps to save them{}.", at_line(source.as_ref())),
        stalls
            .map(|breakdown| stall_sentences(SampledTime { tables, breakdown }))
            .unwrap_or_default(),
    ]);
    let advice =
        if tables.framework == Framework::PyTorch { PYTORCH_ADVICE } else { CHECKPOINT_ADVICE };
    Some(Finding { evidence, source, ..facts.finding(RULE.kind, summary, advice, idle, longest) })
}

/// Returns what the samples show of the host's own code in the checkpoints, if there are any.
fn stall_sentences(sampled: SampledTime<'_>) -> String {
    let lines =
        sampled.line_sentences(|share, place| format!("{share} of that is spent in {place}."));
    if lines.is_empty() {
        return lines;
    }
    let total = format!("The host's own code takes {}.", text::nanos(sampled.breakdown.total));
    paragraph([total, lines, sampled.state_sentence()])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn checkpoints_are_counted_apart_from_the_steps() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch("gemm", 1000);
            job.synchronize();
            if job.step == 3 || job.step == 7 {
                job.range("save_checkpoint", |job| job.host(5000));
            }
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 10.0 ms for 2 checkpoints, which is 50% of the run.
        The host leaves its steps to save them.
        The worst instance lasts 5.0 ms.
        Save less often, or write the files on another thread while the steps go on.
        ");
    }
}
