//! Samples the GPUs that a recording's process uses: power, clocks, temperature and activity.
//!
//! ```text
//!   in the job                                in `gpufetto record`, or else on a thread of the job
//!   Subscription ── CounterRequest ─────────► Poller ── CounterReader ── NVML, sysfs, Sysman
//!                ◄───────── CounterRound ────
//! ```
//!
//! The job knows which GPUs it uses, and writes their samples into its own trace. If the job can
//! reach a `gpufetto record`, that process calls the vendor's library, so that the calls cannot
//! disturb the job. Only `record` can also sample `kernel_metrics`.

mod amdgpu;
mod call_guard;
#[cfg(feature = "cli")]
pub mod kernel_metrics;
mod nvml;
mod poller;
mod reader;
#[cfg(feature = "cli")]
mod service;
mod subscription;
mod sysman;

use std::time::Duration;

#[cfg(feature = "cli")]
pub use service::serve;
pub use subscription::CounterSubscription;

pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(125);
pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

const MAX_FRAME_BYTES: usize = 16 << 10;

/// The process in which a poller runs. Inside the job, it must leave the vendor's library as the
/// job would find it without us.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PollerLocation {
    Recorder,
    Job,
}

/// Returns the name of the abstract socket on which the `record` with this id takes requests.
fn service_name(recorder: u64) -> String {
    format!("gpufetto-counters/{recorder:016x}")
}
