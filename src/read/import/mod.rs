//! Reads other tools' files as the activity records that a live recording makes.
//!
//! ```text
//!                          ┌─ chrome ─► kineto, xla, unitrace, proton ─┐
//! JSON ───► json_file ─────┴─ rocprofv3 ───────────────────────────────┼─► document ─┐
//! XSpace ─► xplane ─► xla ─────────────────────────────────────────────┘             ├─► records
//! SQLite ─► database_file ─► nsys or rocpd ──────────────────────────────► database ─┘
//! ```
//!
//! `formats` has one importer for each format, and only an importer knows the names of its
//! format's keys, args and tables. The other folders serve all of them: `json` scans text,
//! `document` holds a trace in memory and feeds it in order of time, and `database` does the same
//! for tables that stay on disk.

mod cache;
mod database;
mod document;
mod formats;
mod interface;
mod json;
mod limits;
mod process;
mod time_shift;

pub use formats::database_file::{identify_database, read_database, read_database_at};
pub use formats::json_file::{identify_json, is_json_trace, read_json};
pub use formats::xplane::{identify_xplane, read_xplane};
pub use interface::{
    FeedOptions, FileIdentity, ImportedFile, ReadError, ReadWarning, RecordReceiver, TraceSummary,
};
