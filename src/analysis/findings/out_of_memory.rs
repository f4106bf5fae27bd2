//! An allocation failed.
//!
//! The cause is named only where the figures at that moment show it. Otherwise the memory was
//! simply taken, and the holders say by whom.

use super::common::facts::JobFacts;
use super::common::finding::{Finding, UNCERTAIN_MEMORY, at_line, paragraph};
use super::common::rule::{Check, Rule};
use crate::analysis::memory::failure::LastFailure;
use crate::analysis::memory::holders::HeldByLine;
use crate::analysis::memory::usage::MemoryUsage;
use crate::analysis::statistics::saturating_sum;
use crate::analysis::time_span::TimeSpan;
use crate::text::{nanos, size};
use crate::trace::activity::Interval;

pub const RULE: Rule = Rule {
    kind: "out_of_memory",
    meaning: "An allocation failed. The evidence says [who held the memory](memory.md#findings), \
              and what was to blame. This comes first.",
    check: Check::Job(check),
};

/// A segment of PyTorch's is up to this much larger than the block that it is for.
const ROUNDING: u64 = 32 << 20;
/// A context, with the code of the usual libraries, stays below this.
const LARGEST_CONTEXT: u64 = 2 << 30;
/// Every cache has some unused pieces. They are to blame only if they are this share of it.
const FRAGMENTED_SHARE: f64 = 0.05;
const NAMED_HOLDERS: usize = 3;

const DIED_TOO_SOON: &str = "The process died before it could record who held the memory then.";
const FULL_ADVICE: &str = "Keep less at once: a smaller batch, activation checkpointing or a lower \
                           precision. The largest holders show where that pays.";
const GROWTH_ADVICE: &str = "Stop the growth that the next finding describes.";
const SIZE_ADVICE: &str = "Check the shapes that this size follows from.";
const FRAGMENTATION_ADVICE: &str = "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and use \
                                    fewer different shapes.";
const LIMIT_ADVICE: &str = "Look for a limit on this process, such as \
                            torch.cuda.set_per_process_memory_fraction.";
const SHARING_ADVICE: &str = "Look for other processes on this GPU. If they are ranks of this job, \
                              choose each rank's GPU before it first uses one.";

fn check(facts: &JobFacts<'_>, findings: &mut Vec<Finding>) {
    let Some(usage) = MemoryUsage::most_pressing(facts.memory) else { return };
    let Some(failure) = &usage.failure else { return };
    let request = failure.failure.requested_bytes.map_or("more".to_owned(), size);
    let step = failure.step.map(|step| format!(" in step {step}")).unwrap_or_default();
    let summary = format!(
        "GPU {} ran out of memory{step}, when {request} was asked for{}.",
        usage.worker.gpu,
        at_line(failure.source.as_ref())
    );
    let grows = findings.first().is_some_and(|first| first.kind == super::memory_growth::RULE.kind);
    let (cause, advice) = cause(failure, usage.capacity_bytes)
        .unwrap_or((String::new(), if grows { GROWTH_ADVICE } else { FULL_ADVICE }));
    let aftermath = match (failure.count, failure.went_on) {
        (1, false) => String::new(),
        (1, true) => "The program went on after it.".to_owned(),
        (count, false) => format!("It is the last of {count} failures."),
        (count, true) => format!("It is the last of {count} failures, and the program went on."),
    };
    let doubt = if failure.is_uncertain { UNCERTAIN_MEMORY } else { "" };
    let state = state(failure, usage.capacity_bytes);
    let mut finding = Finding {
        kind: RULE.kind,
        summary,
        evidence: paragraph([cause, state, holders(failure), aftermath, doubt.to_owned()]),
        advice,
        source: failure.source.clone(),
        phase: None,
        cost_ns: 0,
        step_ns: 0,
        share: 1.0,
        is_estimate: false,
        span: TimeSpan::new(Interval::new(failure.time, failure.time)),
        worker: usage.worker,
    };
    let affected = facts.memory.iter().filter(|usage| usage.failure.is_some()).count();
    finding.name_worker(affected, facts.memory.len());
    findings.insert(0, finding);
}

/// Returns what the process held from the driver, as far as that is known.
fn held_by_process(failure: &LastFailure) -> u64 {
    let direct = failure.lines.iter().filter(|line| !line.is_pytorch).map(|line| line.bytes);
    saturating_sum(direct.chain(failure.cache.map(|cache| cache.reserved)))
}

/// Returns what was in use on the GPU beyond that, unless some of the process's own may be missing.
fn held_elsewhere(failure: &LastFailure, capacity: Option<u64>) -> Option<u64> {
    if failure.is_uncertain || !failure.has_own_lines() {
        return None;
    }
    let used = capacity?.saturating_sub(failure.failure.free_bytes?);
    Some(used.saturating_sub(held_by_process(failure)))
}

/// Returns a sentence and advice if something other than the process's own blocks is to blame.
fn cause(failure: &LastFailure, capacity: Option<u64>) -> Option<(String, &'static str)> {
    let requested = failure.failure.requested_bytes?;
    let free = failure.failure.free_bytes.unwrap_or(0);
    let cache = failure.cache.unwrap_or_default();
    let unused = cache.unused();
    let elsewhere = held_elsewhere(failure, capacity).unwrap_or(0);
    let would_suffice = |bytes: u64| bytes.saturating_add(free) >= requested;
    let sharers = failure.processes.filter(|&count| count > 1);
    let (sentence, advice) = if capacity.is_some_and(|capacity| requested > capacity) {
        ("That is more than the whole GPU has.".to_owned(), SIZE_ADVICE)
    } else if free >= requested.saturating_add(ROUNDING) {
        ("The GPU itself had room, so something else refused it.".to_owned(), LIMIT_ADVICE)
    } else if elsewhere > LARGEST_CONTEXT && would_suffice(elsewhere - LARGEST_CONTEXT) {
        let sentence = match sharers {
            Some(count) => format!("Another process is to blame: {count} processes share the GPU."),
            None => "More is held outside the recorded allocations than a context takes, so \
                     another process may be to blame."
                .to_owned(),
        };
        (sentence, SHARING_ADVICE)
    } else if unused as f64 > FRAGMENTED_SHARE * cache.reserved as f64 && would_suffice(unused) {
        let sentence = "Fragmentation is to blame: enough memory was unused, but PyTorch's cache \
                        had it in pieces that this request could not take.";
        (sentence.to_owned(), FRAGMENTATION_ADVICE)
    } else {
        return None;
    };
    Some((sentence, advice))
}

/// Returns the sentences that divide up the GPU's memory.
fn state(failure: &LastFailure, capacity: Option<u64>) -> String {
    let free = match (failure.failure.free_bytes, capacity) {
        (Some(free), Some(capacity)) => {
            format!("Of the GPU's {}, {} was free.", size(capacity), size(free))
        }
        (Some(free), None) => format!("The GPU had {} free.", size(free)),
        (None, _) => String::new(),
    };
    let own = match failure.cache {
        Some(cache) => format!(
            "PyTorch had {} allocated, and {} reserved but unused.",
            size(cache.allocated),
            size(cache.unused())
        ),
        None if failure.has_own_lines() => {
            format!("The process had {} allocated.", size(held_by_process(failure)))
        }
        None => String::new(),
    };
    let elsewhere = held_elsewhere(failure, capacity).filter(|&bytes| bytes > 0);
    let elsewhere =
        elsewhere.map(|bytes| format!("The context and anything unrecorded had {}.", size(bytes)));
    paragraph([free, own, elsewhere.unwrap_or_default()])
}

fn holders(failure: &LastFailure) -> String {
    let words = |line: &HeldByLine| format!("{} from {}", size(line.bytes), line.in_words());
    let largest = Vec::from_iter(failure.lines.iter().take(NAMED_HOLDERS).map(words)).join("; ");
    let age = failure.lines_time.map(|time| failure.time - time);
    match (age, largest.is_empty()) {
        (Some(0), true) => String::new(),
        (Some(0), false) => format!("The most was held in {largest}."),
        (Some(age), false) => {
            format!("{DIED_TOO_SOON} {} earlier, the most was held in {largest}.", nanos(age))
        }
        _ => DIED_TOO_SOON.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    /// Returns a job that has 70 GiB allocated, and is about to ask for more.
    fn nearly_full() -> TestJob {
        let mut job = TestJob::new(0);
        job.at_line(3, "build");
        job.allocate(20 << 10);
        let mut job = job.steps(|job| job.launch("matmul", 1000));
        job.at_line(12, "forward");
        job.allocate(50 << 10);
        job.host(40_000);
        job.at_line(20, "loss");
        job
    }

    #[test]
    fn a_full_gpu_gets_its_largest_holders() {
        let mut job = nearly_full();
        job.fail_to_allocate(16 << 10);
        insta::assert_snapshot!(describe_finding(&RULE, [job]), @r"
        GPU 0 ran out of memory, when 16.0 GiB was asked for at model.py:20 (loss).
        Of the GPU's 80.0 GiB, 9.5 GiB was free. PyTorch had 70.0 GiB allocated, and 0 B reserved but unused. The context and anything unrecorded had 500.0 MiB. The most was held in 50.0 GiB from model.py:12 (forward); 20.0 GiB from model.py:3 (build).
        The worst instance lasts 0 ns.
        Keep less at once: a smaller batch, activation checkpointing or a lower precision. The largest holders show where that pays.
        ");
    }

    #[test]
    fn holders_from_before_an_abort_are_given_with_their_age() {
        let mut job = nearly_full();
        job.fail_and_abort(16 << 10);
        insta::assert_snapshot!(describe_finding(&RULE, [job]), @r"
        GPU 0 ran out of memory, when 16.0 GiB was asked for at model.py:20 (loss).
        Of the GPU's 80.0 GiB, 9.5 GiB was free. PyTorch had 70.0 GiB allocated, and 0 B reserved but unused. The process died before it could record who held the memory then. 40.0 ms earlier, the most was held in 50.0 GiB from model.py:12 (forward); 20.0 GiB from model.py:3 (build).
        The worst instance lasts 0 ns.
        Keep less at once: a smaller batch, activation checkpointing or a lower precision. The largest holders show where that pays.
        ");
    }
}
