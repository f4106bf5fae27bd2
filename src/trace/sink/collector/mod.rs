//! Both ends of the socket between traced processes and `gpufetto record`, which writes the file.
//!
//! Because only `record` writes, a process that dies cannot damage the packets of another, and
//! compression runs outside the traced program.

mod client;
#[cfg(feature = "cli")]
mod failure_copies;
#[cfg(feature = "cli")]
mod own_sink;
#[cfg(feature = "cli")]
mod server;

pub use client::{CollectorSink, DirectConnection};
#[cfg(feature = "cli")]
pub use failure_copies::FailureCopy;
#[cfg(feature = "cli")]
pub use server::{
    BundleSource, BundleStore, CollectedRecordings, CollectorMonitor, CollectorServer,
};
