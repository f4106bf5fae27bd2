//! Settings, lifecycle and loss counts: wires backends to sinks.
//!
//! ```text
//! program's threads ── Runtime ──commands──► Worker ── Sessions ─┬─ Sources (backends)
//!                                              ▲                 └─ Recording ── Pipeline ── sink
//!      traced's socket, the control socket ────┘
//! ```

pub mod environment;
mod inbox;
mod memory_guard;
pub mod recording;
pub mod runtime;
pub mod sessions;
pub mod settings;
pub mod sources;
mod turns;
mod worker;
