//! Turns records into figures, findings and differences.
//!
//! The analysis knows no file format, and never parses text that was made for people. Each folder
//! uses only those to its left:
//!
//! ```text
//!                                  ┌─► totals ─────────────┐
//! tables ─► timeline ─► kernels, ──┼─► ranks ─► findings ──┴─► report, overlay
//!                       memory,    └─► diff
//!                       hang
//! ```

mod diff;
mod findings;
mod hang;
mod interval_map;
mod kernels;
mod memory;
mod overlay;
mod ranks;
mod report;
mod scope;
mod scope_check;
mod short_names;
mod statistics;
mod tables;
#[cfg(test)]
mod test_job;
mod time_span;
mod timeline;
mod totals;
mod trend;
mod warnings;

pub use diff::bounds::BoundChange;
pub use diff::changes::Change;
pub use diff::compare::{Diff, DiffInput};
pub use diff::memory::PeakChange;
pub use diff::noise::ChangeStatus;
pub use diff::profile::ChangeKind;
pub use diff::step_change::StepChange;
pub use findings::common::finding::Finding;
pub use hang::diagnosis::{Diagnosis, StackGroup};
pub use hang::listing::{ProcessListing, SequenceListing, ThreadListing};
pub use hang::verdict::Verdict;
pub use kernels::metrics::verdict::{Bound, Figure, KernelMetrics};
pub use memory::usage::{Measure, MemoryUsage};
pub use overlay::first_view::{Destination, FirstView, Row};
pub use overlay::source_lines::MissingSourceLines;
pub use overlay::tracks::overlay_tracks;
pub use ranks::clocks::{ClockCorrection, clock_corrections};
pub use ranks::matching::{MatchedCollective, Matcher, Matches};
pub use ranks::scan::CollectiveScan;
pub use report::builder::ReportBuilder;
pub use report::contents::{Report, Totals};
pub use report::memory_picture::MemoryPicture;
pub use report::partial::{PartialReport, ReportOptions};
pub use scope::Scope;
pub use short_names::ShortNames;
pub use tables::builder::TableBuilder;
pub use tables::call_tree::SourceLine;
pub use tables::kernel_classes::KernelClass;
pub use tables::rows::Tables;
pub use timeline::counters::CounterMeans;
pub use timeline::graph_sampling::{GraphSampling, SamplingCost};
pub use timeline::phase_times::PhaseTime;
pub use timeline::phases::Phase;
pub use timeline::step_picture::{RowSubject, StepPicture};
pub use timeline::step_times::StepTimes;
pub use timeline::worker::WorkerId;
pub use totals::flames::{FlameBox, FlameKind};
pub use totals::idle::IdleTotal;
pub use totals::idle_stacks::IdleLine;
pub use totals::lines::LineTotal;
pub use totals::ranges::RangeTotal;
pub use trend::{Level, Trend, TrendWindow};
pub use warnings::Warning;
