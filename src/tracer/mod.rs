//! The code that runs inside the traced job.
//!
//! It is a guest there. It never panics across FFI, blocks the job's threads, writes to the job's
//! standard output, or drops a record without counting it.

pub mod annotate;
#[warn(missing_docs)]
pub mod api;
pub mod backend;
pub mod counters;
mod inject;
pub mod intake;
pub mod sampler;
pub mod session;
mod snapshot;
