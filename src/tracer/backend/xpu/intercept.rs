//! Intercepts functions that a program looks up with `dlsym`, which a preload alone cannot
//! override.
//!
//! The interposer shows us the result of each such lookup. We remember the vendor's function, and
//! the program gets a wrapper in its place.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::os::library;

/// A vendor's function, and the address of our wrapper that the program gets in its place.
pub type Wrapper = (&'static InterceptedFunction, *mut c_void);

/// A vendor's function that we wrap. Its name must start with one of the interposer's
/// `WRAPPED_PREFIXES`.
pub struct InterceptedFunction {
    pub name: &'static CStr,
    /// The start of the file name of the library that defines the function.
    library: &'static str,
    original: AtomicPtr<c_void>,
}

impl InterceptedFunction {
    pub const fn new(name: &'static CStr, library: &'static str) -> Self {
        Self { name, library, original: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Returns the address of the vendor's function, which is null until the program looks it up.
    pub fn original(&self) -> *mut c_void {
        self.original.load(Ordering::Acquire)
    }

    /// Remembers the result of a lookup. Returns false if `found` must not be wrapped, because it
    /// is an unrelated function of the same name, or is in a second copy of the library.
    pub fn set_original(&self, found: *mut c_void) -> bool {
        let Some(file) = library::file_of(found) else { return false };
        if !library::is_named(&file, self.library) {
            return false;
        }
        let null = ptr::null_mut();
        match self.original.compare_exchange(null, found, Ordering::AcqRel, Ordering::Acquire) {
            // Programs close the loader and open it again. Opening it here keeps it mapped.
            Ok(_) => library::Library::already_loaded(file).is_some(),
            Err(known) => known == found,
        }
    }
}

/// Returns whether a library whose name starts with `prefix` is among the nearest callers.
#[cfg(target_env = "gnu")]
pub fn is_called_from(prefix: &str) -> bool {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: `backtrace` writes no more frames than it is told there is room for.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let mut files = frames.iter().take(count as usize).filter_map(|&frame| library::file_of(frame));
    files.any(|file| library::is_named(&file, prefix))
}

/// Returns false: Intel's libraries need glibc, so none of them can be calling.
#[cfg(not(target_env = "gnu"))]
pub fn is_called_from(_prefix: &str) -> bool {
    false
}
