//! Keeps a PTI that we started from hanging the process at exit.
//!
//! PTI makes its collector at first use, as a C++ static. The destructor hangs in two cases:
//! - In a forked child, it waits for a thread that only the parent has.
//! - If the collector was made before `main`, the destructor runs after Level Zero's tracing layer
//!   has been freed.
//!
//! So we adopt the destructor, which means that it is registered as one of our own library's. That
//! library is finalized before any that was opened later. In a child, we skip the destructor.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};

use super::interposer_hooks::ExitHandler;
use super::locate::CORE;
use crate::os::{self, library};

static IS_STARTING_PTI: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// The address of this symbol identifies our library in the C library's list of destructors.
    static __dso_handle: u8;
}

/// One of PTI's exit handlers, with the process that registered it.
struct AdoptedHandler {
    handler: ExitHandler,
    pid: u32,
}

/// Calls `start`, and adopts the destructors that PTI registers meanwhile.
pub fn adopt_during(start: impl FnOnce()) {
    IS_STARTING_PTI.store(true, Ordering::SeqCst);
    start();
    IS_STARTING_PTI.store(false, Ordering::SeqCst);
}

/// Returns the handler to register in place of `handler`, which may be that of any library.
pub fn adopt_if_from_pti(handler: ExitHandler) -> ExitHandler {
    let is_from_pti =
        || library::file_of(handler.library).is_some_and(|file| library::is_named(&file, CORE));
    if !IS_STARTING_PTI.load(Ordering::SeqCst) || !os::catch_panic(false, is_from_pti) {
        return handler;
    }
    ExitHandler {
        destructor: run_adopted,
        object: Box::into_raw(Box::new(AdoptedHandler { handler, pid: process::id() })).cast(),
        library: (&raw const __dso_handle).cast_mut().cast(),
    }
}

/// # Safety
/// `adopted` is the `object` that [`adopt_if_from_pti`] returned, and is passed only once.
unsafe extern "C" fn run_adopted(adopted: *mut c_void) {
    // SAFETY: `adopted` came from `Box::into_raw`, and the C library runs each handler once.
    let AdoptedHandler { handler, pid } = *unsafe { Box::from_raw(adopted.cast()) };
    if pid == process::id() {
        // SAFETY: this is the call that PTI registered, and PTI is never unloaded.
        unsafe { (handler.destructor)(handler.object) };
    }
}
