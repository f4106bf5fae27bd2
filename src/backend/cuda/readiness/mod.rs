//! Whether CUPTI can attach now. Attaching waits for all running kernels and holds up the program's
//! launches meanwhile, so beside a persistent kernel it would freeze the program.
//!
//! The driver has two ways to wait for the GPU with a time limit, and neither suits every program.
//! Its other waits, such as the one in `cuMemFree`, hold up the program's launches without a limit.

mod checkpoint_lock;
mod context_events;

use std::time::Duration;

use super::driver::LIBRARY_NAME;
use super::{gpu, graphs};
use crate::os::{self, library::Library};

/// What one way of waiting has found.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Idle,
    Busy,
    /// This way is not open to the program or to its driver.
    Unknown,
    /// The driver refuses, because some tool has attached CUPTI before.
    AttachedBefore,
}

/// Nothing is known to stand in the way of attaching.
pub struct Ready {
    /// This is false if the driver could not be asked.
    pub was_attached_before: bool,
}

/// Waits for the program's GPU work to end. `setting` is `attach_wait`, and the error is a line for
/// the user.
pub fn await_idle_gpus(setting: Option<Duration>) -> Result<Ready, String> {
    // A program that asks for a recording itself would rather wait than go without.
    let seconds = if os::thread::is_spawned() { 2 } else { 30 };
    let patience = setting.unwrap_or(Duration::from_secs(seconds));
    let mut ready = Ready { was_attached_before: false };
    let is_needed = !patience.is_zero() && graphs::has_cuda_started();
    let Some(driver) = is_needed.then(|| Library::already_loaded(LIBRARY_NAME)).flatten() else {
        return Ok(ready);
    };
    // The lock is reported to crash and stall jobs that have several GPUs.
    let ways: &[fn(&Library, Duration) -> Answer] = match (gpu::is_one_of_several(), setting) {
        (false, _) => &[checkpoint_lock::await_idle, context_events::await_idle],
        (true, Some(_)) => &[context_events::await_idle, checkpoint_lock::await_idle],
        (true, None) => &[context_events::await_idle],
    };
    for await_idle in ways {
        match await_idle(&driver, patience) {
            Answer::Idle => break,
            Answer::Busy => return Err(refusal(patience)),
            Answer::Unknown => {}
            Answer::AttachedBefore => ready.was_attached_before = true,
        }
    }
    Ok(ready)
}

fn refusal(patience: Duration) -> String {
    format!(
        "a kernel has been running for {}, and attaching CUPTI would freeze the program until it \
         ends. Record from the program's start, or raise the setting attach_wait. The next session \
         tries again",
        humantime::format_duration(patience)
    )
}
