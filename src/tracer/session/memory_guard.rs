//! Keeps recordings from taking the last of the memory that a job may use.

use crate::os::memory_limits::{MemoryLimits, Shortage};

/// Our buffers and the vendor's library take under half of this, even when every buffer is full.
const DEFAULT_MIN_FREE_BYTES: u64 = 256 << 20;

/// A recording starts only with its `min_free_memory` left, and ends when half of that is left.
#[derive(Default)]
pub struct MemoryGuard {
    limits: MemoryLimits,
    min_free_bytes: u64,
}

impl MemoryGuard {
    /// The error is a line for the user.
    pub fn for_new_recording(setting: Option<u64>) -> Result<Self, String> {
        let min_free_bytes = setting.unwrap_or(DEFAULT_MIN_FREE_BYTES);
        let limits = MemoryLimits::find();
        match limits.shortage(min_free_bytes) {
            Some(shortage) => Err(format!("this process is not recorded: {}", explain(&shortage))),
            None => Ok(Self { limits, min_free_bytes }),
        }
    }

    /// The error is a line for the user.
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
