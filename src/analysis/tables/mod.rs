//! A whole trace in memory, with only what the analysis needs: about 100 bytes for each kernel.
//!
//! [`builder::TableBuilder`] takes the records of any input and fills [`rows::Tables`]. Everything
//! else in the analysis only reads those tables.

pub mod builder;
pub mod call_tree;
pub mod collective_parts;
pub mod collectives;
pub mod counter_series;
pub mod event_density;
pub mod framework;
pub mod gpu_model;
pub mod host_samples;
pub mod host_spans;
pub mod index;
pub mod job_ranks;
pub mod kernel_classes;
pub mod kinds;
mod launches;
pub mod meanings;
pub mod memory;
mod native_frames;
mod open_ranges;
pub mod operator_inputs;
mod python_samples;
pub mod range_names;
pub mod range_tree;
mod recording;
mod replay_log;
pub mod rows;
pub mod schedule;
pub mod snapshots;
pub mod weights;
pub mod windows;
mod work_types;
