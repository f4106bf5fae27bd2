//! The importers, one for each format.
//!
//! JSON and SQLite each hold several formats, which `json_file` and `database_file` tell apart.
//! Kineto, XLA, unitrace and Proton all write Chrome's trace format, so `chrome` reads their events
//! and their own modules say what the events mean.

mod chrome;
pub mod database_file;
pub mod json_file;
mod kineto;
mod nsys;
mod proton;
mod rocpd;
mod rocprofv3;
mod unitrace;
mod xla;
pub mod xplane;
