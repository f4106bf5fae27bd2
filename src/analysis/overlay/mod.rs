//! Puts the report's answers on the timeline: as tracks to add to the trace, and as the place and
//! the rows to show first.
//!
//! While the tables are in memory, [`facts`] keeps what the report's own figures leave out. Once the
//! report is finished, [`tracks`] and [`first_view`] are made from the two together.

mod busy_rows;
pub mod facts;
mod finding_slices;
pub mod first_view;
pub mod source_lines;
mod titles;
pub mod tracks;
mod waits;
pub mod worker_timeline;
