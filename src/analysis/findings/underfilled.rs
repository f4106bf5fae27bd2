//! A long kernel has fewer blocks than the GPU has multiprocessors, and nothing runs beside it, so
//! most of the GPU has no work.
//!
//! The saving is an upper bound. It assumes that the work could be spread evenly over all of them.

use super::common::finding::Finding;
use super::common::phase_kernels::{MIN_SHARE_OF_COMMON_FAULT, PhaseKernels};
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::kernel_classes::{Hint, KernelClass};
use crate::text;
use crate::trace::activity::Nanos;

pub const RULE: Rule = Rule {
    kind: "underfilled",
    meaning: "Long kernels have too few blocks to fill the GPU, and nothing runs beside them.",
    check: Check::Kernels(check),
};

/// A shorter kernel has too little work to be worth dividing.
const MIN_LENGTH: Nanos = 50_000;

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let multiprocessors = kernels.gpu()?.multiprocessors?;
    let (mut blamed, mut saving, mut busy_until) = (Vec::new(), 0, 0);
    for (at, kernel) in kernels.all.iter().enumerate() {
        let (time, blocks) = (kernel.work.time, kernel.work.blocks);
        let next_start = kernels.all.get(at + 1).map_or(Nanos::MAX, |next| next.work.time.start);
        let alone = time.end.min(next_start).saturating_sub(time.start.max(busy_until));
        busy_until = busy_until.max(time.end);
        if (1..=multiprocessors / 2).contains(&blocks)
            && alone >= MIN_LENGTH
            && kernel.may_be_blamed()
            && kernel.class != KernelClass::Communication
            && kernel.hint != Some(Hint::Waits)
        {
            let unused = 1.0 - f64::from(blocks) / f64::from(multiprocessors);
            add_saturating(&mut saving, (alone as f64 * unused * kernel.weight as f64) as Nanos);
            blamed.push(at);
        }
    }
    let slow = kernels.blame_for(&blamed, saving, MIN_SHARE_OF_COMMON_FAULT)?;
    let summary =
        format!("Kernels with too few blocks to fill the GPU take {}.", slow.time_in_words());
    let blocks = text::count(slow.main_kernel()?.blocks.into(), "block", "blocks");
    let size = format!("It has {blocks}, for {multiprocessors} multiprocessors.");
    let advice = "Give each launch more work, as with a larger batch, or divide its work among \
                  more blocks. Independent launches can also run side by side on several streams.";
    Some(slow.finding(
        RULE.kind,
        summary,
        [slow.name_main_kernel(), size, slow.bound_saving()],
        advice,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    fn job(kernel: &str, blocks: u32) -> [TestJob; 1] {
        [TestJob::with_steps(0, |job| {
            job.at_line(20, "solve");
            job.launch_blocks(kernel, blocks, 400);
            job.launch_blocks("smooth", 4096, 600);
        })]
    }

    #[test]
    fn a_long_kernel_with_few_blocks_is_found() {
        insta::assert_snapshot!(describe_finding(&RULE, job("scan", 33)), @r"
        Kernels with too few blocks to fill the GPU take 400.0 µs of each 1.0 ms step.
        They come from model.py:20 (solve) (100.0%). The kernel with most of that time is `scan`. It has 33 blocks, for 132 multiprocessors. The saving is at most 300.0 µs a step.
        The worst instance lasts 400.0 µs.
        Give each launch more work, as with a larger batch, or divide its work among more blocks. Independent launches can also run side by side on several streams.
        ");
    }

    #[test]
    fn a_kernel_that_fills_the_gpu_or_only_waits_is_not() {
        assert!(kinds(job("scan", 132)).is_empty());
        assert!(kinds(job("wait_for_flag", 1)).is_empty());
        assert!(!kinds(job("ncclDevKernel_AllReduce", 8)).contains(&RULE.kind));
    }
}
