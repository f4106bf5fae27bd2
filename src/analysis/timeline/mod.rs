//! What happened when: a trace's steps, the gaps in them, and what is to blame for each gap.
//!
//! Most of this is about one [`worker::Worker`], which is one process on one GPU.

pub mod attribution;
pub mod counters;
pub mod critical_path;
pub mod idle;
pub mod overlap;
mod repetition;
mod shared_gpu;
mod step_bounds;
pub mod step_times;
pub mod steps;
pub mod suspect;
pub mod syncs;
pub mod view;
pub mod waste;
pub mod worker;
