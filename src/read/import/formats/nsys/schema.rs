//! The names of an export's tables of events, and how it packs ids.

use crate::trace::activity::category;

pub const STRINGS: &str = "StringIds";
pub const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
pub const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
pub const FILLS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
/// This table has the replays of graphs that were recorded whole.
pub const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
pub const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
pub const NVTX: &str = "NVTX_EVENTS";
pub const MEMORY: &str = "CUDA_GPU_MEMORY_USAGE_EVENTS";
pub const WORK: [&str; 4] = [KERNELS, COPIES, FILLS, GRAPHS];

/// These are the NVTX domains of `--python-sampling` and of `--trace=python-gil`.
pub const PYTHON_SAMPLING: &str = "Python Periodic Sampling";
pub const GIL_TRACE: &str = "GIL Trace";

/// These tables have calls into other libraries, and into the profiler itself. Each is listed with
/// the category that they get.
pub const LIBRARIES: [(&str, &str); 8] = [
    ("PROFILER_OVERHEAD", category::OVERHEAD),
    ("OSRT_API", category::OS_CALL),
    ("CUBLAS_EVENTS", "cublas"),
    ("CUDNN_EVENTS", "cudnn"),
    ("MPI_P2P_EVENTS", category::MPI_CALL),
    ("MPI_COLLECTIVES_EVENTS", category::MPI_CALL),
    ("MPI_START_WAIT_EVENTS", category::MPI_CALL),
    ("MPI_OTHER_EVENTS", category::MPI_CALL),
];

/// Returns the low 24 bits of a global id.
///
/// A `globalTid` has the thread there, the pid in the next 24 bits, and the virtual machine above
/// them. This importer knows a process by `globalTid >> 24`, whose low bits are therefore the pid.
pub fn low_bits(global: i64) -> u32 {
    global as u32 & 0xff_ffff
}
