//! Keeps `fork` and `exit` apart from our calls into a vendor's library.
//!
//! At exit, the library's destructors would pull its state from under the call. A child that is
//! forked during one would run those destructors on state that is half changed.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::{Duration, Instant};

use crate::os;

/// The longest that a fork waits for a call. Most take well under a millisecond.
const FORK_PATIENCE: Duration = Duration::from_millis(200);
/// The same for an exit, which may come while the library is starting up on many GPUs.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(100);
const RETRY: Duration = Duration::from_millis(2);

/// How many of our threads are in a call, and how many of the program's keep them out.
static INSIDE: AtomicU32 = AtomicU32::new(0);
static BOLTS: AtomicU32 = AtomicU32::new(0);

pub struct Inside(());

/// Waits for any fork to be over. Once the process is exiting, it never returns.
pub fn enter() -> Inside {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.swap(true, SeqCst) {
        // SAFETY: our library is never unloaded, and the child's handler only stores numbers.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(unbolt), Some(in_child)) };
        os::exit::on_exit(before_exit);
    }
    loop {
        INSIDE.fetch_add(1, SeqCst);
        let inside = Inside(());
        if BOLTS.load(SeqCst) == 0 && !os::exit::has_begun() {
            return inside;
        }
        drop(inside);
        thread::sleep(RETRY);
    }
}

/// For a call that may load a library, whose exit handlers must come after ours.
pub fn while_loading<T>(load: impl FnOnce() -> T) -> T {
    let _inside = enter();
    let loaded = load();
    os::exit::on_exit(before_exit);
    loaded
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

extern "C" fn before_fork() {
    bolt(FORK_PATIENCE);
}

extern "C" fn before_exit() {
    bolt(EXIT_PATIENCE);
}

fn bolt(patience: Duration) {
    // The library may fork in one of our calls, and a wait in vain is not worth repeating.
    if BOLTS.fetch_add(1, SeqCst) > 0 && os::exit::has_begun() || os::thread::is_spawned() {
        return;
    }
    let deadline = Instant::now() + patience;
    while INSIDE.load(SeqCst) > 0 && Instant::now() < deadline {
        thread::sleep(POLL);
    }
}

extern "C" fn unbolt() {
    BOLTS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    INSIDE.store(0, SeqCst);
    BOLTS.store(0, SeqCst);
}
