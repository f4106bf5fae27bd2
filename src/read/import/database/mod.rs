//! Reads a profiler's SQLite tables in order of time.
//!
//! SQLite sorts the rows on disk, so memory does not grow with the size of the file.

pub mod columns;
pub mod kernels;
pub mod lookup;
pub mod merge;
pub mod span;
pub mod tables;
