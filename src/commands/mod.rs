//! What the commands that read files do. Each joins reading to the analysis or to the encoder.
//!
//! They return data, and the command line turns that into text.

pub mod convert;
pub mod diff;
mod look_ahead;
pub mod open;
mod outputs;
pub mod overview;
pub mod record;
pub mod report;
pub mod stacks;
mod trend;
