//! Each step keeps some memory for good, so the GPU will be full.
//!
//! The `source` is the line that allocated the memory. Some other line holds on to it, which a
//! trace does not show.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, UNCERTAIN_MEMORY, paragraph};
use super::common::rule::{Check, Rule};
use crate::analysis::memory::growth::{Growth, Keeper};
use crate::analysis::memory::usage::{Measure, MemoryUsage};
use crate::analysis::time_span::TimeSpan;
use crate::text::{self, size};
use crate::trace::activity::memory::Origin;

pub const RULE: Rule = Rule {
    kind: "memory_growth",
    meaning: "Each step [kept more memory](memory.md#findings), up to the end of the recording.",
    check: Check::Job(check),
};

/// Growth counts only if this much was kept in all.
const MIN_KEPT: u64 = 4 << 20;
/// It must also fill the GPU within this many steps, or one of `USUAL_CAPACITY` if the size of the
/// GPU is not known.
const MAX_STEPS: u64 = 1_000_000;
const USUAL_CAPACITY: u64 = 80 << 30;
/// Growth that fills the GPU within this many steps matters more than any lost time.
const URGENT_STEPS: u64 = 10_000;

const PYTORCH_ADVICE: &str = "Find what holds on to those tensors, such as a list of outputs or a \
                              running loss. Keep a number or a copy on the CPU instead.";
const ADVICE: &str = "Free that memory in each step, or allocate it once and reuse it.";
const RECORD_ADVICE: &str = "Record the job with gpufetto's default settings, to see which line \
                             allocates it.";

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let growing = Vec::from_iter(facts.memory.iter().filter_map(|usage| {
        let growth = usage.growth.as_ref()?;
        let room =
            usage.capacity_bytes.unwrap_or(USUAL_CAPACITY).saturating_sub(usage.last_used_bytes);
        let steps_left = room / growth.bytes_per_step;
        let is_large = growth.floors[1] - growth.floors[0] >= MIN_KEPT && steps_left <= MAX_STEPS;
        if is_large { Some((steps_left, usage, growth)) } else { None }
    }));
    let Some(&(steps_left, usage, growth)) = growing.iter().min_by_key(|(steps, ..)| steps) else {
        return;
    };
    let has_died = usage.failure.as_ref().is_some_and(|failure| !failure.went_on);
    let is_room_known = usage.capacity_bytes.is_some() && !usage.is_since_start;
    let outlook = if is_room_known && !has_died {
        let steps = text::count(steps_left as f64, "more step", "more steps");
        format!(", so the GPU will be full after about {steps} at this rate")
    } else {
        String::new()
    };
    let doubt = if usage.is_uncertain { UNCERTAIN_MEMORY } else { "" };
    let keeper = growth.keeper.as_ref();
    let mut finding = Finding {
        kind: RULE.kind,
        summary: format!("Each step keeps {} more memory{outlook}.", size(growth.bytes_per_step)),
        evidence: paragraph([
            keeper.map(keeper_sentence).unwrap_or_default(),
            rise_sentence(usage, growth),
            doubt.to_owned(),
        ]),
        advice: match keeper {
            Some(keeper) if keeper.origin.is_pytorch() => PYTORCH_ADVICE,
            Some(_) => ADVICE,
            None => RECORD_ADVICE,
        },
        source: keeper.map(|keeper| keeper.source.clone()),
        phase: None,
        cost_ns: 0,
        step_ns: 0,
        share: 0.0,
        is_estimate: false,
        span: TimeSpan::new(growth.time),
        worker: usage.worker,
    };
    finding.name_worker(growing.len(), facts.memory.len());
    findings.insert(if steps_left <= URGENT_STEPS { 0 } else { findings.len() }, finding);
}

fn keeper_sentence(keeper: &Keeper) -> String {
    let library = match &keeper.origin {
        Origin::Driver(Some(library)) => format!(" by {}", text::name(library)),
        _ => String::new(),
    };
    let caller = keeper.caller.as_ref().map(|caller| format!(", under {}", caller.in_words()));
    format!(
        "{} of it is allocated{library} at {}{}.",
        text::percent(keeper.share, 1.0),
        keeper.source.in_words(),
        caller.unwrap_or_default()
    )
}

fn rise_sentence(usage: &MemoryUsage, growth: &Growth) -> String {
    let subject = match usage.measure {
        Measure::Pytorch if growth.is_beside_pytorch => "that is allocated beside PyTorch",
        Measure::Pytorch => "that PyTorch has allocated",
        Measure::Driver => "that the recorded allocations hold",
        Measure::Gpu => "that is in use on the GPU",
    };
    let [first, last] = growth.floors.map(size);
    format!("The least {subject} rises from {first} to {last} over {} steps.", growth.steps)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    /// Returns a job that keeps its output in the first `steps` steps.
    fn keeping_outputs(steps: u32) -> TestJob {
        TestJob::with_steps(0, |job| {
            job.at_stack(&[("train.py", 30, "train"), ("model.py", 12, "forward")]);
            let activations = job.allocate(2000);
            job.at_stack(&[("train.py", 30, "train"), ("model.py", 14, "forward")]);
            let output = job.allocate(500);
            job.launch("matmul", 1000);
            job.synchronize();
            job.free(activations);
            if job.step >= steps {
                job.free(output);
            }
        })
    }

    #[test]
    fn kept_outputs_get_their_line_and_the_steps_that_are_left() {
        insta::assert_snapshot!(describe_finding(&RULE, [keeping_outputs(u32::MAX)]), @r"
        Each step keeps 500.0 MiB more memory, so the GPU will be full after about 151 more steps at this rate.
        100.0% of it is allocated at model.py:14 (forward), under train.py:30 (train). The least that PyTorch has allocated rises from 500.0 MiB to 3.9 GiB over 7 steps.
        The worst instance lasts 8.1 ms.
        Find what holds on to those tensors, such as a list of outputs or a running loss. Keep a number or a copy on the CPU instead.
        ");
    }

    #[test]
    fn growth_that_has_stopped_is_no_finding() {
        assert!(!kinds([keeping_outputs(5)]).contains(&RULE.kind));
    }
}
