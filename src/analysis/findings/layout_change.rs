//! Tensors are transposed before and after convolutions, because the fast kernels want the channels
//! last and the program keeps them first.

use super::common::finding::Finding;
use super::common::phase_kernels::PhaseKernels;
use super::common::rule::{Check, Rule};
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::kernel_classes::{Hint, KernelClass};

pub const RULE: Rule = Rule {
    kind: "layout_change",
    meaning: "Time goes into transposes around convolutions.",
    check: Check::Kernels(check),
};

/// Any transpose counts for a convolution that is at most this many kernels away.
const MAX_DISTANCE: usize = 2;

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let mut blamed = kernels.with_hint(Hint::ChannelsTranspose);
    let is_near_convolution = |&at: &usize| {
        let near = at.saturating_sub(MAX_DISTANCE)..kernels.all.len().min(at + MAX_DISTANCE + 1);
        kernels.all[near].iter().any(|kernel| kernel.class == KernelClass::Convolution)
    };
    blamed.extend(kernels.with_hint(Hint::Transpose).into_iter().filter(is_near_convolution));
    let slow = kernels.blame(&blamed)?;

    // The same change replaces these kernels, so no other finding should be about them.
    let channels_first = kernels.with_hint(Hint::ChannelsFirst);
    kernels.set_aside(&channels_first);
    let saving = format!("The right layout would save an estimated {}.", slow.in_a_step(slow.time));
    let further_saving = match kernels.time_of(&channels_first) {
        0 => String::new(),
        time => format!(
            "It may also save a part of the {} in batch norm and pooling, which have other kernels \
             for channels last.",
            slow.in_a_step(time)
        ),
    };
    let advice = match kernels.tables().framework {
        Framework::PyTorch => {
            "Convert the model and its input with `.to(memory_format=torch.channels_last)`."
        }
        _ => {
            "Keep the tensors in the layout that the convolutions' kernels use. On NVIDIA's GPUs \
              that is channels last (NHWC)."
        }
    };
    let summary = format!("Transposes around convolutions take {}.", slow.time_in_words());
    Some(slow.finding(
        RULE.kind,
        summary,
        [slow.name_main_kernel(), saving, further_saving],
        advice,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    #[test]
    fn cudnns_transposes_are_found_and_explain_the_batch_norm_too() {
        let job = || {
            [TestJob::with_steps(0, |job| {
                job.at_line(9, "forward");
                job.launch("nchwToNhwcKernel", 100);
                job.launch("sm90_xmma_fprop_implicit_gemm", 300);
                job.launch("nhwcToNchwKernel", 50);
                job.launch_blocks("batch_norm_collect_statistics_kernel", 16, 550);
            })]
        };
        insta::assert_snapshot!(describe_finding(&RULE, job()), @r"
        Transposes around convolutions take 150.0 µs of each 1.0 ms step.
        They come from model.py:9 (forward) (100.0%). The kernel with most of that time is `nchwToNhwcKernel`. The right layout would save an estimated 150.0 µs a step. It may also save a part of the 550.0 µs a step in batch norm and pooling, which have other kernels for channels last.
        The worst instance lasts 100.0 µs.
        Keep the tensors in the layout that the convolutions' kernels use. On NVIDIA's GPUs that is channels last (NHWC).
        ");
        assert_eq!(kinds(job()), ["layout_change"]);
    }

    #[test]
    fn another_transpose_counts_only_beside_a_convolution() {
        let beside = |kernel| {
            kinds([TestJob::with_steps(0, |job| {
                job.launch("input_transpose_fusion", 300);
                job.launch(kernel, 700);
            })])
        };
        assert_eq!(beside("Im3d2Col"), ["layout_change"]);
        assert!(beside("nvjet_tst").is_empty());
    }
}
