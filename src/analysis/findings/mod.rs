//! The findings.

pub mod straggler;
pub mod wasted_time;
