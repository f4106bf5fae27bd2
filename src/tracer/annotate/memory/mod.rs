//! Records who allocates a GPU's memory: the calls into the driver, and the blocks of PyTorch's
//! allocator.

pub mod driver_calls;
mod hook;
mod pytorch;
mod retries;

use std::sync::atomic::AtomicBool;

pub use hook::AllocatorHook;

use crate::os::clock;
use crate::trace::activity::DeviceId;
use crate::trace::activity::memory::{CacheTotals, Failure, MemoryChange};
use crate::tracer::intake::{Intake, JournalEntry};

pub static WANTS_MEMORY: AtomicBool = AtomicBool::new(false);

/// The questions that a vendor's runtime has to answer. They are asked on the program's threads.
pub trait MemoryRuntime {
    /// Returns the GPU that has this number in the runtime.
    fn device(number: u32) -> Option<DeviceId>;

    /// Returns how much is free on the calling thread's GPU.
    fn free_bytes() -> Option<u64>;
}

/// Records that the calling thread could not get `bytes`, and has the worker write that out at once,
/// since the job may die of it. There are `totals` if the request was PyTorch's.
#[cold]
fn record_failure<R: MemoryRuntime>(
    device: DeviceId,
    bytes: Option<u64>,
    totals: Option<CacheTotals>,
    intake: &'static Intake,
) {
    let time = clock::now();
    let stack = super::on_allocation(time, intake);
    let failure = Failure { requested_bytes: bytes, free_bytes: R::free_bytes() };
    let change = Box::new(MemoryChange::Failed { device, failure, totals });
    intake.write(&[], JournalEntry::Memory { time, stack, change });
    intake.wake_worker();
}
