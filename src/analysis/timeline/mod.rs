//! What happened when: a trace's phases and steps, the gaps in them, and what is to blame for each.
//!
//! Most of this is about one [`worker::Worker`], which is one process on one GPU.

pub mod attribution;
mod autotuning;
mod awaited_gpus;
pub mod counters;
pub mod critical_path;
mod graph_cost;
pub mod graph_sampling;
mod host_code;
mod host_time;
pub mod idle;
mod interruptions;
pub mod latencies;
mod layers;
mod lost_lead;
mod optimizers;
pub mod overlap;
pub mod phase_times;
pub mod phases;
mod repetition;
mod replayed_waste;
pub mod sampled_host;
mod sampled_steps;
mod shared_gpu;
mod stalls;
mod step_bounds;
pub mod step_kinds;
mod step_layout;
pub mod step_picture;
pub mod step_times;
pub mod steps;
pub mod suspect;
pub mod syncs;
mod tracing_cost;
mod unusual_steps;
pub mod view;
pub mod waste;
pub mod worker;
