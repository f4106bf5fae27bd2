//! The GPU computes, but at a clock that its temperature or its hardware has lowered, or that its
//! power limit has lowered unusually far. A well tuned job is at that limit, and is healthy.
//!
//! The cost is an upper bound. It assumes that every kernel's length follows the clock, while a
//! kernel that is bound by memory hardly slows down.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, part_of_step, share_of_step};
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::{is_significant, quantile};
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::counters::{CounterMeans, Throttling};
use crate::trace::activity::GpuCounter;

pub const RULE: Rule = Rule {
    kind: "throttled",
    meaning: "The GPU did compute, but [at a lowered clock](counters.md#in-the-report). Its power \
              limit counts only if the clock is unusually low.",
    check: Check::Job(check),
};

/// At the power limit, a clock is unusually low under these shares of the GPU's own full clock, and
/// of the clock of the other GPUs.
const MIN_SHARE_OF_FULL_CLOCK: f64 = 0.6;
const MIN_SHARE_OF_OTHERS_CLOCK: f64 = 0.85;
/// A GPU that draws a smaller share of the throttled one's power has less to do, and proves nothing.
const MIN_SHARE_OF_POWER: f64 = 0.9;
/// In a larger job, a GPU is compared with a sample of this many.
const MAX_COMPARED: usize = 256;

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let found =
        Vec::from_iter(facts.counters.iter().filter_map(|own| finding(own, facts.counters)));
    let affected = found.len();
    let Some(mut worst) = found.into_iter().rev().max_by_key(|finding| finding.cost_ns) else {
        return;
    };
    worst.name_worker(affected, facts.counters.len());
    findings.insert(findings.partition_point(|other| other.share >= worst.share), worst);
}

fn finding(counters: &CounterMeans, all: &[CounterMeans]) -> Option<Finding> {
    let &Throttling { reason, percent, full_hertz, cost_ns, step_ns, has_steps, worst } =
        counters.throttling.as_ref()?;
    let hertz = *counters.means.get(&GpuCounter::Clock)?;
    let others_hertz = clock_of_others(counters, all).map(|others| others.min(full_hertz));
    let is_unusually_low = hertz < MIN_SHARE_OF_FULL_CLOCK * full_hertz
        || others_hertz.is_some_and(|others| hertz < MIN_SHARE_OF_OTHERS_CLOCK * others);
    if reason == GpuCounter::ThrottledByPower
        && !(is_unusually_low && is_significant(cost_ns, step_ns))
    {
        return None;
    }

    let [mean_mhz, full_mhz] = [hertz, full_hertz].map(|hertz| hertz / 1e6);
    let mut evidence = format!("Its mean clock is {mean_mhz:.0} MHz, of {full_mhz:.0} MHz.");
    if let Some(others) = others_hertz {
        evidence += &format!(" Other GPUs that work as hard have {:.0} MHz.", others / 1e6);
    }
    if let Some(watts) = counters.means.get(&GpuCounter::Power) {
        evidence += &format!(" It draws {watts:.0} W.");
    }
    if let Some(celsius) = counters.means.get(&GpuCounter::Temperature) {
        evidence += &format!(" It is at {celsius:.0} °C.");
    }
    let (cause, advice) = cause_and_advice(reason);
    let cost = part_of_step(cost_ns, step_ns, has_steps);
    Some(Finding {
        kind: RULE.kind,
        summary: format!(
            "The GPU is throttled by {cause} {percent:.0}% of the time, which costs up to {cost}."
        ),
        evidence,
        advice,
        source: None,
        phase: None,
        share: share_of_step(cost_ns, step_ns),
        cost_ns,
        step_ns,
        is_estimate: false,
        span: TimeSpan::new(worst),
        worker: counters.worker,
    })
}

/// Returns the median clock of the other GPUs that are throttled too, or draw about as much power.
fn clock_of_others(own: &CounterMeans, all: &[CounterMeans]) -> Option<f64> {
    let power = |counters: &CounterMeans| counters.means.get(&GpuCounter::Power).copied();
    let works_as_hard = |other: &&CounterMeans| {
        let watts = power(other).zip(power(own));
        other.throttling.is_some()
            || watts.is_some_and(|(other, own)| other >= MIN_SHARE_OF_POWER * own)
    };
    let sample = all.iter().step_by(all.len().div_ceil(MAX_COMPARED));
    let others = sample.filter(|other| other.worker.gpu != own.worker.gpu).filter(works_as_hard);
    let clocks = others.filter_map(|other| Some(*other.means.get(&GpuCounter::Clock)? as u64));
    match quantile(clocks, 0.5) {
        0 => None,
        hertz => Some(hertz as f64),
    }
}

fn cause_and_advice(reason: GpuCounter) -> (&'static str, &'static str) {
    match reason {
        GpuCounter::ThrottledByPower => (
            "its power limit",
            "Check that the limit is at its default (`nvidia-smi -q -d POWER`). Dense matrix \
             products reach even that, and then only less work or a narrower type helps.",
        ),
        GpuCounter::ThrottledByHeat => (
            "its temperature",
            "Have its cooling checked. In a job of many GPUs, all the others wait for this one.",
        ),
        _ => ("a signal from its hardware", "Have its power supply and its cooling checked."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn a_hot_gpu_is_found() {
        let jobs = [TestJob::with_steps(0, |job| {
            let is_hot = job.step >= 5;
            job.sample(GpuCounter::Clock, if is_hot { 1e9 } else { 2e9 });
            job.sample(GpuCounter::ThrottledByHeat, if is_hot { 100.0 } else { 0.0 });
            job.launch("gemm", 1000);
            job.synchronize();
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU is throttled by its temperature 50% of the time, which costs up to 250.0 µs of each 1.0 ms step.
        Its mean clock is 1500 MHz, of 2000 MHz.
        The worst instance lasts 1.0 ms.
        Have its cooling checked. In a job of many GPUs, all the others wait for this one.
        ");
    }

    fn at_power_limit(rank: u32, hertz: f64) -> TestJob {
        let mut job = TestJob::new(rank);
        job.sample(GpuCounter::Clock, 2e9);
        job.steps(|job| {
            job.sample(GpuCounter::Clock, hertz);
            job.sample(GpuCounter::ThrottledByPower, 100.0);
            job.launch("gemm", 1000);
            job.synchronize();
        })
    }

    #[test]
    fn at_the_power_limit_only_the_gpu_that_is_slower_than_the_others_is_found() {
        let jobs = [at_power_limit(0, 1.6e9), at_power_limit(1, 1.3e9), at_power_limit(2, 1.6e9)];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU is throttled by its power limit 100% of the time, which costs up to 350.0 µs of each 1.0 ms step.
        Its mean clock is 1300 MHz, of 2000 MHz. Other GPUs that work as hard have 1600 MHz. This is rank 1, GPU 1. It is found on 1 of 3 processes or GPUs.
        The worst instance lasts 1.0 ms.
        Check that the limit is at its default (`nvidia-smi -q -d POWER`). Dense matrix products reach even that, and then only less work or a narrower type helps.
        ");
    }

    #[test]
    fn a_power_limit_that_halves_the_clock_is_found() {
        let words = describe_finding(&RULE, [at_power_limit(0, 1e9)]);
        assert!(words.contains("1000 MHz, of 2000 MHz"), "{words}");
    }
}
