//! Reads JSON that is too large to hold in memory, and that is not quite valid.
//!
//! A general parser will not do: numbers must keep every digit, names may have invalid UTF-8 and
//! raw control characters, and `NaN` is a value.

pub mod keys;
pub mod numbers;
mod repair;
pub mod scanner;
pub mod stream;
