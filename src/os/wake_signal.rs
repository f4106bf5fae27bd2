//! Wakes a sleeping thread without taking a lock or allocating.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

const CLEAR: u32 = 0;
const RAISED: u32 = 1;

/// A flag that any thread can raise, and that one thread can sleep on.
///
/// A `Condvar` or a channel would do the same, but their senders may lock or allocate, which a
/// thread that is launching a kernel must not do. Raising this flag takes one atomic operation and
/// at most one system call, which never waits.
#[derive(Default)]
pub struct WakeSignal(AtomicU32);

impl WakeSignal {
    /// Ends the current [`Self::wait`], or the next one if no thread is waiting.
    pub fn raise(&self) {
        if self.0.swap(RAISED, Ordering::Release) == CLEAR {
            let _ = futex::wake(&self.0, Flags::PRIVATE, 1);
        }
    }

    /// Sleeps until the flag is raised or `timeout` has passed, and then clears the flag. It may
    /// also return early, so the caller has to check what it is waiting for.
    pub fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // An error means that the flag was already raised, or that the wait timed out or was
        // interrupted.
        let _ = futex::wait(&self.0, Flags::PRIVATE, CLEAR, timeout.as_ref());
        // A swap, unlike a store, makes visible what the raising thread did before it raised.
        self.0.swap(CLEAR, Ordering::Acquire);
    }
}
