//! Both ends of the socket between traced processes and `gpufetto record`, which owns the file.
//!
//! With one writer, a process that dies cannot tear another's packets, and
//! compression runs outside the program.

mod client;
#[cfg(feature = "cli")]
mod server;

pub use client::CollectorSink;
#[cfg(feature = "cli")]
pub use server::{Collected, Collector};
