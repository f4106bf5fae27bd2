//! The GPU waits for large copies to or from host memory that is not pinned.
//!
//! The driver stages such a copy through a buffer of its own, which is slow and blocks the host.
//! Only NVIDIA's records say which memory is pageable. On other GPUs these are exposed copies.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "A copy of 128 KiB or more used pageable host memory, and no kernel ran beside \
              it. Only NVIDIA says which memory is pageable.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::PageableCopy,
    reason: "for copies that use pageable host memory",
    advice: "Allocate that memory pinned (cudaMallocHost), and copy asynchronously on a stream of \
             its own. Or keep the data on the GPU.",
};
const PYTORCH_ADVICE: &str = "Pin the memory (pin_memory=True), and copy with non_blocking=True on \
                              a stream of its own.";
const JAX_ADVICE: &str = "Keep the data on the GPU, or send it a step ahead with jax.device_put.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let advice = match wasted.framework() {
        Framework::PyTorch => PYTORCH_ADVICE,
        Framework::Jax => JAX_ADVICE,
        Framework::Other => WORDS.advice,
    };
    let evidence = [wasted.copy_sentence(), wasted.suspect_sentence(), wasted.line_sentence()];
    Some(Finding { advice, ..wasted.finding(evidence) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    #[test]
    fn the_size_and_the_rate_are_given() {
        let jobs = [TestJob::with_steps(0, |job| {
            job.upload("Memcpy HtoD (Pageable -> Device)", 2000, 16 << 20);
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 2.0 ms of each 3.0 ms step for copies that use pageable host memory.
        Memcpy HtoD (Pageable -> Device) moves 16.0 MiB a step, at 8.4 GB/s. 100.0% of it is due to Memcpy HtoD (Pageable -> Device) in step.
        The worst instance lasts 2.0 ms.
        Allocate that memory pinned (cudaMallocHost), and copy asynchronously on a stream of its own. Or keep the data on the GPU.
        ");
    }
}
