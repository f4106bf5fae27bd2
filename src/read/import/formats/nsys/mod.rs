//! Nsight Systems' export to SQLite.
//!
//! Its times count from the start of the session, and most of its names are ids in one table of
//! strings.

pub mod export;
mod rows;
pub mod schema;
pub mod session;
