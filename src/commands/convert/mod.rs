//! `gpufetto convert`: makes one new trace of any inputs.
//!
//! ```text
//!          ┌─ any is a system trace ─► machines ───────────────────────────────────────────┐
//! inputs ──┤                                                                               ├─► file
//!          └─ otherwise ─► Reader ─► time_cut ─► rank_filter ─► last_rank ─► rewriter ─────┘
//! ```
//!
//! With `--annotate`, that trace is analysed, and written once more with the overlay.

pub(super) mod analysed;
mod annotate;
mod command;
pub(super) mod in_memory;
mod inputs;
mod last_rank;
mod machines;
mod options;
mod plain;
mod rank_filter;
mod rewriter;
mod time_cut;

pub use command::convert;
pub use options::ConvertOptions;
pub use plain::write_trace;
