//! A GPU tracer native to [Perfetto](https://perfetto.dev), for NVIDIA, AMD and Intel GPUs.
//!
//! The command line traces unmodified programs. This library is for a program
//! that wants to choose when it is traced, or to say what it is doing:
//!
//! ```
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("step.pftrace");
//! let recording = gpufetto::record(&path, "")?;
//! for step in 0..3 {
//!     let _range = gpufetto::range("step");
//!     // Kernels launched here are recorded, and the range is drawn over them.
//!     gpufetto::counter("loss", 1.0 / f64::from(step + 1));
//! }
//! recording.finish()?;
//! # assert!(path.exists());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`register`] makes the program a data source of the system's `traced` instead,
//! at no cost until a session starts. [`Accelerator`] adds a kind of device that
//! gpufetto has no backend for.
//!
//! # Features
//! - `cli` (default): the command line. Libraries should set `default-features = false`.
//! - `tracing`: `Layer`, which records the spans and events of the `tracing` crate.

// Without the command line, the parts that only it uses are unreachable.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
mod analysis;
#[cfg(feature = "cli")]
mod commands;
#[cfg(feature = "cli")]
mod interface;
mod os;
#[cfg(feature = "cli")]
mod read;
#[cfg(feature = "cli")]
mod text;
mod trace;
mod tracer;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use interface::{command_line, test_support};
pub use tracer::api::accelerator::{Accelerator, Launch, Work, now};
#[cfg(feature = "tracing")]
pub use tracer::api::layer::Layer;
pub use tracer::api::{
    Error, Range, Recording, counter, is_recording, mark, range, record, register, trigger,
};

/// The version of this library, followed by its commit if it was built from Git.
pub const VERSION: &str = env!("GPUFETTO_VERSION");

/// What `log!` expands to, here and in the command line.
#[doc(hidden)]
pub mod __log_support {
    pub use crate::os::log::{Level, is_shown, show};
}

/// Property tests run the same cases every time, so that a failure repeats.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x6770_7566),
        failure_persistence: None,
        ..Config::default()
    }
}
