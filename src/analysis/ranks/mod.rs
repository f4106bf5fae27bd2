//! Compares ranks: which of their kernels belong to one collective, and who kept whom waiting.
//!
//! All ranks leave a collective at about the same time. So the rank whose kernel was shortest came
//! last, and the length of that kernel is the time that the data took. This needs no common clock.
//!
//! ```text
//! from_tables ─┐                      ┌─► totals, stragglers, absences   (for `report`)
//!              ├─► rank ─► matching ──┤
//! scan ────────┘                      └─► clocks                         (for `convert`)
//! ```

pub mod absences;
pub mod clocks;
pub mod from_tables;
pub mod matching;
pub mod rank;
pub mod scan;
pub mod step_breakdown;
pub mod stragglers;
pub mod totals;
