//! Tests of `report`, `diff` and `convert` that need nothing but Rust.
//!
//! They run the real executable on files from `tests/data`, and on files that `support::Job`
//! makes up. What Perfetto sees in a converted file is tested from Python.
#![cfg(feature = "cli")]

mod architecture;
mod blame;
mod collectives;
mod compressed_packets;
mod converting;
mod damaged_files;
mod diff;
mod fail_over;
mod findings;
mod folders;
mod held_back;
mod host_samples;
mod hostile_text;
mod idle_diff;
mod idle_stacks;
mod import_limits;
mod judged_inputs;
mod judged_jobs;
mod judged_traces;
mod kernel_metrics;
mod kineto_messages;
mod known_answers;
mod large_inputs;
mod lines;
mod many_ranks;
mod memory;
mod merged_files;
mod nsys;
mod nsys_samples;
mod output_files;
mod pairing;
mod phases;
mod power_limit;
mod proton;
mod reads;
mod sampled_graphs;
mod scope;
mod snapshots;
mod steps;
mod stored_traces;
mod support;
mod track_kinds;
mod windows;
