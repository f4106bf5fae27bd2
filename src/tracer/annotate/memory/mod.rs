//! Records who allocates a GPU's memory: the calls into the driver, and the blocks of PyTorch's
//! allocator.

pub mod driver_calls;
mod hook;
mod pytorch;
mod retries;

use std::sync::atomic::AtomicBool;

pub use hook::AllocatorHook;

use crate::trace::activity::memory::{CacheTotals, Failure, MemoryChange};
use crate::trace::activity::{DeviceId, Nanos, Stack};
use crate::tracer::intake::{Intake, JournalEntry};

pub static WANTS_MEMORY: AtomicBool = AtomicBool::new(false);

/// The questions that a vendor's runtime has to answer. They are asked on the program's threads.
pub struct MemoryRuntime {
    /// Returns the GPU that has this number in the runtime.
    pub device: fn(u32) -> Option<DeviceId>,
    /// Returns how much is free on the calling thread's GPU.
    pub free_bytes: fn() -> Option<u64>,
}

/// A request for memory that could not be met.
struct FailedRequest {
    time: Nanos,
    device: DeviceId,
    bytes: Option<u64>,
    totals: Option<CacheTotals>,
    stack: Option<Stack>,
}

impl FailedRequest {
    /// Records the failure, and has the worker write it out at once, since the job may die of it.
    #[cold]
    fn record(self, runtime: &MemoryRuntime, intake: &'static Intake) {
        let Self { time, device, bytes, totals, stack } = self;
        let failure = Failure { requested_bytes: bytes, free_bytes: (runtime.free_bytes)() };
        let change = Box::new(MemoryChange::Failed { device, failure, totals });
        intake.write(&[], JournalEntry::Memory { time, stack, change });
        intake.hurry();
    }
}
