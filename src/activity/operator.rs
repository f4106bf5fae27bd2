//! The args of an operator's range. Each is a list, with an item for each input that is a tensor.

/// As in `[[8, 64], [64, 32]]`.
pub const SHAPES: &str = "input_shapes";
/// As in `[bfloat16, bfloat16]`.
pub const TYPES: &str = "input_types";
