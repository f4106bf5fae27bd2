//! Records who allocates a GPU's memory: the calls into the driver, and the blocks of PyTorch's
//! allocator.

pub mod driver_calls;
mod hook;
mod pytorch;
mod retries;

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

pub use hook::AllocatorHook;

use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::DeviceId;
use crate::trace::activity::memory::{CacheTotals, Failure, MemoryChange, MemoryEvent};
use crate::trace::pipeline::FailureCopier;
use crate::tracer::intake::{Intake, JournalEntry};

pub static WANTS_MEMORY: AtomicBool = AtomicBool::new(false);
/// The lock is held only to copy or to replace the list.
static FAILURE_COPIERS: PerProcess<Mutex<Vec<Arc<FailureCopier>>>> = PerProcess::empty();

/// The questions that a vendor's runtime has to answer. They are asked on the program's threads.
pub trait MemoryRuntime {
    /// Returns the GPU that has this number in the runtime.
    fn device(number: u32) -> Option<DeviceId>;

    /// Returns how much is free on the calling thread's GPU.
    fn free_bytes() -> Option<u64>;
}

/// Sets the recordings to which a thread that cannot get memory sends a copy of its failure.
pub fn set_failure_copiers(copiers: Vec<Arc<FailureCopier>>) {
    let earlier = mem::replace(&mut *lock(FAILURE_COPIERS.get_or_init(Mutex::default)), copiers);
    // Dropping a copier may close its socket, which is done without the lock.
    drop(earlier);
}

/// Records that the calling thread could not get `bytes`, and gets that out of the process at once,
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
    let change = MemoryChange::Failed { device, failure, totals };
    let thread = Some(os::thread::current());
    let event = MemoryEvent { time, thread, stack: stack.clone(), change: change.clone() };
    intake.write(&[], JournalEntry::Memory { time, stack, change: Box::new(change) });
    intake.wake_worker();
    let copiers = FAILURE_COPIERS.get().map(|copiers| lock(copiers).clone()).unwrap_or_default();
    copiers.iter().for_each(|copier| copier.send(&event));
}
