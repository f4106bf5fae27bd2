//! A few steps take much longer than the others of their kind.
//!
//! The other findings leave rare slow steps out of their means, so this one gives their cost. It
//! also says which kind of waste they had more of, in the words of that waste's own finding. A few
//! kinds, such as a garbage collection, tell of their slow steps themselves and are left out here.

use super::common::facts::{MIN_SHARE, WorkerFacts};
use super::common::finding::{Finding, paragraph};
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::{quantile, saturating_sum};
use crate::analysis::tables::kinds::SetupCall;
use crate::analysis::timeline::phases::Phase;
use crate::analysis::timeline::waste::Waste;
use crate::text;
use crate::trace::activity::Nanos;

pub const RULE: Rule = Rule {
    kind: "slow_steps",
    meaning: "Some [steps](steps.md#steps) were slow. The evidence says what the slowest had more of.",
    check: Check::Worker(check),
};

const ADVICE: &str = "Report on that step alone, with --from and --to.";
const COMPILING_ADVICE: &str = "A program loads modules after it has compiled them, which a new \
                                shape of input sets off. Keep shapes the same, or pad them.";

fn check(facts: &WorkerFacts<'_, '_>) -> Option<Finding> {
    let (steps, usual) = (&facts.worker.steps, facts.phase);
    let alike = Vec::from_iter(steps.steady().filter(|&step| steps.all[step].kind == usual));
    let slow = Vec::from_iter(alike.iter().copied().filter(|&step| steps.all[step].is_slow));
    // This has the mean of each waste in the steps that are not slow.
    let usual_waste = Waste::ALL.map(|waste| {
        let recurring = slow.iter().filter(|&&step| steps.all[step].phase == usual);
        let in_slow = saturating_sum(recurring.map(|&step| facts.waste.in_slow_step(step, waste)));
        facts.waste.total(usual, waste).saturating_sub(in_slow)
            / (alike.len() - slow.len()).max(1) as Nanos
    });
    let extra_waste = |step, waste: Waste| {
        facts.waste.in_slow_step(step, waste).saturating_sub(usual_waste[waste as usize])
    };
    let is_told_elsewhere =
        |waste| waste == Waste::Tracer || facts.in_phase(Phase::SlowSteps).is_worth_telling(waste);
    let wastes = Vec::from_iter(Waste::ALL.into_iter().filter(|&waste| !is_told_elsewhere(waste)));
    let cost_of = |&step: &usize| {
        let sum =
            |wastes: &[Waste]| saturating_sum(wastes.iter().map(|&waste| extra_waste(step, waste)));
        let wasted = sum(&Waste::ALL);
        let excess = steps.duration(step).saturating_sub(steps.median);
        // The other findings count slow steps that recur, so their waste is not told twice. A
        // server's steps have as much work as it has requests, so for them only waste counts.
        let in_work = if steps.is_serving { 0 } else { excess.saturating_sub(wasted) };
        let is_rare = steps.all[step].phase == Phase::SlowSteps;
        let in_waste = if is_rare { sum(&wastes) } else { 0 };
        excess.min(in_work + in_waste)
    };
    let worst = slow.iter().copied().max_by_key(cost_of)?;
    let cost = saturating_sum(slow.iter().map(cost_of));
    // In a trace that was saved for a slow step, that step is told of unless another finding does so.
    let excess = steps.duration(worst).saturating_sub(steps.median);
    let is_asked_for = facts.is_about_slow_step
        && steps.all[worst].phase == Phase::SlowSteps
        && cost_of(&worst) > excess / 2;
    if facts.share_of_run(cost) < MIN_SHARE && !is_asked_for {
        return None;
    }

    let [longest, median] = [1.0, 0.5]
        .map(|share| text::nanos(quantile(alike.iter().map(|&step| steps.duration(step)), share)));
    let summary = format!(
        "{} of {} {} {} {longest}, where the median is {median}. That adds {}.",
        slow.len(),
        alike.len(),
        usual.title(true),
        if slow.len() == 1 { "takes" } else { "take up to" },
        text::nanos(cost)
    );
    let mut finding = facts.finding(RULE.kind, summary, ADVICE, cost, steps.all[worst].time);
    finding.cost_ns = cost / alike.len() as Nanos;

    let (extra, waste) = wastes.iter().map(|&waste| (extra_waste(worst, waste), waste)).max()?;
    let mut cause = format!("In step {worst}, the GPU has more work, or runs it more slowly.");
    if extra >= cost_of(&worst) / 3
        && steps.all[worst].phase == Phase::SlowSteps
        && let Some(of_waste) = facts.in_phase(Phase::SlowSteps).finding_about(waste)
    {
        let (extra, reason) = (text::nanos(extra), facts.glossary.get(waste).reason);
        cause =
            format!("In step {worst}, the GPU waits {extra} more {reason}. {}", of_waste.evidence);
        // Whether a rank waited for the others is known only once they have been compared.
        if waste != Waste::ExposedCommunication {
            (finding.advice, finding.source) = (of_waste.advice, of_waste.source);
        }
    }
    let (loads, mut loading) = (module_loads(facts, worst), String::new());
    if loads > 0 && module_loads(facts, steps.typical()) == 0 {
        let modules = text::count(loads as f64, "module", "modules");
        loading = format!("That step loads {modules}, where a usual one loads none.");
        // A stall whose line is known has better advice than this.
        if waste == Waste::ModuleLoad || waste == Waste::HostStall && finding.source.is_none() {
            finding.advice = COMPILING_ADVICE;
        }
    }
    Some(Finding { evidence: paragraph([cause, loading]), ..finding })
}

fn module_loads(facts: &WorkerFacts<'_, '_>, step: usize) -> usize {
    let (tables, on_host) = (facts.view.tables, facts.worker.steps.all[step].on_host);
    let calls = tables.processes[facts.worker.process].calls.iter();
    let in_step = calls
        .filter(|call| !call.is_nested && (on_host.start..on_host.end).contains(&call.time.start));
    in_step.filter(|call| tables.call_type_of(call).setup == Some(SetupCall::ModuleLoad)).count()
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
        1 of 10 steps takes 16.0 ms, where the median is 1.0 ms. That adds 15.0 ms.
        In step 5, the GPU waits 15.0 ms more while the host launches nothing. Which code the host runs then was not recorded.
        The worst instance lasts 16.0 ms.
        Record with `gpufetto record`, which samples Python's stacks by default. Other code needs NVTX or ROCTx ranges around it.
        ");
    }
}
