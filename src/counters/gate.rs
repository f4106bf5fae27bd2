//! Keeps `fork` and `exit` apart from our calls into a vendor's library.
//!
//! A child that is forked during one inherits the library's lock held, and hangs when it uses the
//! library itself. At exit, the library's destructors would pull its state from under the call.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::{Duration, Instant};

use crate::os;

/// The longest that the program waits for a call. Most take well under a millisecond.
const PATIENCE: Duration = Duration::from_millis(200);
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
        unsafe { libc::pthread_atfork(Some(bolt), Some(unbolt), Some(in_child)) };
        os::exit::on_exit(bolt);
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
    os::exit::on_exit(bolt);
    loaded
}

impl Drop for Inside {
    fn drop(&mut self) {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

extern "C" fn bolt() {
    // The library may fork in one of our calls, and a wait in vain is not worth repeating.
    if BOLTS.fetch_add(1, SeqCst) > 0 && os::exit::has_begun() || os::thread::is_spawned() {
        return;
    }
    let deadline = Instant::now() + PATIENCE;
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
