//! Reads files of any format that we know, and hands their records on as those of one trace.
//!
//! ```text
//!                                        ┌─ a Perfetto trace ─► decode ─────────────────────┐
//! paths ─► catalog ─► plan ─► load ──────┤                                                  ├─► Recordings
//!                                        └─ another tool's ───► import ─► correlated ───────┘
//! ```
//!
//! The catalogue looks at the head of each file, the plan groups the files from that alone, and a
//! [`Reader`] then reads each file once. Nothing here knows what is done with the records.

mod catalog;
mod copies;
mod correlated;
pub mod decode;
mod diagnostics;
mod entry;
mod expansion;
mod format;
mod import;
mod load;
mod parallel;
mod plan;
mod reader;
mod source;
pub mod symbols;
mod unsupported;

pub use catalog::{Catalog, FileId};
pub use diagnostics::ReadDiagnostics;
pub use entry::{Entry, FileKind};
pub use load::LoadedFile;
pub use parallel::read_side_by_side;
pub use plan::Plan;
pub use reader::{ReadOptions, Reader};
pub use source::progress_bar;
