//! Takes apart the names that frameworks and inference engines give their ranges.

use std::borrow::Cow;

use super::meanings::{Meaning, Meanings};

/// The kinds of range from which steps can be found, from the most reliable to the least.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepMarker {
    /// SGLang's `step[…]`, which lies inside vLLM's kind of range if a program has both.
    ForwardPass,
    /// The range that vLLM or TensorRT-LLM puts around one iteration.
    EngineStep,
    ProfilerStep,
    Step,
    /// A range that is only called `prefill` or `decode`.
    PrefillOrDecode,
    Optimizer,
}

/// The plain names of the engines' ranges, with what each kind of step does.
const ENGINE_STEPS: &[(&str, StepMarker, &[Meaning])] = {
    use Meaning::{Decode, Prefill};
    use StepMarker::{EngineStep, ForwardPass};
    &[
        ("step[EXTEND]", ForwardPass, &[Prefill]),
        ("step[DECODE]", ForwardPass, &[Decode]),
        ("step[MIXED]", ForwardPass, &[Prefill, Decode]),
        ("step[VERIFY]", ForwardPass, &[Decode]),
        ("step[TARGET_VERIFY]", ForwardPass, &[Decode]),
        (VLLM[0], EngineStep, &[Prefill]),
        (VLLM[1], EngineStep, &[Decode]),
        (VLLM[2], EngineStep, &[Prefill, Decode]),
        (OLDER_VLLM[0], EngineStep, &[Prefill]),
        // A request that has run before may be decoding, or may be at a later part of its prompt.
        (OLDER_VLLM[1], EngineStep, &[]),
        (OLDER_VLLM[2], EngineStep, &[Prefill]),
        (TENSORRT[0], EngineStep, &[Prefill]),
        (TENSORRT[1], EngineStep, &[Decode]),
        (TENSORRT[2], EngineStep, &[Prefill, Decode]),
    ]
};
/// These engines count two kinds of request in a step's name. The three plain names are for a step
/// with only the first kind, with only the second, and with both.
const VLLM: [&str; 3] = ["execute_context", "execute_generation", "execute_context_generation"];
const OLDER_VLLM: [&str; 3] = ["execute_new", "execute_cached", "execute_new_cached"];
const TENSORRT: [&str; 3] = [
    "[Executor] _forward_step: ctx",
    "[Executor] _forward_step: gen",
    "[Executor] _forward_step: ctx, gen",
];

/// Returns a name without the parts that differ from one opening of its range to the next.
#[inline]
pub fn plain_name(name: &str) -> Cow<'_, str> {
    if let Some(scope) = xla_scope(name) {
        return scope.into();
    }
    if let Some(step) = engine_step(name) {
        return step;
    }
    // PyTorch's `emit_nvtx` appends these to an operator's name.
    const DETAILS: [&str; 4] = [", op_id = ", ", seq = ", ", sizes = ", ", input_op_ids = "];
    let mut commas = memchr::memchr_iter(b',', name.as_bytes());
    let details = commas.find(|&at| DETAILS.iter().any(|detail| name[at..].starts_with(detail)));
    let name = &name[..details.unwrap_or(name.len())];
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit());
    if unnumbered.len() == name.len() {
        return name.into();
    }
    let stem = unnumbered.trim_end_matches(['#', ' ', '_', '-', ':', '=']);
    if step_marker_of(stem).is_some() { stem.into() } else { name.into() }
}

/// XLA writes `Thunk:#name=SCOPE,hlo_op=OP,…#`, where a scope may hold commas or be missing. Its
/// other ranges are `NAME:#details#`.
#[inline]
fn xla_scope(name: &str) -> Option<&str> {
    let fields = name.strip_suffix('#')?;
    if let Some(scope) = fields.strip_prefix("Thunk:#name=") {
        return scope.split(",hlo_op=").next();
    }
    let prefixes = ["Thunk:#hlo_op=", "XlaModule:#hlo_module="];
    let scope =
        prefixes.into_iter().find_map(|prefix| fields.strip_prefix(prefix)?.split(',').next());
    scope.or_else(|| Some(fields.split_once(":#")?.0))
}

/// Returns the plain name for `step[DECODE bs=8]`, `execute_context_1(512)_generation_7(7)`,
/// `execute_new_1_cached_7` or `[Executor] _forward_step 9: 1 ctx reqs, 7 gen reqs`.
#[inline]
fn engine_step(name: &str) -> Option<Cow<'_, str>> {
    if let Some(fields) = name.strip_prefix("step[") {
        return Some(format!("step[{}]", fields.split_once(' ')?.0).into());
    }
    let (names, is_any) = if name.starts_with("execute_") {
        let is_any_after = |word| Some(!name.split_once(word)?.1.starts_with('0'));
        match is_any_after("_context_").zip(is_any_after("_generation_")) {
            Some(is_any) => (VLLM, is_any),
            None => (OLDER_VLLM, is_any_after("_new_").zip(is_any_after("_cached_"))?),
        }
    } else if name.starts_with("[Executor] _forward_step") {
        let is_any_before = |words| Some(!name.split_once(words)?.0.ends_with(" 0"));
        (TENSORRT, is_any_before(" ctx reqs").zip(is_any_before(" gen reqs"))?)
    } else {
        return None;
    };
    match is_any {
        (true, false) => Some(names[0].into()),
        (false, true) => Some(names[1].into()),
        (true, true) => Some(names[2].into()),
        (false, false) => None,
    }
}

/// Takes a plain name.
pub fn step_marker_of(name: &str) -> Option<StepMarker> {
    const STEPS: [&str; 7] =
        ["step", "iter", "iteration", "batch", "train_step", "train step", "training_step"];
    let is = |word: &str| name.eq_ignore_ascii_case(word);
    if let Some(&(_, marker, _)) = ENGINE_STEPS.iter().find(|(known, ..)| *known == name) {
        Some(marker)
    } else if name == "ProfilerStep" {
        Some(StepMarker::ProfilerStep)
    } else if STEPS.into_iter().any(is) {
        Some(StepMarker::Step)
    } else if is("prefill") || is("decode") {
        Some(StepMarker::PrefillOrDecode)
    } else if name.starts_with("Optimizer.step") || is("optimizer") || is("optimizer.step") {
        Some(StepMarker::Optimizer)
    } else {
        None
    }
}

/// Takes a plain name.
pub fn meanings_of(name: &str) -> Meanings {
    if let Some((.., meanings)) = ENGINE_STEPS.iter().find(|(known, ..)| *known == name) {
        meanings.iter().fold(Meaning::Serving.into(), |all, &meaning| all | meaning.into())
    } else if step_marker_of(name) == Some(StepMarker::Optimizer) {
        Meaning::Optimizer.into()
    } else {
        Meanings::of_range(name)
    }
}

/// Returns whether a range is one that a framework or a library opens around its own operations.
/// There may be millions of those, and their names mean little to the program's author.
#[inline]
pub fn is_internal(full_name: &str) -> bool {
    const STARTS: [&str; 5] = ["Thunk:", "Xla", "nccl", "NCCL", "## Call CompiledFxGraph"];
    full_name.contains("::")
        || full_name.contains(", op_id = ")
        || full_name.contains(", seq = ")
        || STARTS.iter().any(|start| full_name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_varies_is_cut_from_a_name() {
        for (full, plain) in [
            ("aten::mm, op_id = 8753", "aten::mm"),
            ("aten::add, seq = 3, op_id = 4, sizes = [[2], [2]]", "aten::add"),
            ("ProfilerStep#17", "ProfilerStep"),
            ("Iteration 3", "Iteration"),
            ("model.layers.3", "model.layers.3"),
            ("Thunk:#name=jit(f)/sum[axes=(0,1)],hlo_op=fusion.2,id=7#", "jit(f)/sum[axes=(0,1)]"),
            ("Thunk:#hlo_op=fusion.1,unique_hlo_op_id=9#", "fusion.1"),
            ("XlaModule:#hlo_module=jit_step,program_id=8#", "jit_step"),
            ("XlaCompile:#module=jit_step#", "XlaCompile"),
            ("load, then decode", "load, then decode"),
            ("execute_model", "execute_model"),
        ] {
            assert_eq!(plain_name(full), plain);
        }
    }

    #[test]
    fn an_engines_range_says_what_its_step_does() {
        for (full, is_prefill, is_decode) in [
            ("step[EXTEND bs=1 toks=4096]", true, false),
            ("step[DECODE bs=8]", false, true),
            ("execute_context_10(888)_generation_0(0)", true, false),
            ("execute_32_context_0(sq0sk0)_generation_32(sq32sk32785)", false, true),
            ("execute_new_2_cached_0", true, false),
            ("[Executor] _forward_step 70: 0 ctx reqs, 10 gen reqs", false, true),
            ("[Executor] _forward_step: 10 ctx reqs, 90 ctx tokens, 2 gen reqs", true, true),
        ] {
            let plain = plain_name(full);
            let meanings = meanings_of(&plain);
            assert!(step_marker_of(&plain).is_some(), "{full}");
            assert_eq!(meanings.has(Meaning::Prefill), is_prefill, "{full}");
            assert_eq!(meanings.has(Meaning::Decode), is_decode, "{full}");
        }
        for no_step in ["step[IDLE bs=0]", "execute_context_0(0)_generation_0(0)"] {
            assert!(step_marker_of(&plain_name(no_step)).is_none(), "{no_step}");
        }
    }
}
