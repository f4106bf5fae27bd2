//! Tells which framework a program uses, so that advice can be given in its terms.

use super::call_tree::CallTree;
use super::index::Interner;
use super::kinds::WorkType;
use super::range_tree::RangeTree;

/// The frameworks that have advice of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framework {
    PyTorch,
    Jax,
    #[default]
    Other,
}

impl Framework {
    /// Goes by the names of kernels, ranges and source files. A JAX program may load its data with
    /// PyTorch, so only PyTorch's own kernels count for more than a sign of JAX.
    pub fn of(work_types: &Interner<WorkType>, ranges: &RangeTree, stacks: &CallTree) -> Self {
        let has_kernel = |part: &str| work_types.iter().any(|work| work.name.contains(part));
        let has_file = |part: &str| stacks.files().any(|file| file.contains(part));
        let has_range = |starts: &[&str]| {
            let mut names = ranges.nodes().map(|node| ranges.name(node));
            names.any(|name| starts.iter().any(|start| name.starts_with(start)))
        };
        if has_kernel("at::native::") {
            Self::PyTorch
        } else if has_range(&["jit_", "jit(", "PjitFunction"]) || has_file("jax/_src/") {
            Self::Jax
        } else if has_range(&["aten::", "ProfilerStep", "Optimizer.step#"]) || has_file("torch/") {
            Self::PyTorch
        } else {
            Self::Other
        }
    }
}
