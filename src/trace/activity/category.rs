//! The categories of slices that gpufetto gives a meaning to: its own, and those of converted
//! files.

/// Marks what gpufetto itself says in a trace.
pub const NOTE: &str = "gpufetto";
pub const RANGE: &str = "range";
/// Marks the copy of a range that lies over the range's work on a stream.
pub const GPU_RANGE: &str = "gpu_range";
/// Marks the nodes of a graph's replay that were captured under one stack.
pub const GRAPH_PART: &str = "graph_part";
/// Marks the child of a launch that was written before its work arrived. The child has that work's
/// arrows and weight.
pub const LATE_WORK: &str = "late_work";
/// Marks the child of a call that was written before it was known which work it had blocked on.
pub const LATE_WAIT: &str = "late_wait";
/// Marks one sample of a host thread.
pub const HOST_SAMPLE: &str = "host_sample";
/// Marks a run of a thread's samples, which is named after what most of them show.
pub const HOST_STALL: &str = "host_stall";
/// Marks a failed allocation of a GPU's memory.
pub const OUT_OF_MEMORY: &str = "out_of_memory";
/// Marks the first profile of memory that has a certain native stack.
pub const ALLOCATION_SITE: &str = "allocation_site";
/// Marks where a thread or an unfinished launch was when its process was asked for its stacks.
pub const SNAPSHOT: &str = "snapshot";
/// Marks the time in which an allocator gave its cache back and tried again.
pub const ALLOCATOR_RETRY: &str = "allocator_retry";
/// PyTorch's profiler gives this category to the call of a Python function.
pub const PYTHON_CALL: &str = "python_function";
/// Nsight Systems records calls into MPI and into the operating system.
pub const MPI_CALL: &str = "mpi";
pub const OS_CALL: &str = "os";
/// Marks the time that another profiler, CUPTI or the driver says that it took.
pub const OVERHEAD: &str = "overhead";

/// Returns whether other profilers file their host calls under this category.
#[inline]
pub fn is_call(category: &[u8]) -> bool {
    matches!(category, b"Runtime" | b"runtime" | b"hip_api" | b"hsa_api")
        || category.ends_with(b"_runtime")
        || category.ends_with(b"_driver")
}

/// Returns whether a slice of this category is a range that the program opened.
pub fn is_annotation(category: &str) -> bool {
    matches!(category, "user_annotation" | "marker_api")
}

/// Returns whether a slice of this category is one of PyTorch's operators.
pub fn is_operator(category: &str) -> bool {
    matches!(category, "cpu_op" | "Operator")
}
