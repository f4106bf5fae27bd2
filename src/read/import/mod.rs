//! Other tools' files to activity records.
//!
//! ```text
//! JSON ───► kineto | rocprof ─┬─► document ─► xla | unitrace ─► merged ─► links ─► feed ─┐
//! XPlane ─► xplane ───────────┘                                                          ├─► a Receiver
//! SQLite ─► database::{nsys | rocpd} ────────────────────────────────────────────────────┘
//! ```

mod collective;
mod database;
mod document;
mod feed;
mod file;
mod flows;
mod json;
mod kineto;
mod links;
mod mend;
mod merged;
mod plan;
mod rocprof;
mod store;
mod stream;
mod trace;
mod translate;
mod unitrace;
mod xla;
mod xplane;

#[allow(unused_imports)]
pub use {
    database::identify_database, file::identify_json, trace::FileIdentity, xplane::identify_xplane,
};

pub use database::{read_database, read_database_at};
pub use file::{is_json_trace, read_json, read_xplane};
pub use trace::{
    FeedOptions, ImportedFile, ImportedTrace, ReadError, ReadWarning, Receiver, TraceSummary,
};
