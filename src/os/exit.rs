//! Detects that the process has begun to exit.
//!
//! From then on we must not tear down a vendor's library, because its own exit handlers may be
//! doing the same.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// `exit` destroys its caller's thread-locals before it runs any exit handler, so this
    /// destructor is the earliest sign of an exit.
    static EXIT_DETECTOR: ExitDetector = const { ExitDetector };
}

/// Notes that the process is exiting when the main thread's copy is dropped.
struct ExitDetector;

impl Drop for ExitDetector {
    fn drop(&mut self) {
        if super::thread::current().0 == std::process::id() {
            note_begun();
        }
    }
}

/// Makes [`has_begun`] return true on every thread.
pub fn note_begun() {
    HAS_BEGUN.store(true, Ordering::SeqCst);
}

/// Lets [`has_begun`] notice an exit by the calling thread, ahead of every exit handler.
#[inline]
pub fn watch_this_thread() {
    has_begun();
}

/// Returns whether the process is exiting, or the calling thread's thread-locals are already gone.
#[inline]
pub fn has_begun() -> bool {
    EXIT_DETECTOR.try_with(|_| ()).is_err() || HAS_BEGUN.load(Ordering::SeqCst)
}

/// Registers `handler` to run at `exit`, before every handler that was registered earlier.
pub fn on_exit(handler: extern "C" fn()) {
    // SAFETY: our library is never unloaded, so the handler stays valid.
    unsafe { libc::atexit(handler) };
}
