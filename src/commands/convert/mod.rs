//! `gpufetto convert`: makes one new trace of any inputs.
//!
//! ```text
//!          ┌─ any is a system trace ─► machines ───────────────────────────────────────────┐
//! inputs ──┤                                                                               ├─► file
//!          └─ otherwise ─► Reader ─► time_cut ─► rank_filter ─► last_rank ─► rewriter ─────┘
//! ```

mod command;
mod inputs;
mod last_rank;
mod machines;
mod options;
mod rank_filter;
mod rewriter;
mod time_cut;

pub use command::{convert, write_trace};
pub use options::ConvertOptions;
