//! Other tools' files to activity records.
//!
//! ```text
//! JSON ─► stream ─► kineto | rocprof ─► document ─► plan ─► translate ─► feed ─► a Receiver
//! ```

mod collective;
mod document;
mod feed;
mod file;
mod json;
mod kineto;
mod plan;
mod rocprof;
mod store;
mod stream;
mod translate;

pub use feed::{Imported, Receiver};
pub use file::read_json;
