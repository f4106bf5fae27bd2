//! Access to the operating system for code that runs inside someone else's process.
//!
//! The traced program may fork, exit, close our descriptors or replace its standard error at any
//! moment, and its signals are its own. These modules keep working through that, and keep gpufetto
//! from disturbing the program.

pub mod cgroup;
pub mod clock;
pub mod exit;
pub mod fd;
pub mod gpu_numbering;
pub mod library;
pub mod loaded_object;
pub mod log;
pub mod memory;
pub mod memory_copier;
pub mod memory_limits;
pub mod nvidia;
pub mod pci;
pub mod per_process;
pub mod process;
pub mod rank;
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

/// Runs `body`, and returns `fallback` if it panics, so that a panic of ours never unwinds into
/// the program.
pub fn catch_panic<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(fallback)
}

/// Locks `mutex` even if a contained panic poisoned it.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Polls `condition`, and returns whether it became true within `limit`.
pub fn poll_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Returns a number that differs between calls, processes and machines. It is meant for ids, and
/// is not fit for secrets.
pub fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    // A forked child inherits the hasher's keys, so the pid and the time are hashed in.
    RandomState::new().hash_one((std::process::id(), clock::now()))
}
