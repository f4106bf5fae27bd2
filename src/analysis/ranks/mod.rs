//! Compares ranks: which of their kernels belong to one collective, and who kept whom waiting.
//!
//! All ranks leave a collective at about the same time. So the rank whose kernel was shortest came
//! last, and the length of that kernel is the time that the data took. This needs no common clock.
//!
//! ```text
//! from_tables ─┐                      ┌─► lateness ─► stragglers, rotation   (for `report`)
//!              ├─► rank ─► matching ──┼─► totals, exposure, absences         (for `report`)
//! scan ────────┘              ▲       └─► clocks                             (for `convert`)
//!                     by_order, by_time
//! ```

pub mod absences;
mod by_order;
mod by_time;
pub mod clocks;
pub mod exposure;
pub mod from_tables;
pub mod lateness;
pub mod matching;
pub mod rank;
pub mod rotation;
pub mod scan;
pub mod step_breakdown;
pub mod stragglers;
pub mod totals;
