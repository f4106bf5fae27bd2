//! The GPU computes, but at a clock that its power limit or its temperature has lowered.
//!
//! The cost is an upper bound. It assumes that every kernel's length follows the clock, while a
//! kernel that is bound by memory hardly slows down.

use super::common::facts::WorkerFacts;
use super::common::finding::{Finding, part_of_step};
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::is_significant;
use crate::analysis::time_span::TimeSpan;
use crate::trace::activity::{GpuCounter, Nanos};

pub const RULE: Rule = Rule {
    kind: "throttled",
    meaning: "The GPU did compute, but [at a lowered clock](counters.md#in-the-report).",
    check: Check::Worker(check),
};

/// The GPU must be throttled for at least this much of the steps' time.
const MIN_THROTTLED_PERCENT: f64 = 10.0;

fn check(facts: &WorkerFacts<'_, '_>) -> Option<Finding> {
    let (tables, worker, counters) = (facts.view.tables, facts.worker, facts.counters?);
    let (reason, share) = counters.main_throttle()?;
    if share < MIN_THROTTLED_PERCENT {
        return None;
    }
    let gpu = tables.gpus.get(&worker.id.gpu)?;
    let (throttled, clock) = (gpu.counters.get(&reason)?, gpu.counters.get(&GpuCounter::Clock)?);
    let full_clock =
        clock.0.iter().map(|&(_, hertz)| hertz).fold(gpu.rated_hertz.unwrap_or(0.0), f64::max);
    let (mut total_loss, mut worst): (Nanos, _) = (0, (0, worker.steps.span()));
    for kernel in facts.counted_works().filter(|work| tables.is_kernel(work)) {
        if throttled.value_at(kernel.time.start).is_some_and(|percent| percent > 0.0)
            && let Some(hertz) = clock.value_at(kernel.time.start)
        {
            let loss = (kernel.time.duration() as f64 * (1.0 - hertz / full_clock)) as Nanos;
            total_loss = total_loss.saturating_add(loss);
            worst = worst.max((loss, kernel.time));
        }
    }
    let cost_ns = (total_loss / worker.steps.counted().count() as Nanos).min(facts.step_ns);
    // A healthy GPU touches its power limit whenever it is busy, so that must also cost something.
    if reason == GpuCounter::ThrottledByPower && !is_significant(cost_ns, facts.step_ns) {
        return None;
    }

    let [mean_mhz, full_mhz] =
        [*counters.means.get(&GpuCounter::Clock)?, full_clock].map(|hertz| hertz / 1e6);
    let mut evidence = format!("Its mean clock is {mean_mhz:.0} MHz, of {full_mhz:.0} MHz.");
    if let Some(watts) = counters.means.get(&GpuCounter::Power) {
        evidence += &format!(" It draws {watts:.0} W.");
    }
    if let Some(celsius) = counters.means.get(&GpuCounter::Temperature) {
        evidence += &format!(" It is at {celsius:.0} °C.");
    }
    let (cause, advice) = cause_and_advice(reason);
    let cost = part_of_step(cost_ns, facts.step_ns, facts.has_steps());
    Some(Finding {
        kind: RULE.kind,
        summary: format!(
            "The GPU is throttled by {cause} {share:.0}% of the time, which costs up to {cost}."
        ),
        evidence,
        advice,
        source: None,
        cost_ns,
        step_ns: facts.step_ns,
        span: TimeSpan::new(worst.1),
        worker: worker.id,
    })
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
}
