//! Says from the snapshots of a job's processes whether the job is stuck, and where.
//!
//! ```text
//! watched_process ─► activity ─► collectives ─► verdict ─┐
//!        └─────────► listing ────────────────────────────┴─► diagnosis
//! ```

mod activity;
mod collectives;
pub mod diagnosis;
pub mod listing;
mod names;
mod sentences;
#[cfg(test)]
pub mod tests;
pub mod verdict;
mod waits;
pub mod watched_process;
