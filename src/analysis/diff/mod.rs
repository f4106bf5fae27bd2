//! What changed from the steps of one trace to those of another.
//!
//! `compared_steps` chooses the steps, and `step_change` compares their lengths. Each trace then
//! becomes a [`profile::Profile`] of those steps, from which `changes` and `lines` make their rows.
//! [`compare::Diff`] has all the results. In every pair, the earlier trace comes first.

pub mod bounds;
pub mod changes;
pub mod compare;
mod compared_steps;
mod host_pairs;
mod host_profile;
pub mod lines;
pub mod memory;
pub mod noise;
mod places;
pub mod profile;
pub mod step_change;
mod work_sums;
