//! Starts and stops sessions, and connects the backends to each session's sink.
//!
//! A session is one stretch of recording into one trace. It can be asked for by `gpufetto record`,
//! by `traced` or by the program itself, and several can run at once. They share one collection of
//! records from the backends.
//!
//! The worker is the one thread that does all slow work. The program's threads reach it through the
//! `Runtime`.
//!
//! ```text
//! program's threads ── Runtime ──┐                          ┌─ Sources (the backends)
//! traced's socket ───────────────┼─ inbox ─► WorkerState ── Sessions
//! the control socket ────────────┘                          └─ ActiveSession ── Pipeline ── sink
//! ```

mod active_session;
pub mod backends;
mod control;
pub mod environment;
mod inbox;
mod memory_guard;
pub mod request;
pub mod runtime;
pub mod sessions;
pub mod settings;
mod timed_mutex;
mod worker;
