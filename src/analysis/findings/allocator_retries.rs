//! An allocator found no room, gave its cache back to the driver, and tried again.
//!
//! Giving memory back waits for the GPU, which loses nothing while it is busy. So the cost is only
//! the time in which no kernel ran. Filling the cache again costs more, which is found as
//! `allocation`. That finding is the symptom of this one, and so becomes part of its evidence.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, at_line, paragraph, share_of_step};
use super::common::rule::{Check, Rule};
use crate::analysis::memory::retries::Retries;
use crate::analysis::memory::usage::MemoryUsage;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::waste::Waste;
use crate::text::{self, nanos, size};
use crate::trace::activity::Nanos;

pub const RULE: Rule = Rule {
    kind: "allocator_retries",
    meaning: "The GPU waited while an allocator \
              [emptied its cache and tried again](memory.md#findings).",
    check: Check::Job(check),
};

/// Retries also warn that memory is nearly out, so they count from a smaller share than others do.
const MIN_SHARE: f64 = 0.01;

const ADVICE: &str = "Leave more memory free, with a smaller batch or fewer different shapes. In \
                      PyTorch, try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let share_of = |retries: &Retries| share_of_step(retries.idle_ns, retries.run_ns);
    let costly = Vec::from_iter(facts.memory.iter().filter_map(|usage| {
        Some((usage, usage.retries.as_ref().filter(|it| share_of(it) >= MIN_SHARE)?))
    }));
    let costliest =
        costly.iter().max_by(|one, other| share_of(one.1).total_cmp(&share_of(other.1)));
    let Some(&(usage, retries)) = costliest else { return };
    let is_symptom = |it: &Finding| it.kind == Waste::Allocation.name();
    let symptom = findings.iter().position(is_symptom).map(|index| findings.remove(index));
    let summary = format!(
        "The GPU waits {} of {} while the allocator empties its cache and tries again.",
        nanos(retries.idle_ns),
        nanos(retries.run_ns)
    );
    let instances = format!(
        "That happens {}, and holds the host up for {}. The longest retry is for {}{}.",
        text::count(retries.count as f64, "time", "times"),
        nanos(retries.host_ns),
        size(retries.requested_bytes),
        at_line(retries.source.as_ref())
    );
    let in_all =
        symptom.as_ref().map(|it| format!("Retries are part of a wider cost. {}", it.summary));
    let [cost_ns, step_ns] =
        [retries.idle_ns, retries.run_ns].map(|time| time / retries.steps.max(1) as Nanos);
    let mut finding = Finding {
        kind: RULE.kind,
        summary,
        evidence: paragraph([instances, reserve_sentence(usage), in_all.unwrap_or_default()]),
        advice: ADVICE,
        source: retries.source.clone(),
        phase: None,
        cost_ns,
        step_ns,
        share: share_of(retries).max(symptom.map_or(0.0, |symptom| symptom.share)),
        is_estimate: false,
        span: TimeSpan::new(retries.longest),
        worker: usage.worker,
    };
    finding.name_worker(costly.len(), facts.memory.len());
    let place = findings.iter().position(|other| other.share < finding.share);
    findings.insert(place.unwrap_or(findings.len()), finding);
}

fn reserve_sentence(usage: &MemoryUsage) -> String {
    let Some(reserved) = usage.reserved_bytes else { return String::new() };
    format!(
        "At its peak, PyTorch has {} allocated of {} reserved.",
        size(usage.peak_bytes),
        size(reserved)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    /// Returns a job whose retries take 500 µs, after it has launched a kernel of `kernel_micros`.
    fn retrying(kernel_micros: u64) -> TestJob {
        TestJob::with_steps(0, |job| {
            job.at_line(12, "forward");
            job.launch("matmul", kernel_micros);
            let block = job.allocate_after_retry(6000, 500);
            job.launch("softmax", 2000);
            job.synchronize();
            job.free(block);
        })
    }

    #[test]
    fn retries_cost_the_time_in_which_the_gpu_waits() {
        insta::assert_snapshot!(describe_finding(&RULE, [retrying(100)]), @r"
        The GPU waits 4.0 ms of 25.1 ms while the allocator empties its cache and tries again.
        That happens 10 times, and holds the host up for 5.0 ms. The longest retry is for 5.9 GiB at model.py:12 (forward). At its peak, PyTorch has 5.9 GiB allocated of 5.9 GiB reserved. Retries are part of a wider cost. The GPU waits 406.0 µs of each 2.5 ms step for memory to be allocated and freed.
        The worst instance lasts 500.0 µs.
        Leave more memory free, with a smaller batch or fewer different shapes. In PyTorch, try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.
        ");
    }

    #[test]
    fn retries_behind_a_busy_gpu_are_no_finding() {
        assert!(!kinds([retrying(1000)]).contains(&RULE.kind));
    }
}
