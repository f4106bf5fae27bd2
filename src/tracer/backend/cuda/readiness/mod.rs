//! Decides whether CUPTI can attach now. Attaching waits for all running kernels and holds up the
//! program's launches meanwhile, so beside a persistent kernel it would freeze the program.
//!
//! The driver has two ways to wait for the GPU with a time limit, and neither suits every program.
//! Its other waits, such as the one in `cuMemFree`, hold up the program's launches without a limit.

mod checkpoints;
mod context_events;

use std::time::Duration;

use super::driver::LIBRARY_NAME;
use super::{gpu, graphs};
use crate::os::{self, library::Library};

/// What one way of waiting has found.
#[derive(PartialEq, Eq)]
enum GpuState {
    Idle,
    Busy,
    /// This way of waiting does not suit the program, or its driver lacks it.
    Unknown,
}

/// The result of a check that found no reason not to attach.
pub struct Ready {
    /// Whether any tool, gpufetto included, is known to have attached CUPTI before.
    pub was_attached_before: bool,
}

/// Waits for the program's GPU work to end. `setting` is `attach_wait`, and the error is a message
/// for the user.
pub fn await_idle_gpus(setting: Option<Duration>) -> Result<Ready, String> {
    // On a program's own thread, the program has asked for the recording, and would rather wait
    // than go without it.
    let seconds = if os::thread::is_spawned() { 2 } else { 30 };
    let timeout = setting.unwrap_or(Duration::from_secs(seconds));
    let is_needed = !timeout.is_zero() && graphs::has_cuda_started();
    let driver = if is_needed { Library::already_loaded(LIBRARY_NAME) } else { None };
    let Some(driver) = driver else {
        return Ok(Ready { was_attached_before: false });
    };
    let was_attached_before = checkpoints::has_cupti_been_attached(&driver);
    // The checkpoint lock is reported to crash and stall jobs that have several GPUs. For those, it
    // is the last resort, and only if the user has set `attach_wait`.
    let checks: &[fn(&Library, Duration) -> GpuState] = match (gpu::is_one_of_several(), setting) {
        (false, _) => &[checkpoints::await_idle, context_events::await_idle],
        (true, Some(_)) => &[context_events::await_idle, checkpoints::await_idle],
        (true, None) => &[context_events::await_idle],
    };
    let mut states = checks.iter().map(|await_idle| await_idle(&driver, timeout));
    if states.find(|state| *state != GpuState::Unknown) == Some(GpuState::Busy) {
        return Err(refusal(timeout));
    }
    Ok(Ready { was_attached_before })
}

fn refusal(timeout: Duration) -> String {
    format!(
        "a kernel has been running for {}, and attaching CUPTI would freeze the program until it \
         ends. Record from the program's start, or raise the setting attach_wait. The next session \
         tries again",
        humantime::format_duration(timeout)
    )
}
