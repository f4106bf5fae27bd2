//! What the names of ranges and of Python functions say that a program is doing.
//!
//! All that the analysis knows about the names which frameworks and people use is in this file and
//! in [`super::range_names`].

use std::ops::{BitOr, BitOrAssign};
use std::sync::LazyLock;

use wildmatch::WildMatch;

use crate::trace::activity::CodeOwner;

/// One thing that a program may be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A language model reads a prompt.
    Prefill,
    /// A language model makes the next token of its requests.
    Decode,
    /// The program is an inference engine for language models.
    Serving,
    WaitingForRequests,
    Optimizer,
    Evaluation,
    Checkpoint,
    /// The program gets its next batch of input, by any means.
    Loading,
    /// It does so from PyTorch's DataLoader.
    DataLoader,
    /// The host exchanges data with other processes, and no GPU takes part.
    HostCommunication,
    /// JAX waits for a result, which it does with no call into the driver.
    WaitingForResult,
    GarbageCollection,
    Compilation,
    /// Python imports a module.
    Import,
    FileRead,
    /// The program is inside the `forward` of a model.
    Model,
    /// The thread has asked autograd for a backward pass, which may run on another thread.
    Backward,
    /// A model looks its tokens up, which it does once in a pass.
    Embedding,
}

/// A set of meanings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Meanings(u32);

/// The names of functions and of ranges, as [`letters_of`] gives them. A `*` stands for any text.
const NAMES: &[(Meaning, &[&str])] = &[
    (Meaning::Prefill, &["prefill", "prefillstep"]),
    (Meaning::Decode, &["decode", "decodestep", "decodeonetoken*"]),
    // These come from SGLang and from vLLM.
    (Meaning::WaitingForRequests, &["scheduleridle", "maybesleeponidle", "processinputqueue"]),
    (
        Meaning::Evaluation,
        &[
            "estimateloss",
            "eval",
            "evalloop",
            "evalmodel",
            "evalstep",
            "evaluate",
            "evaluatemodel",
            "evaluation",
            "evaluationloop",
            "runeval",
            "runevaluation",
            "runvalidation",
            "testloop",
            "teststep",
            "validate",
            "validation",
            "validationloop",
            "validationstep",
            "valloop",
            "valstep",
        ],
    ),
    // A function that is only called `checkpoint` recomputes activations, and saves nothing.
    (
        Meaning::Checkpoint,
        &["*savecheckpoint*", "*saveckpt*", "savemodel", "savepretrained", "savestate"],
    ),
    (Meaning::Loading, &["*dataload*", "*getbatch", "*loadbatch*", "*loaddata", "*nextbatch"]),
    (Meaning::GarbageCollection, &["gc", "gccollect", "garbagecollection", "pythongc"]),
];
/// These words have their meaning only as the name of a range.
const RANGE_NAMES: &[(Meaning, &[&str])] = &[
    (Meaning::Checkpoint, &["checkpoint", "checkpointing", "save"]),
    (Meaning::Model, &["forward", "fwd"]),
    (Meaning::Loading, &["data", "input", "load"]),
    (Meaning::Compilation, &["xlacompile*", "*dynamotimed"]),
];
/// These functions of frameworks are known by a part of their file's path, and by their names. With
/// no name, all the functions of the file have the meaning, except for `__call__`, with which a
/// compiler runs what it has made.
const FUNCTIONS: &[(Meaning, &str, Option<&str>)] = &[
    (Meaning::Evaluation, "/loops/evaluation_loop.py", Some("run")),
    (Meaning::Checkpoint, "orbax/checkpoint/", Some("save")),
    (Meaning::Checkpoint, "torch/distributed/checkpoint/state_dict_saver.py", None),
    (Meaning::Checkpoint, "torch/serialization.py", Some("save")),
    (Meaning::Loading, "torch/utils/data/dataloader.py", None),
    (Meaning::DataLoader, "torch/utils/data/dataloader.py", None),
    (Meaning::Compilation, "cupy/cuda/compiler.py", None),
    (Meaning::Compilation, "jax/_src/compiler.py", None),
    (Meaning::Compilation, "jax/_src/interpreters/mlir.py", Some("lower_jaxpr_to_module")),
    (Meaning::Compilation, "jax/_src/interpreters/partial_eval.py", Some("trace_to_jaxpr_dynamic")),
    (Meaning::Compilation, "numba/core/compiler.py", None),
    (Meaning::Compilation, "torch/_dynamo/convert_frame.py", None),
    (Meaning::Compilation, "torch/_inductor/async_compile.py", None),
    (Meaning::Compilation, "torch/_inductor/codecache.py", None),
    (Meaning::Compilation, "torch/_inductor/compile_fx.py", Some("bw_compiler")),
    (Meaning::Compilation, "torch/_inductor/compile_fx.py", Some("compile_fx_inner")),
    (Meaning::Compilation, "runtime/triton_heuristics.py", Some("autotune_to_one_config")),
    (Meaning::Compilation, "runtime/triton_heuristics.py", Some("precompile")),
    (Meaning::Compilation, "torch/utils/cpp_extension.py", Some("_jit_compile")),
    (Meaning::Compilation, "triton/compiler/compiler.py", Some("compile")),
    (Meaning::Compilation, "triton/runtime/autotuner.py", Some("_bench")),
    (Meaning::Compilation, "triton/runtime/build.py", None),
    (Meaning::Import, "<frozen importlib._bootstrap>", Some("_find_and_load")),
    (Meaning::FileRead, "/gzip.py", Some("read")),
    (Meaning::FileRead, "/json/__init__.py", Some("load")),
    (Meaning::FileRead, "/pathlib", Some("read_bytes")),
    (Meaning::FileRead, "/pathlib", Some("read_text")),
    (Meaning::FileRead, "PIL/ImageFile.py", Some("load")),
    (Meaning::FileRead, "npyio", Some("load")),
    (Meaning::FileRead, "npyio", Some("loadtxt")),
    (Meaning::FileRead, "pandas/io/parquet.py", Some("read_parquet")),
    (Meaning::FileRead, "pandas/io/parsers/readers.py", Some("read_csv")),
    (Meaning::FileRead, "safetensors/", Some("load_file")),
    (Meaning::FileRead, "torch/serialization.py", Some("load")),
    (Meaning::WaitingForResult, "api.py", Some("block_until_ready")),
    (Meaning::Serving, "sglang/srt/", None),
    (Meaning::Serving, "tensorrt_llm/", None),
    (Meaning::Serving, "vllm/", Some("execute_model")),
    (Meaning::Backward, "torch/autograd/__init__.py", Some("backward")),
    (Meaning::Backward, "torch/autograd/__init__.py", Some("grad")),
    (Meaning::Model, "", Some("forward")),
];

type Patterns = LazyLock<Vec<(Meaning, WildMatch)>>;
static PATTERNS: Patterns = LazyLock::new(|| compile(NAMES));
static RANGE_PATTERNS: Patterns = LazyLock::new(|| compile(RANGE_NAMES));

fn compile(table: &[(Meaning, &[&str])]) -> Vec<(Meaning, WildMatch)> {
    let rows = table.iter();
    rows.flat_map(|&(meaning, names)| names.iter().map(move |name| (meaning, WildMatch::new(name))))
        .collect()
}

impl Meanings {
    /// Takes a name from which [`super::range_names::plain_name`] has cut the parts that vary.
    pub fn of_range(name: &str) -> Self {
        // Names with `::` are those of operators and of libraries' own functions.
        if name.contains("::") {
            return if name == "aten::embedding" {
                Meaning::Embedding.into()
            } else {
                Self::default()
            };
        }
        let letters = letters_of(name);
        let mut meanings =
            Self::named(&PATTERNS, &letters) | Self::named(&RANGE_PATTERNS, &letters);
        if name.starts_with("enumerate(DataLoader)") {
            meanings |= Meaning::DataLoader.into();
        }
        if name.starts_with("MPI_") || name.starts_with("gloo:") {
            meanings |= Meaning::HostCommunication.into();
        }
        meanings
    }

    /// `function` may be qualified, as in `Trainer.evaluate`.
    pub fn of_function(file: &str, function: &str) -> Self {
        let function = function.rsplit('.').next().unwrap_or(function);
        let mut meanings = Self::default();
        for &(meaning, part_of_path, name) in FUNCTIONS {
            if file.contains(part_of_path)
                && name.map_or(function != "__call__", |name| name == function)
            {
                meanings |= meaning.into();
            }
        }
        // Python and the frameworks use words such as `decode` and `validate` for other things.
        if CodeOwner::of(file) != CodeOwner::Framework {
            meanings |= Self::named(&PATTERNS, &letters_of(function));
        }
        meanings
    }

    fn named(table: &Patterns, letters: &str) -> Self {
        let named = table.iter().filter(|(_, pattern)| pattern.matches(letters));
        named.fold(Self::default(), |meanings, &(meaning, _)| meanings | meaning.into())
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    #[inline]
    pub fn has(self, meaning: Meaning) -> bool {
        self.0 & Self::from(meaning).0 != 0
    }
}

/// Returns the letters of a name in lower case, so that `get_batch` and `GetBatch 3` are the same.
fn letters_of(name: &str) -> String {
    name.to_ascii_lowercase().matches(char::is_alphabetic).collect()
}

impl From<Meaning> for Meanings {
    fn from(meaning: Meaning) -> Self {
        Self(1 << meaning as u32)
    }
}

impl BitOr for Meanings {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Meanings {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_has_its_meaning_only_where_people_use_it_so() {
        let of = Meanings::of_function;
        assert!(of("transformers/trainer.py", "Trainer._save_checkpoint").has(Meaning::Checkpoint));
        assert!(of("torch/serialization.py", "save").has(Meaning::Checkpoint));
        assert!(of("train.py", "validate").has(Meaning::Evaluation));
        for (file, function) in [
            ("model.py", "checkpoint"),
            ("torch/_inductor/codecache.py", "CompiledFxGraph.__call__"),
            ("torch/nn/modules/module.py", "Module.eval"),
            ("/usr/lib/python3.12/json/decoder.py", "JSONDecoder.decode"),
        ] {
            assert_eq!(of(file, function), Meanings::default(), "{function}");
        }
        assert!(Meanings::of_range("Get Batch 3").has(Meaning::Loading));
        assert_eq!(Meanings::of_range("cub::DataLoad"), Meanings::default());
    }
}
