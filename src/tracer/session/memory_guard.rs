//! Keeps sessions from taking the last of the memory that a job may use.

use crate::os::memory_limits::{MemoryLimits, Shortage};

/// Our buffers and the vendor's library take under half of this, even when every buffer is full.
const DEFAULT_MIN_FREE_BYTES: u64 = 256 << 20;

/// Watches the job's memory limits for one session. A session starts only if `min_free_memory` is
/// free, and it ends when less than half of that is left.
#[derive(Default)]
pub struct MemoryGuard {
    limits: MemoryLimits,
    min_free_bytes: u64,
}

impl MemoryGuard {
    /// Returns a guard for a session with this `min_free_memory`, or a message for the user if too
    /// little is free.
    pub fn for_new_session(setting: Option<u64>) -> Result<Self, String> {
        let min_free_bytes = setting.unwrap_or(DEFAULT_MIN_FREE_BYTES);
        let limits = MemoryLimits::find();
        match limits.shortage(min_free_bytes) {
            Some(shortage) => Err(format!("this process is not recorded: {}", explain(&shortage))),
            None => Ok(Self { limits, min_free_bytes }),
        }
    }

    /// Returns a message for the user if the session has to end.
    pub fn check(&self) -> Result<(), String> {
        match self.limits.shortage(self.min_free_bytes / 2) {
            Some(shortage) => Err(format!("the recording ends here: {}", explain(&shortage))),
            None => Ok(()),
        }
    }
}

fn explain(shortage: &Shortage) -> String {
    format!(
        "the job has only {} MiB of memory left under {}, and recording could get it killed. \
         Raise that limit, or lower the setting min_free_memory",
        shortage.free_bytes >> 20,
        shortage.limit
    )
}
