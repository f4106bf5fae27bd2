//! Settings, lifecycle and loss counts: wires backends to sinks.
//!
//! ```text
//! program's threads ── Runtime ──commands──► Worker ── Sessions ─┬─ Sources (backends)
//!                                              ▲                 └─ Recording ── Pipeline ── sink
//!      traced's socket, the control socket ────┘
//! ```

pub mod environment;
mod recording;
pub mod runtime;
mod sessions;
pub mod settings;
mod sources;
mod turns;
mod worker;
