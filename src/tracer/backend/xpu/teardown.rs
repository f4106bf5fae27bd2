//! Keeps a PTI that we started from hanging the process at exit.
//!
//! PTI makes its collector at first use, as a C++ static. Its destructor hangs in two cases:
//! - In a forked child, it waits for a thread that only the parent has.
//! - If it was made before `main`, it runs after Level Zero's tracing layer has been freed.
//!
//! So we register it as ours, which are finalized before any library that was opened later, and
//! skip it in a child.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{mem, process, ptr};

use super::locate::CORE;
use crate::os::{self, library};

pub type Destructor = unsafe extern "C" fn(*mut c_void);
type Register = unsafe extern "C" fn(Destructor, *mut c_void, *mut c_void) -> i32;

static IS_STARTING_PTI: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// Stands for our library, in the C library's list of destructors.
    static __dso_handle: u8;
}

struct Adopted {
    destructor: Destructor,
    object: *mut c_void,
    pid: u32,
}

/// Adopts the destructors that PTI registers during `start`.
pub fn adopt_during(start: impl FnOnce()) {
    IS_STARTING_PTI.store(true, Ordering::SeqCst);
    start();
    IS_STARTING_PTI.store(false, Ordering::SeqCst);
}

/// Does the job of `__cxa_atexit`, for all libraries of the process.
///
/// # Safety
/// As for that function.
pub unsafe fn register(destructor: Destructor, object: *mut c_void, owner: *mut c_void) -> i32 {
    let is_in_pti = || library::file_of(owner).is_some_and(|file| library::is_named(&file, CORE));
    if IS_STARTING_PTI.load(Ordering::SeqCst) && os::contain(false, is_in_pti) {
        let adopted = Box::into_raw(Box::new(Adopted { destructor, object, pid: process::id() }));
        let ours = (&raw const __dso_handle).cast_mut();
        // SAFETY: `destroy` gets the box that it expects, and neither library is ever unloaded.
        return unsafe { next_register()(destroy, adopted.cast(), ours.cast()) };
    }
    // SAFETY: the caller's promise.
    unsafe { next_register()(destructor, object, owner) }
}

/// # Safety
/// `adopted` is from [`register`], and is passed once.
unsafe extern "C" fn destroy(adopted: *mut c_void) {
    // SAFETY: the caller's promise; and this is the call that PTI asked for.
    unsafe {
        let adopted = Box::from_raw(adopted.cast::<Adopted>());
        if adopted.pid == process::id() {
            (adopted.destructor)(adopted.object);
        }
    }
}

fn next_register() -> Register {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut next = NEXT.load(Ordering::Relaxed);
    // SAFETY: every C library has this function, with this signature.
    unsafe {
        if next.is_null() {
            next = libc::dlsym(libc::RTLD_NEXT, c"__cxa_atexit".as_ptr());
            NEXT.store(next, Ordering::Relaxed);
        }
        mem::transmute::<*mut c_void, Register>(next)
    }
}
