//! The operating system, as a guest in someone else's process has to use it.

pub mod clock;
pub mod exit;
pub mod fd;
pub mod library;
pub mod log;
pub mod memory;
pub mod memory_limits;
pub mod pci;
pub mod per_process;
pub mod process;
pub mod redirect;
pub mod stderr;
pub mod thread;
mod time_limit;
mod wake_signal;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

pub use stderr::warn;
pub use time_limit::TimeLimit;
pub use wake_signal::WakeSignal;

/// Runs `body` so that a panic of ours never unwinds into the program.
pub fn contain<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// Locks `mutex` even if a contained panic poisoned it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether `condition` comes true in time.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// A number that differs between calls, processes and machines.
pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    // A forked child inherits the hasher's keys.
    RandomState::new().hash_one((std::process::id(), clock::now()))
}
