//! The host blocks until the GPU has caught up, and the GPU then waits for the host.
//!
//! The cost is not the time for which the host is blocked, since the GPU is busy then. It is the
//! idle time afterwards, which the host's lead would otherwise have hidden.

use std::collections::{BTreeMap, BTreeSet};

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::syncs::SyncPurpose;
use crate::analysis::timeline::waste::{MIN_STALL, Waste};
use crate::text;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host blocked on the GPU, so the GPU's queue ran empty afterwards. A call \
              that blocked for 10 ms is blamed for up to about 10 ms of the idle time that follows.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Synchronization,
    reason: "after synchronizations that drain it",
    advice: "Wait only where the host needs a result, and launch the next work before that.",
};

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let facts = wasted.facts;
    let (mut count, mut time) = (0.0, 0.0);
    let mut suspects_purposes = BTreeMap::<SyncPurpose, f64>::new();
    let mut suspects_gpus = BTreeSet::new();
    for sync in &facts.worker.syncs {
        if !sync.holds_launches {
            continue;
        }
        // A wait belongs where the work that it waits for does, and so counts by the GPU's time.
        facts.worker.steps.split_by_phase(sync.time, |phase, _, part| {
            if phase == facts.phase {
                count += f64::from(u8::from(part.end == sync.time.end));
                time += part.duration() as f64;
                if wasted.blames(sync.call, sync.stack) {
                    *suspects_purposes.entry(sync.purpose).or_default() += part.duration() as f64;
                    suspects_gpus.extend(sync.gpu);
                }
            }
        });
    }
    let purpose = suspects_purposes.into_iter().max_by(|(_, one), (_, other)| one.total_cmp(other));
    let purpose = purpose.map_or(SyncPurpose::Wait, |(purpose, _)| purpose);
    let mut blocked = format!(
        "The host is blocked for {} in {}{}, and the GPU's queue runs dry.",
        text::duration(facts.per_step(time)),
        text::count(facts.per_step(count), "call", "calls"),
        facts.a_step()
    );
    if count == 0.0 {
        blocked.clear();
    }
    let (reason, line) = match purpose {
        SyncPurpose::Wait => ("", wasted.line_sentence()),
        SyncPurpose::Read => ("It waits there for a copy from the GPU.", wasted.line_sentence()),
        SyncPurpose::Upload => ("It waits there for a copy to the GPU.", wasted.line_sentence()),
        SyncPurpose::ReadByHelper => (
            "Another thread makes that copy, while the launching thread makes no call.",
            wasted.sentence_on_line(|share, place| {
                format!("{share} of it follows calls from {place}.")
            }),
        ),
    };
    let mut stall = String::new();
    if wasted.longest() >= MIN_STALL {
        let longest = text::nanos(wasted.longest());
        stall = format!(
            "The host then launches nothing for up to {longest}, which queued work would hide."
        );
    }
    let mut other_gpu = String::new();
    if !suspects_gpus.is_empty() && !suspects_gpus.contains(&facts.worker.id.gpu) {
        let gpus = Vec::from_iter(suspects_gpus.iter().map(|gpu| format!("GPU {gpu}")));
        other_gpu = format!("That call waits for {}, and not for this GPU.", text::list(&gpus));
    }
    let evidence = [blocked, wasted.suspect_sentence(), other_gpu, reason.to_owned(), line, stall];
    Some(Finding { advice: advice(purpose, wasted), ..wasted.finding(evidence) })
}

fn advice(purpose: SyncPurpose, wasted: &WastedTime<'_, '_>) -> &'static str {
    use SyncPurpose::*;
    match (purpose, wasted.framework()) {
        (Read | Wait, _) if wasted.facts.worker.steps.is_serving => {
            "Launch the next step before reading the tokens of this one, as a server's overlapped \
             or asynchronous scheduling does."
        }
        (Wait, _) => WORDS.advice,
        (Read | ReadByHelper, Framework::PyTorch) => {
            "Keep values on the GPU, or read them less often: look for .item(), .cpu(), print and \
             `if` on a tensor."
        }
        (Read | ReadByHelper, Framework::Jax) => {
            "Return such values from the jitted step, and read them less often: look for float(), \
             numpy.asarray and print on an array."
        }
        (Read | ReadByHelper, Framework::Other) => {
            "Keep values on the GPU, read them less often, or copy them asynchronously into pinned \
             memory."
        }
        (Upload, Framework::PyTorch) => {
            "Keep that tensor on the GPU, or pin it and copy it with non_blocking=True."
        }
        (Upload, _) => "Keep that data on the GPU, or copy it asynchronously from pinned memory.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, findings};

    #[test]
    fn the_blocking_call_is_named() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.launch("gemm", 2000);
            job.range("aten::item", TestJob::synchronize);
            job.host(600);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 603.0 µs of each 2.6 ms step after synchronizations that drain it.
        The host is blocked for 2.0 ms in 1 call a step, and the GPU's queue runs dry. 100.0% of it is due to cudaStreamSynchronize in step > aten::item.
        The worst instance lasts 600.0 µs.
        Wait only where the host needs a result, and launch the next work before that.
        ");
    }

    #[test]
    fn a_wait_among_tiny_kernels_costs_what_it_would_untraced() {
        // Untraced, a launch takes 6 µs. A step then takes 34 µs with the wait, and 24 µs without
        // it. Traced, the host is so slow that the wait blocks for only 6 µs.
        let step = |job: &mut TestJob| {
            job.launch_slowly("stencil", 9, 8);
            job.launch_slowly("boundary", 9, 4);
            job.synchronize();
            job.host(4);
            job.launch_slowly("source", 9, 12);
        };
        let found = findings([(0..30).fold(TestJob::new(0), |job, _| job.steps(step))]);
        let costs = Vec::from_iter(found.iter().map(|it| (it.kind, (it.cost_ns + 50) / 100 * 100)));
        assert_eq!(costs, [("synchronization", 10_000), ("tracer", 3000)]);
    }

    #[test]
    fn a_wait_that_returns_at_once_is_not_blamed_for_the_lead_that_tracing_took() {
        let found = findings([TestJob::with_steps(0, |job| {
            (0..100).for_each(|_| job.launch_slowly("gemm", 9, 10));
            job.call("cudaEventSynchronize", 1);
            for _ in 0..50 {
                job.host(20);
                job.launch("add", 2);
            }
        })]);
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.kind)), ["launch_bound", "tracer"]);
    }
}
