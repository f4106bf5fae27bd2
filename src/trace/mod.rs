//! The trace model that recording and reading share: records, and their way into packets.
//!
//! This code also runs inside the traced job, so its state is bounded. It knows no vendor, no other
//! tool's file format and no analysis.

pub mod activity;
pub mod correlate;
pub mod encode;
pub mod pipeline;
pub mod proto;
pub mod sink;
