//! What `convert`, `report` and `diff` do: each joins reading to the encoder or to the analysis.

pub mod convert;
pub mod report;
