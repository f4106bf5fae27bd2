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

/// A kernel from Proton has this arg, since that profiler records no launch. It has the scopes that
/// were open, from the outside in and joined by [`SCOPE_SEPARATOR`].
pub const PROTON_SCOPES: &str = "proton_scopes";
pub const SCOPE_SEPARATOR: &str = " > ";
/// Any scopes past this depth are one range together.
const MAX_SCOPE_DEPTH: usize = 64;

#[inline]
pub fn xla_scope(args: &Args) -> Option<&Name> {
    own_text(args, XLA_SCOPE)
}

/// Returns the scopes around a kernel from Proton, from the outside in.
#[inline]
pub fn proton_scopes(args: &Args) -> Option<impl Iterator<Item = &str>> {
    Some(own_text(args, PROTON_SCOPES)?.splitn(MAX_SCOPE_DEPTH, SCOPE_SEPARATOR))
}

/// Returns the range that a profiler has named on the work itself.
#[inline]
pub fn own_range(args: &Args) -> Option<&Name> {
    xla_scope(args).or_else(|| own_text(args, PROTON_SCOPES))
}

#[inline]
fn own_text<'a>(args: &'a Args, name: &str) -> Option<&'a Name> {
    args.own.iter().find_map(|arg| match &arg.value {
        Value::Text(text) if *arg.name == *name => Some(text),
        _ => None,
    })
}
