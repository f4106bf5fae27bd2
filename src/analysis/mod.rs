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

mod assembly;
mod call_tree;
pub mod collectives;
mod collector;
mod cover;
mod critical_path;
mod diff;
mod digest;
mod findings;
mod flames;
mod gauges;
mod idle;
mod idle_totals;
mod kinds;
mod launches;
mod line_changes;
mod lines;
mod open_ranges;
mod phrases;
mod presence;
mod profile;
mod range_tree;
mod repetition;
mod report;
mod schedule;
mod shapes;
mod short_names;
mod steps;
mod sync_totals;
mod syncs;
mod tables;
mod totals;
mod view;
mod warnings;
mod waste;
mod worker;

pub use assembly::{Assembly, Part};
pub use call_tree::Source;
pub use collector::Collector;
pub use diff::{Diff, Side, Status};
pub use flames::Flame;
pub use gauges::CounterMeans;
pub use idle_totals::LaneIdle;
pub use lines::LineTotal;
pub use profile::Topic;
pub use report::{Report, StepTimes};
pub use short_names::ShortNames;
pub use tables::Tables;
pub use totals::RangeTotal;
pub use view::Scope;
pub use warnings::{Warning, on_reading};
