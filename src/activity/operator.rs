//! How PyTorch's operators are spelled.

/// The args of an operator's range. Each is a list, with an item for each input that is a tensor,
/// as in `[[8, 64], [64, 32]]` and `[bfloat16, bfloat16]`.
pub const SHAPES: &str = "input_shapes";
pub const TYPES: &str = "input_types";

/// Starts the name of the operator that lies around a backward node, and the sums after it.
pub const EVALUATION: &str = "autograd::engine::evaluate_function: ";
