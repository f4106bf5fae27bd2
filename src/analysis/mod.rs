//! Records to figures, findings and differences. It knows no file format.
//!
//! ```text
//! collector ─► tables ─► view ─┬─► totals, idle totals, warnings ──────────────┬─► report
//!                              └─► workers and their steps ─┬─► waste ─► findings ─┤
//!                                                           ├─► critical path ─────┘
//!                                                           └─► profile ─► diff
//! ```

mod collector;
mod cover;
mod critical_path;
mod diff;
mod findings;
mod idle;
mod idle_totals;
mod kinds;
mod profile;
mod range_tree;
mod repetition;
mod report;
mod schedule;
mod short_names;
mod stacks;
mod steps;
mod syncs;
mod tables;
mod totals;
mod view;
mod warnings;
mod waste;
pub mod words;
mod worker;

pub use collector::Collector;
pub use diff::{Diff, Side, Status};
pub use idle_totals::LaneIdle;
pub use profile::Topic;
pub use report::{Report, StepTimes};
pub use short_names::ShortNames;
pub use tables::Tables;
pub use totals::RangeTotal;
pub use view::Scope;
pub use warnings::{Warning, on_reading};
