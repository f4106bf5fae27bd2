//! What one process does with one GPU's memory: its peak, its growth, its failures and its retries.

pub mod failure;
pub mod growth;
pub mod holders;
pub mod retries;
pub mod usage;
