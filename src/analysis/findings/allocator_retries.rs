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
