//! Records to figures, findings and differences. It knows no file format.
//!
//! ```text
//! collector ─► tables ─► view ─┬─► idle, warnings ───────────────────────┬─► assembly ─► report
//!                              └─► workers ─┬─► waste ─► findings ──────┤
//!                                           ├─► critical path, gauges ──┤
//!                                           ├─► digest ─► totals, lines ┤
//!                                           ├─► collectives ────────────┘
//!                                           └─► profile ─► diff
//! ```

mod diff;
mod findings;
mod interval_map;
pub mod ranks;
mod report;
mod short_names;
mod tables;
mod timeline;
mod totals;
mod warnings;

pub use diff::compare::{Diff, Side, Status};
pub use diff::profile::Topic;
pub use report::builder::{Assembly, Part};
pub use report::contents::{Report, StepTimes};
pub use short_names::ShortNames;
pub use tables::builder::Collector;
pub use tables::call_tree::Source;
pub use tables::rows::Tables;
pub use timeline::counters::CounterMeans;
pub use timeline::view::Scope;
pub use totals::flames::Flame;
pub use totals::idle::LaneIdle;
pub use totals::lines::LineTotal;
pub use totals::work::RangeTotal;
pub use warnings::{Warning, on_reading};
