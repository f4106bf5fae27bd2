//! A trace that is held in memory, in a form that belongs to no format.
//!
//! An importer fills a `Document` and a `Store`, and hands both to a `FileBuilder`. A whole file
//! is read before any of it is fed on, because files are in no useful order: a launch and its
//! kernel are often half the file apart.

pub mod feed;
mod feed_order;
pub mod launches;
pub mod merged;
pub mod model;
pub mod store;
mod translate;
