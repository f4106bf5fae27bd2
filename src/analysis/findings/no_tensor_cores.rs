//! Products or convolutions run in plain fp32, which is several times slower than the GPU's tensor
//! cores are with TF32 or with 16 bits.

use super::common::finding::Finding;
use super::common::phase_kernels::PhaseKernels;
use super::common::rule::{Check, Rule};
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::gpu_model::TensorCores;
use crate::analysis::tables::kernel_classes::Hint;

pub const RULE: Rule = Rule {
    kind: "no_tensor_cores",
    meaning: "Products run in plain fp32 on a GPU that has tensor cores.",
    check: Check::Kernels(check),
};

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let cores = kernels.gpu()?.tensor_cores?;
    let slow = kernels.blame(&kernels.with_hint(Hint::PlainFp32))?;
    let advice = match (cores, kernels.tables().framework) {
        (TensorCores::Tf32, Framework::PyTorch) => {
            "If 10 bits of mantissa are enough, allow TF32 with \
             `torch.set_float32_matmul_precision(\"high\")`, or use bf16 under `torch.autocast`."
        }
        (TensorCores::Tf32, Framework::Jax) => {
            "If 10 bits of mantissa are enough, set `jax_default_matmul_precision` to \
             `tensorfloat32`, or use bf16."
        }
        (TensorCores::Tf32, Framework::Other) => {
            "If 10 bits of mantissa are enough, allow TF32 with `CUBLAS_COMPUTE_32F_FAST_TF32`, or \
             use bf16."
        }
        (TensorCores::HalfPrecision, Framework::PyTorch) => {
            "If the model tolerates it, use 16 bits under `torch.autocast`."
        }
        (TensorCores::HalfPrecision, _) => "If 16 bits are enough, multiply in fp16 or bf16.",
    };
    let summary = format!(
        "Products run in plain fp32 for {}, on a GPU whose tensor cores are far faster with fewer \
         bits.",
        slow.time_in_words()
    );
    Some(slow.finding(RULE.kind, summary, [slow.name_main_kernel(), slow.bound_saving()], advice))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    fn job(architecture: &str, micros: u64) -> [TestJob; 1] {
        [TestJob::new(0).with_architecture(architecture).steps(|job| {
            job.at_line(3, "forward");
            (0..900 / micros).for_each(|_| job.launch("ampere_sgemm_128x64_nn", micros));
            job.launch("elementwise_kernel", 100);
        })]
    }

    #[test]
    fn plain_fp32_is_found() {
        insta::assert_snapshot!(describe_finding(&RULE, job("sm_90", 300)), @r"
        Products run in plain fp32 for 900.0 µs of each 1.0 ms step, on a GPU whose tensor cores are far faster with fewer bits.
        They come from model.py:3 (forward) (100.0%). The kernel with most of that time is `ampere_sgemm_128x64_nn`. The saving is at most 900.0 µs a step.
        The worst instance lasts 300.0 µs.
        If 10 bits of mantissa are enough, allow TF32 with `CUBLAS_COMPUTE_32F_FAST_TF32`, or use bf16.
        ");
    }

    #[test]
    fn the_advice_on_a_gpu_without_tf32_is_to_use_16_bits() {
        assert!(describe_finding(&RULE, job("sm_70", 300)).ends_with("in fp16 or bf16."));
    }

    #[test]
    fn a_gpu_without_tensor_cores_or_a_tiny_product_gets_no_finding() {
        assert!(kinds(job("sm_60", 300)).is_empty());
        assert!(kinds(job("sm_90", 6)).is_empty());
    }
}
