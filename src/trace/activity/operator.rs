//! How frameworks spell their operators and steps.

use super::{Args, Name, Value};

/// These are the args of an operator's range. Each is a list with an item for each input that is a
/// tensor, as in `[[8, 64], [64, 32]]` and `[bfloat16, bfloat16]`.
pub const SHAPES: &str = "input_shapes";
pub const TYPES: &str = "input_types";

/// This starts the name of the operator that encloses a backward node and the sums that follow it.
pub const EVALUATION: &str = "autograd::engine::evaluate_function: ";

/// A range that JAX or TensorFlow has marked as a step has this arg.
pub const STEP_NUMBER: &str = "step_num";

/// Work from XLA's profiler has this arg, since that profiler names the operation on the work
/// itself and not in a range around its launch.
pub const XLA_SCOPE: &str = "xla_scope";

#[inline]
pub fn xla_scope(args: &Args) -> Option<&Name> {
    args.own.iter().find_map(|arg| match &arg.value {
        Value::Text(scope) if *arg.name == *XLA_SCOPE => Some(scope),
        _ => None,
    })
}
