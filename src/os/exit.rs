//! The process's exit, beside which no vendor's library may be torn down.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

static MAIN_THREAD_HAS_ENDED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// `exit` destroys its caller's thread-locals before it runs any handler.
    static SENTINEL: Sentinel = const { Sentinel };
}

struct Sentinel;

impl Drop for Sentinel {
    fn drop(&mut self) {
        if super::thread::current().0 == std::process::id() {
            MAIN_THREAD_HAS_ENDED.store(true, Ordering::SeqCst);
        }
    }
}

/// Lets [`has_begun`] notice an exit by the calling thread, ahead of every exit handler.
#[inline]
pub fn watch_this_thread() {
    has_begun();
}

#[inline]
pub fn has_begun() -> bool {
    SENTINEL.try_with(|_| ()).is_err() || MAIN_THREAD_HAS_ENDED.load(Ordering::SeqCst)
}

/// Has `handler` run at `exit`, before all that was registered earlier.
pub fn on_exit(handler: extern "C" fn()) {
    // SAFETY: our library is never unloaded, so the handler stays valid.
    unsafe { libc::atexit(handler) };
}
