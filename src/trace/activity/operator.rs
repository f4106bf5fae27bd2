//! How frameworks spell their operators and steps.

use super::{Args, Name, Value};

/// The args of an operator's range. Each is a list, with an item for each input that is a tensor,
/// as in `[[8, 64], [64, 32]]` and `[bfloat16, bfloat16]`.
pub const SHAPES: &str = "input_shapes";
pub const TYPES: &str = "input_types";

/// Starts the name of the operator that lies around a backward node, and the sums after it.
pub const EVALUATION: &str = "autograd::engine::evaluate_function: ";

/// The arg of a range that JAX or TensorFlow has marked as a step.
pub const STEP_NUMBER: &str = "step_num";

/// The arg of work from XLA's profiler, which names the operation on the work and not around its
/// launch.
pub const XLA_SCOPE: &str = "xla_scope";

#[inline]
pub fn xla_scope(args: &Args) -> Option<&Name> {
    args.own.iter().find_map(|arg| match &arg.value {
        Value::Text(scope) if *arg.name == *XLA_SCOPE => Some(scope),
        _ => None,
    })
}
