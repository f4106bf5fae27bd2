//! A whole trace in memory.

pub mod builder;
pub mod call_tree;
pub mod collectives;
pub mod kinds;
pub mod launches;
pub mod open_ranges;
pub mod range_tree;
pub mod rows;
pub mod schedule;
