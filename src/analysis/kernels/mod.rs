//! How well the kernels use the GPU: from their operators' shapes, and from hardware counters.

pub mod arithmetic;
pub mod metrics;
pub mod operator_calls;
pub mod throughput;
