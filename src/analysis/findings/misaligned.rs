//! A product runs in a fallback kernel, because a size of its matrices keeps their rows from
//! starting at multiples of 16 bytes. The fast kernels load 16 bytes or more at once.

use rustc_hash::FxHashSet;

use super::common::finding::Finding;
use super::common::phase_kernels::{PhaseKernels, largest_first};
use super::common::rule::{Check, Rule};
use crate::analysis::kernels::arithmetic::{Formula, element_bytes};
use crate::analysis::tables::kernel_classes::Hint;
use crate::analysis::tables::operator_inputs::OperatorInputs;
use crate::analysis::tables::rows::Tables;
use crate::text;

pub const RULE: Rule = Rule {
    kind: "misaligned",
    meaning: "A size forces a slower kernel for a product. The size is named if shapes were \
              recorded.",
    check: Check::Kernels(check),
};

const ALIGNMENT_BYTES: u64 = 16;
const MAX_SIZES_NAMED: usize = 3;

fn check(kernels: &mut PhaseKernels<'_, '_>) -> Option<Finding> {
    let blamed = kernels.with_hint(Hint::Misaligned);
    let slow = kernels.blame(&blamed)?;
    let works = blamed.iter().map(|&at| kernels.all[at].index).collect();
    let summary =
        format!("Products whose sizes force a slower kernel take {}.", slow.time_in_words());
    let evidence =
        [slow.name_main_kernel(), name_sizes(kernels.tables(), &works), slow.bound_saving()];
    let advice = "Pad the sizes of the matrices, such as a vocabulary or a hidden width, to \
                  multiples of 8, and better of 64.";
    Some(slow.finding(RULE.kind, summary, evidence, advice))
}

/// Returns the sentence that names the unaligned sizes in the operators of `works`.
fn name_sizes(tables: &Tables, works: &FxHashSet<u32>) -> String {
    let rows = Vec::from_iter(tables.operator_works.iter().filter(|row| works.contains(&row.work)));
    if rows.is_empty() {
        return "The trace has no shapes for them; `record --operators` would name the sizes."
            .to_owned();
    }
    let by_call = largest_first(rows.iter().map(|row| {
        let work = &tables.works[row.work as usize];
        ((work.range, row.inputs), work.time.duration())
    }));
    let mut named = Vec::new();
    for ((range, inputs), _) in by_call {
        let inputs = &tables.operator_inputs[inputs as usize];
        for size in unaligned_sizes(tables.ranges.name(range), inputs).unwrap_or_default() {
            if named.len() < MAX_SIZES_NAMED && !named.contains(&size) {
                named.push(size);
            }
        }
    }
    let sizes = text::list(&Vec::from_iter(named.iter().map(u64::to_string)));
    match named.len() {
        0 => "Their shapes do not show why, so a stride or an offset may be to blame.".to_owned(),
        1 => format!("The size {sizes} does not make a multiple of {ALIGNMENT_BYTES} bytes."),
        _ => format!("The sizes {sizes} do not make multiples of {ALIGNMENT_BYTES} bytes."),
    }
}

/// Returns the unaligned sizes of a product. The number of rows matters only to a transposed
/// operand, so it is given only if the other two sizes are aligned.
fn unaligned_sizes(operator: &str, inputs: &OperatorInputs) -> Option<Vec<u64>> {
    let Formula::Product(first) = Formula::of_operator(operator)? else { return None };
    let (shapes, types) = inputs.tensors();
    let &[rows, inner] = shapes.get(first)?.as_ref()?.last_chunk()?;
    let columns = *shapes.get(first + 1)?.as_ref()?.last()?;
    let bytes = u64::from(element_bytes(types.get(first)?));
    let is_unaligned =
        |size: &u64| !(size % ALIGNMENT_BYTES * bytes).is_multiple_of(ALIGNMENT_BYTES);
    let sizes = Vec::from_iter([inner, columns].into_iter().filter(is_unaligned));
    Some(if sizes.is_empty() { Vec::from_iter(Some(rows).filter(is_unaligned)) } else { sizes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::test_job::{TestJob, describe_finding};

    fn words(shapes: Option<&str>) -> String {
        let launch = |job: &mut TestJob| {
            job.at_line(32, "forward");
            job.launch("Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>()", 800);
        };
        let job = TestJob::with_steps(0, |job| {
            match shapes {
                Some(shapes) => job.operator("aten::mm", shapes, launch),
                None => launch(job),
            }
            job.launch("nvjet_tst", 200);
        });
        describe_finding(&RULE, [job])
    }

    #[test]
    fn the_size_is_named() {
        insta::assert_snapshot!(words(Some("[[999, 1024], [1024, 50257]]")), @r"
        Products whose sizes force a slower kernel take 800.0 µs of each 1.0 ms step.
        They come from model.py:32 (forward) (100.0%). The kernel with most of that time is `Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>`. The size 50257 does not make a multiple of 16 bytes. The saving is at most 800.0 µs a step.
        The worst instance lasts 800.0 µs.
        Pad the sizes of the matrices, such as a vocabulary or a hidden width, to multiples of 8, and better of 64.
        ");
    }

    #[test]
    fn no_size_is_guessed() {
        assert!(words(None).contains("`record --operators` would name"));
        assert!(words(Some("[[64, 64], [64, 64]]")).contains("do not show why"));
    }
}
