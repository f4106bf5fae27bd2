//! Ends tracing before a process launches work on more GPUs than its SDK can trace safely.
//!
//! The GPUs are counted as they get work, because each rank of a job often sees all of a node's
//! GPUs and uses only one.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::tool::Tool;
use crate::tracer::intake::Intake;

/// The GPUs on which the current session has traced work.
#[derive(Default)]
pub struct TracedGpus {
    /// This has a bit for each of HIP's ordinals.
    bits: AtomicU64,
    has_reported: AtomicBool,
}

impl TracedGpus {
    pub fn clear(&self) {
        self.bits.store(0, Relaxed);
        self.has_reported.store(false, Relaxed);
    }

    /// Adds the GPU of a launch that is about to begin. If it is one too many, this stops the
    /// context at once, so that the SDK does not trace that launch.
    pub fn add(&self, device: u32, tool: &Tool, intake: &Intake) {
        let bit = 1 << (device % u64::BITS);
        let mut refusal = None;
        let _ = self.bits.fetch_update(Relaxed, Relaxed, |bits| {
            if bits & bit != 0 {
                return None;
            }
            refusal = tool.faults.check_gpu_count(bits.count_ones() + 1).err();
            if refusal.is_none() { Some(bits | bit) } else { None }
        });
        let Some(why) = refusal else { return };
        tool.stop_tracing(intake);
        if !self.has_reported.swap(true, Relaxed) {
            intake.report_gap(format!("HIP is not traced from here on: {why}"));
        }
    }
}
