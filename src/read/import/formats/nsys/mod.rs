//! Nsight Systems' export to SQLite.
//!
//! Its times count from the start of the session, and most of its names are ids in one table of
//! strings.

mod annotations;
pub mod export;
mod memory;
mod rows;
mod samples;
mod sampling;
pub mod schema;
pub mod session;
