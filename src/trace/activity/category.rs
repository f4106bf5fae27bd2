//! The categories of slices that mean something: our own, and those of converted files.

/// What gpufetto itself says in a trace.
pub const NOTE: &str = "gpufetto";
pub const RANGE: &str = "range";
/// A range's copy over its work on a stream.
pub const GPU_RANGE: &str = "gpu_range";
/// The nodes of a graph's replay that were captured under one stack.
pub const GRAPH_PART: &str = "graph_part";
/// Under a launch that was written before its work arrived, with that work's arrows and weight.
pub const LATE_WORK: &str = "late_work";
/// Under a call that was written before it was known which work it had blocked on.
pub const LATE_WAIT: &str = "late_wait";
/// A call of a Python function, as PyTorch's profiler has it.
pub const PYTHON_CALL: &str = "python_function";

/// Whether other profilers file their host calls under this category.
#[inline]
pub fn is_call(category: &[u8]) -> bool {
    matches!(category, b"Runtime" | b"runtime" | b"hip_api" | b"hsa_api")
        || category.ends_with(b"_runtime")
        || category.ends_with(b"_driver")
}

/// Whether such a slice is a range that the program opened.
pub fn is_annotation(category: &str) -> bool {
    matches!(category, "user_annotation" | "marker_api")
}

/// Whether such a slice is one of PyTorch's operators.
pub fn is_operator(category: &str) -> bool {
    matches!(category, "cpu_op" | "Operator")
}
