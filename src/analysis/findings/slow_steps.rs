//! A few steps take much longer than the rest.
//!
//! The other findings leave rare slow steps out of their means, so this one gives their cost. It
//! also says which kind of waste the slowest step had more of.

use super::common::facts::WorkerFacts;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::{is_significant, quantile, saturating_sum};
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::Nanos;

pub const RULE: Rule = Rule {
    kind: "slow_steps",
    meaning: "Some [steps](#steps) were slow. The evidence says what the slowest had more of.",
    check: Check::Worker(check),
};

const ADVICE: &str = "Report on that step alone, with --from and --to. Checkpoints, evaluation, \
                      recompilation and garbage collection are the usual causes.";

fn check(facts: &WorkerFacts<'_, '_>) -> Option<Finding> {
    let steps = &facts.worker.steps;
    let slow = Vec::from_iter(steps.steady().filter(|&step| steps.is_slow(step)));
    let slowest = *slow.iter().max_by_key(|&&step| steps.duration(step))?;
    let median_waste = Waste::ALL
        .map(|waste| quantile(steps.steady().map(|step| facts.waste.in_step(step, waste)), 0.5));
    let extra_waste = |step, waste: Waste| {
        facts.waste.in_step(step, waste).saturating_sub(median_waste[waste as usize])
    };
    let cost_of = |&step: &usize| {
        let excess = steps.duration(step) - steps.median;
        if steps.slow_steps_recur {
            // The other findings count slow steps that recur, so their waste is not told twice.
            excess.saturating_sub(Waste::ALL.iter().map(|&waste| extra_waste(step, waste)).sum())
        } else {
            excess
        }
    };
    let cost_ns = saturating_sum(slow.iter().map(cost_of)) / steps.steady().len() as Nanos;
    if !is_significant(cost_ns, facts.step_ns) {
        return None;
    }

    let (extra, waste) =
        Waste::ALL.into_iter().map(|waste| (extra_waste(slowest, waste), waste)).max()?;
    let evidence = if extra >= (steps.duration(slowest) - steps.median) / 2 {
        let reason = facts.glossary.get(waste).reason;
        format!("In step {slowest}, the GPU waits {} more {reason}.", text::nanos(extra))
    } else {
        format!("In step {slowest}, the GPU has more work, or runs it more slowly.")
    };
    let [longest, median, cost] = [steps.duration(slowest), steps.median, cost_ns].map(text::nanos);
    let (slow_count, steady_count) = (slow.len(), steps.steady().len());
    Some(Finding {
        kind: RULE.kind,
        summary: format!(
            "Slow steps add {cost} to the mean step: {slow_count} of {steady_count} take up to \
             {longest}, where the median is {median}."
        ),
        evidence,
        advice: ADVICE,
        source: None,
        cost_ns,
        step_ns: facts.step_ns,
        span: TimeSpan::new(steps.all[slowest].time),
        worker: facts.worker.id,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn a_stall_in_one_step_is_found() {
        let jobs = [TestJob::with_steps(0, |job| {
            if job.step == 5 {
                job.host(20_000);
            }
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        Slow steps add 1.5 ms to the mean step: 1 of 10 take up to 16.0 ms, where the median is 1.0 ms.
        In step 5, the GPU waits 15.0 ms more for long stretches of host code.
        The worst instance lasts 16.0 ms.
        Report on that step alone, with --from and --to. Checkpoints, evaluation, recompilation and garbage collection are the usual causes.
        ");
    }
}
