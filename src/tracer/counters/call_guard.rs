//! Keeps the program's `fork` and `exit` from overlapping our calls into a vendor's library.
//!
//! At exit, the library's destructors would free the state that a call is using. A child that is
//! forked during a call would later run those destructors on state that is half changed.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::{Duration, Instant};

use crate::os;

/// The longest that a fork waits for a call to return. Most calls take well under a millisecond.
const MAX_FORK_WAIT: Duration = Duration::from_millis(200);
/// The longest that an exit waits. It may come while the library is starting up on many GPUs.
const MAX_EXIT_WAIT: Duration = Duration::from_secs(2);
/// How often a waiting fork or exit checks whether the calls have returned.
const CALL_POLL_INTERVAL: Duration = Duration::from_micros(100);
/// How often a waiting call checks whether the fork is over.
const FORK_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The number of our threads that are in a vendor's library.
static CALLS_IN_PROGRESS: AtomicU32 = AtomicU32::new(0);
/// The number of forks that have begun and not returned. An exit counts as one that never returns.
/// No call starts while this is above zero.
static FORKS_PENDING: AtomicU32 = AtomicU32::new(0);

/// While this exists, its thread may call a vendor's library, and forks and exits wait for it.
pub struct CallGuard(());

/// Waits until no fork is in progress. Once the process is exiting, this never returns.
pub fn enter() -> CallGuard {
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.swap(true, SeqCst) {
        // SAFETY: our library is never unloaded, and the child's handler only stores numbers.
        unsafe {
            libc::pthread_atfork(
                Some(before_fork),
                Some(after_fork_in_parent),
                Some(after_fork_in_child),
            )
        };
        os::exit::on_exit(before_exit);
    }
    loop {
        CALLS_IN_PROGRESS.fetch_add(1, SeqCst);
        let guard = CallGuard(());
        if FORKS_PENDING.load(SeqCst) == 0 && !os::exit::has_begun() {
            return guard;
        }
        drop(guard);
        thread::sleep(FORK_POLL_INTERVAL);
    }
}

/// Guards a call that may load a library. Exit handlers run in reverse order, so ours is then
/// registered again, in order to run before any that the library has just registered.
pub fn while_loading<T>(load: impl FnOnce() -> T) -> T {
    let _guard = enter();
    let loaded = load();
    os::exit::on_exit(before_exit);
    loaded
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        CALLS_IN_PROGRESS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn before_fork() {
    block_calls_and_wait(MAX_FORK_WAIT);
}

extern "C" fn before_exit() {
    block_calls_and_wait(MAX_EXIT_WAIT);
}

/// Keeps new calls from starting, and waits up to `limit` for those in progress to return.
fn block_calls_and_wait(limit: Duration) {
    let was_blocked = FORKS_PENDING.fetch_add(1, SeqCst) > 0;
    // The exit handler is registered several times, and only its first run needs to wait.
    if was_blocked && os::exit::has_begun() {
        return;
    }
    // The library may itself fork during one of our calls, and that call cannot wait for itself.
    if os::thread::is_spawned() {
        return;
    }
    let deadline = Instant::now() + limit;
    while CALLS_IN_PROGRESS.load(SeqCst) > 0 && Instant::now() < deadline {
        thread::sleep(CALL_POLL_INTERVAL);
    }
}

extern "C" fn after_fork_in_parent() {
    FORKS_PENDING.fetch_sub(1, SeqCst);
}

extern "C" fn after_fork_in_child() {
    CALLS_IN_PROGRESS.store(0, SeqCst);
    FORKS_PENDING.store(0, SeqCst);
}
