//! Samples the GPUs that a recording's process uses: power, clocks, temperature and activity.
//!
//! ```text
//!   in the job                                in `gpufetto record`, or else on a thread of the job
//!   Subscription ── CounterRequest ─────────► Poller ── Meter ── NVML, sysfs or Sysman
//!                ◄───────── CounterRound ────
//! ```
//!
//! The job knows which GPUs it uses, and writes their samples into its own trace. The calls into
//! a vendor's library are made by `record` wherever there is one, so they cannot disturb the job.

mod amdgpu;
mod gate;
mod meter;
mod nvml;
mod poller;
#[cfg(feature = "cli")]
mod service;
mod subscription;
mod sysman;

use std::time::Duration;

#[cfg(feature = "cli")]
pub use service::serve;
pub use subscription::Subscription;

pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(125);
pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

const MAX_FRAME: usize = 16 << 10;

/// The process in which a poller runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Host {
    Recorder,
    Job,
}

/// The name of the abstract socket on which the `record` that has this id takes requests.
fn service_name(recorder: u64) -> String {
    format!("gpufetto-counters/{recorder:016x}")
}
