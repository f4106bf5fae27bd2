//! Attention runs as a product, a softmax and another product, so its scores go through memory
//! several times. A fused kernel never writes them.
//!
//! A classifier or a router of experts also has a softmax between two products. But theirs is tiny
//! beside those products, where that of an attention reads and writes as much as they do.

use std::ops::Range;

use super::common::finding::Finding;
use super::common::phase_kernels::PhaseKernels;
use super::common::rule::{Check, Rule};
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::kernel_classes::{Hint, KernelClass};
use crate::text;

pub const RULE: Rule = Rule {
    kind: "unfused_attention",
    meaning: "Attention runs as separate products and a softmax. Like the next five, this is about \
              [slow kernels](kernels.md#findings).",
    check: Check::Kernels(check),
};

/// At most this many kernels scale, mask or drop the scores between the softmax and a product.
const MAX_BETWEEN: usize = 10;
/// Neither product takes more than this many times as long as the softmax.
const MAX_PRODUCT_RATIO: u64 = 5;

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let mut blamed = Vec::new();
    for stream in kernels.by_stream() {
        let mut taken_until = 0;
        for at in 0..stream.len() {
            if let Some(found) = attention_around(kernels, &stream, at) {
                blamed.extend(
                    stream.get(found.start.max(taken_until)..found.end).into_iter().flatten(),
                );
                taken_until = found.end.max(taken_until);
            }
        }
    }
    let softmaxes =
        blamed.iter().filter(|&&at: &&usize| kernels.all[at].hint == Some(Hint::Softmax));
    let count = kernels.facts.per_step(kernels.count_of(softmaxes.copied()));
    let count = text::count(count, "time", "times");
    let slow = kernels.blame(&blamed)?;
    let advice = match kernels.tables().framework {
        Framework::PyTorch => {
            "Call `scaled_dot_product_attention` on bf16 or fp16 tensors, and do not force its \
             math backend. In Transformers, load the model with \
             `attn_implementation=\"sdpa\"`."
        }
        Framework::Jax => "Call `jax.nn.dot_product_attention` with `implementation=\"cudnn\"`.",
        Framework::Other => "Use a fused attention kernel, such as FlashAttention's or cuDNN's.",
    };
    let summary =
        format!("Attention runs as separate products and a softmax, for {}.", slow.time_in_words());
    let pattern =
        format!("A softmax runs between two products, {count}{}.", kernels.facts.a_step());
    Some(slow.finding(RULE.kind, summary, [pattern, slow.bound_saving()], advice))
}

/// Returns the part of `stream` that is one attention, if its kernel at `at` is that attention's
/// softmax.
fn attention_around(
    kernels: &PhaseKernels<'_, '_>,
    stream: &[usize],
    at: usize,
) -> Option<Range<usize>> {
    let kernel = |at: usize| &kernels.all[stream[at]];
    let softmax = kernel(at);
    // The backward pass has two products on each side.
    let products = match softmax.hint {
        Some(Hint::Softmax) if softmax.may_be_blamed() => 1,
        Some(Hint::SoftmaxBackward) if softmax.may_be_blamed() => 2,
        _ => return None,
    };
    let is_light = |other: usize| {
        use KernelClass::*;
        matches!(kernel(other).class, Elementwise | Reduction | LayoutChange)
            && !matches!(kernel(other).hint, Some(Hint::Softmax | Hint::SoftmaxBackward))
    };
    let is_its_product = |&other: &usize| {
        kernel(other).class == KernelClass::MatrixProduct
            && kernel(other).length() / MAX_PRODUCT_RATIO <= softmax.length()
            && kernels.share_a_function(stream[at], stream[other])
    };
    let has_its_line = |&other: &usize| {
        let line = kernels.line_of(stream[other]);
        is_light(other) && line.is_some() && line == kernels.line_of(stream[at])
    };
    // This goes over the products on one side, and then over the casts and copies of the same line.
    let farthest = |side: &mut dyn Iterator<Item = usize>| {
        let side = Vec::from_iter(side.take((products + 1) * (MAX_BETWEEN + 1)));
        let heavy =
            side.iter().take(products * (MAX_BETWEEN + 1)).filter(|&&other| !is_light(other));
        let product = heavy.copied().take(products).take_while(is_its_product).last()?;
        let beyond = side.into_iter().skip(product.abs_diff(at));
        Some(beyond.take_while(has_its_line).last().unwrap_or(product))
    };
    Some(farthest(&mut (0..at).rev())?..farthest(&mut (at + 1..stream.len()))? + 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    fn job(softmax: &str, softmax_micros: u64) -> [TestJob; 1] {
        [TestJob::with_steps(0, |job| {
            job.at_line(5, "attend");
            job.launch("nvjet_projection", 400);
            job.at_line(6, "attend");
            job.launch("ampere_sgemm_128x64_nn", 300);
            job.launch("elementwise_kernel<MulFunctor>", 100);
            job.launch(softmax, softmax_micros);
            job.launch("ampere_sgemm_128x64_nn", 300);
            job.launch("elementwise_kernel<copy>", 100);
            job.at_line(7, "attend");
            job.launch("elementwise_kernel<add>", 100);
        })]
    }

    #[test]
    fn a_softmax_between_its_products_is_found() {
        insta::assert_snapshot!(describe_finding(&RULE, job("softmax_warp_forward", 200)), @r"
        Attention runs as separate products and a softmax, for 1.0 ms of each 1.5 ms step.
        They come from model.py:6 (attend) (100.0%). A softmax runs between two products, 1 time a step. The saving is at most 1.0 ms a step.
        The worst instance lasts 300.0 µs.
        Use a fused attention kernel, such as FlashAttention's or cuDNN's.
        ");
    }

    #[test]
    fn its_products_are_not_also_blamed_for_their_type() {
        assert_eq!(kinds(job("softmax_warp_forward", 200)), ["unfused_attention"]);
    }

    #[test]
    fn the_softmax_of_a_router_or_of_a_loss_is_no_attention() {
        assert_eq!(kinds(job("softmax_warp_forward", 20)), ["no_tensor_cores"]);
        assert_eq!(kinds(job("cunn_SoftMaxForward<LogSoftMax>", 200)), ["no_tensor_cores"]);
    }
}
