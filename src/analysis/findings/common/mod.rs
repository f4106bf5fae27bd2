//! What all the findings share.

pub mod facts;
pub mod finding;
pub mod late_rank;
pub mod phase_kernels;
pub mod rule;
pub mod sampled_time;
pub mod wasted_time;
