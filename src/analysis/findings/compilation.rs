//! The GPU waits while the host compiles code for it, after start-up. The kernels that the compiler
//! runs to tune that code count too.

use super::common::facts::WasteWords;
use super::common::finding::Finding;
use super::common::rule::{Check, Rule};
use super::common::wasted_time::WastedTime;
use crate::analysis::tables::framework::Framework;
use crate::analysis::timeline::waste::Waste;

pub const RULE: Rule = Rule {
    kind: WORDS.waste.name(),
    meaning: "The host was in a compiler, such as that of `torch.compile`, Triton or JAX, or the \
              GPU ran that compiler's autotuning. The finding names the line that set it off.",
    check: Check::Waste(&WORDS, check),
};

const WORDS: WasteWords = WasteWords {
    waste: Waste::Compilation,
    reason: "while the host compiles",
    advice: "Keep shapes the same from step to step, or pad them to a few sizes.",
};

const FIRST_TIME_ADVICE: &str = "Warm the program up before you measure it. If it compiles again \
                                 later, keep shapes the same from step to step.";
const PYTORCH_ADVICE: &str = "Keep shapes the same from step to step, or pad them to a few sizes. \
                              With torch.compile, TORCH_LOGS=recompiles says what changed.";

fn check(wasted: &WastedTime<'_, '_>) -> Option<Finding> {
    let sampled = wasted.sampled();
    let evidence = [
        wasted.suspect_sentence(),
        sampled.line_sentences(|share, place| format!("{share} of it is set off by {place}.")),
        sampled.outermost_sentence(),
    ];
    let advice = match wasted.framework() {
        _ if wasted.facts.may_be_start_up() => FIRST_TIME_ADVICE,
        Framework::PyTorch => PYTORCH_ADVICE,
        _ => WORDS.advice,
    };
    // PyTorch may take longer to compile the backward pass than the forward pass. But the forward
    // call is the reason for both, so that is the line to change.
    let source = sampled.source().map(|longest| sampled.forward_source().unwrap_or(longest));
    let source = source.or_else(|| wasted.function_line());
    Some(Finding { source, advice, ..wasted.finding(evidence) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding, findings};

    #[test]
    fn a_recompile_is_known_by_its_stack() {
        let stack = [
            ("train.py", 12, "<module>"),
            ("model.py", 30, "forward"),
            ("torch/_dynamo/convert_frame.py", 900, "_compile"),
        ];
        let jobs = [TestJob::with_steps(0, |job| {
            if job.step == 6 {
                job.sampled(&stack, TestJob::running(), 50_000);
            }
            job.launch("gemm", 1000);
        })];
        insta::assert_snapshot!(describe_finding(&RULE, jobs), @r"
        The GPU waits 44.0 ms in 1 slow step while the host compiles.
        100.0% of it is set off by model.py:30 (forward), mostly in _compile. 100.0% of it lies under train.py:12 (<module>).
        The worst instance lasts 44.0 ms.
        Keep shapes the same from step to step, or pad them to a few sizes. With torch.compile, TORCH_LOGS=recompiles says what changed.
        ");
    }

    #[test]
    fn the_source_is_the_forward_call_unless_nearly_all_the_time_is_in_the_backward_pass() {
        let forward = [("train.py", 12, "main"), ("torch/_dynamo/convert_frame.py", 9, "_compile")];
        let backward = [
            ("train.py", 13, "main"),
            ("torch/autograd/__init__.py", 381, "backward"),
            ("torch/_inductor/compile_fx.py", 9, "bw_compiler"),
        ];
        for (forward_micros, line) in [(40_000, 12), (8000, 13)] {
            let job = TestJob::with_steps(0, |job| {
                if job.step == 6 {
                    job.sampled(&forward, TestJob::running(), forward_micros);
                    job.sampled(&backward, TestJob::running(), 60_000);
                }
                job.launch("gemm", 1000);
            });
            let first = findings([job]).remove(0);
            assert_eq!((first.kind, first.source.unwrap().line), (RULE.kind, line));
        }
    }
}
