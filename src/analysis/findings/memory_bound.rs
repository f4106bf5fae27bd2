//! One function runs a chain of elementwise kernels, each of which reads from memory what the one
//! before it wrote. Fused into one kernel, the chain would make that trip once.
//!
//! The saving is an estimate. It takes the fused kernel to be as long as the chain's longest.

use super::common::finding::Finding;
use super::common::phase_kernels::{MIN_SHARE_OF_COMMON_FAULT, PhaseKernels};
use super::common::rule::{Check, Rule};
use crate::analysis::statistics::add_saturating;
use crate::analysis::tables::framework::Framework;
use crate::analysis::tables::kernel_classes::{Hint, KernelClass};
use crate::text;

pub const RULE: Rule = Rule {
    kind: "memory_bound",
    meaning: "A chain of elementwise kernels from one function could be fused.",
    check: Check::Kernels(check),
};

const MIN_CHAIN_LENGTH: usize = 3;

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let tables = kernels.tables();
    // An optimizer's kernels have its class, so this goes by what their names say.
    let class_by_name = |at: usize| tables.kind_of(kernels.all[at].work).class;
    // A compiler fuses across a reduction too, as in a norm that is written by hand.
    let can_be_fused = |at: usize| {
        matches!(class_by_name(at), KernelClass::Elementwise | KernelClass::Reduction)
            && kernels.all[at].hint != Some(Hint::Fused)
    };
    let (mut blamed, mut saving, mut chains) = (Vec::new(), 0, 0.0);
    for stream in kernels.by_stream() {
        let runs = stream.chunk_by(|&one, &next| {
            can_be_fused(one) && can_be_fused(next) && kernels.share_a_module(one, next)
        });
        for run in runs.filter(|run| run.len() >= MIN_CHAIN_LENGTH) {
            let chain = Vec::from_iter(run.iter().copied().filter(|&at| {
                class_by_name(at) == KernelClass::Elementwise && kernels.all[at].may_be_blamed()
            }));
            // One kernel that is only repeated most likely works on a different tensor each time.
            let type_of = |at: usize| kernels.all[at].work.work_type;
            let is_varied = chain.iter().any(|&at| type_of(at) != type_of(chain[0]));
            if chain.len() >= MIN_CHAIN_LENGTH && is_varied {
                let longest = chain.iter().map(|&at| kernels.all[at].total()).max().unwrap_or(0);
                add_saturating(&mut saving, kernels.time_of(&chain) - longest);
                chains += kernels.count_of([chain[0]]);
                blamed.extend(chain);
            }
        }
    }
    let slow = kernels.blame_for(&blamed, saving, MIN_SHARE_OF_COMMON_FAULT)?;

    let of_optimizer = blamed.iter().filter(|&&at| kernels.all[at].class == KernelClass::Optimizer);
    let is_optimizer = kernels.time_of(&Vec::from_iter(of_optimizer.copied())) > slow.time / 2;
    let advice = match tables.framework {
        Framework::PyTorch if is_optimizer => "Make the optimizer with `fused=True`.",
        Framework::PyTorch => {
            "Compile that function with `torch.compile`, or call a fused operator such as `F.gelu` \
             or `F.rms_norm`."
        }
        Framework::Jax => "Put that function under `jax.jit`.",
        Framework::Other => "Do the whole chain in one kernel.",
    };
    let summary =
        format!("Chains of elementwise kernels that could be fused take {}.", slow.time_in_words());
    let evidence = format!(
        "They form {}{}, of {} kernels on average. Fusing each would save an estimated {}.",
        text::count(kernels.facts.per_step(chains), "chain", "chains"),
        kernels.facts.a_step(),
        text::number(kernels.count_of(blamed.iter().copied()) / chains),
        slow.in_a_step(saving)
    );
    Some(slow.finding(RULE.kind, summary, [evidence], advice))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, kinds};

    fn job(kernel: &str, functions: [&str; 4]) -> [TestJob; 1] {
        [TestJob::with_steps(0, |job| {
            job.launch("nvjet_tst", 600);
            for (function, operation) in functions.into_iter().zip(["mul", "add", "tanh", "mul"]) {
                job.at_line(11, function);
                job.launch(&format!("{kernel}_{operation}"), 100);
            }
        })]
    }

    #[test]
    fn a_chain_from_one_function_is_found() {
        insta::assert_snapshot!(describe_finding(&RULE, job("elementwise_kernel", ["gelu"; 4])), @r"
        Chains of elementwise kernels that could be fused take 400.0 µs of each 1.0 ms step.
        They come from model.py:11 (gelu) (100.0%). They form 1 chain a step, of 4 kernels on average. Fusing each would save an estimated 300.0 µs a step.
        The worst instance lasts 100.0 µs.
        Do the whole chain in one kernel.
        ");
    }

    #[test]
    fn each_of_the_frameworks_modules_under_one_line_is_a_place_of_its_own() {
        let job = TestJob::with_steps(0, |job| {
            for module in ["Dropout.forward", "GELU.forward"].repeat(2) {
                job.at_stack(&[
                    ("model.py", 3, "main"),
                    ("site-packages/torch/nn/modules/x.py", 9, module),
                ]);
                job.launch(&format!("elementwise_kernel<{module}>"), 100);
            }
        });
        assert!(kinds([job]).is_empty());
    }

    #[test]
    fn one_kernel_that_is_repeated_is_no_chain() {
        let copy = |job: &mut TestJob| (0..4).for_each(|_| job.launch("elementwise_kernel", 100));
        assert!(kinds([TestJob::with_steps(0, copy)]).is_empty());
    }

    #[test]
    fn kernels_that_are_fused_or_come_from_different_functions_are_no_chain() {
        assert!(kinds(job("triton_poi_fused", ["gelu"; 4])).is_empty());
        assert!(kinds(job("elementwise_kernel", ["gelu", "gelu", "scale", "scale"])).is_empty());
    }
}
