//! The report: what it contains, and how it is put together from groups of inputs.

pub mod builder;
pub mod contents;
pub mod memory_picture;
pub mod partial;
