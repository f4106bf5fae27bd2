//! What changed from the steps of one trace to those of another.
//!
//! Each trace becomes a [`profile::Profile`], and [`compare::Diff`] compares the two.

pub mod changes;
pub mod compare;
pub mod lines;
pub mod noise;
pub mod profile;
