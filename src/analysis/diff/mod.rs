//! What changed between two traces.

pub mod compare;
pub mod lines;
pub mod profile;
