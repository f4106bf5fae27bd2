//! What happened when, for one process on one GPU.

pub mod attribution;
pub mod counters;
pub mod critical_path;
pub mod idle;
pub mod repetition;
pub mod steps;
pub mod suspect;
pub mod syncs;
pub mod view;
pub mod worker;
