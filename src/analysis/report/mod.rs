//! The report, and how it is put together.

pub mod builder;
pub mod contents;
pub mod scope_check;
