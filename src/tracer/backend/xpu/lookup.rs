//! Standing in front of functions that are looked up by name, which preloading alone does not reach.
//!
//! Every process that inherits the environment runs this, perhaps before its allocator is ready.
//! So only [`Original::keep`] allocates, and nothing takes a lock.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use crate::os::library;

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// A vendor's function, and ours that is handed out in its place.
pub type Replacement = (&'static Original, *mut c_void);

/// A vendor's function that we stand in front of.
pub struct Original {
    pub name: &'static CStr,
    /// How the name of its file starts.
    library: &'static str,
    address: AtomicPtr<c_void>,
}

impl Original {
    pub const fn new(name: &'static CStr, library: &'static str) -> Self {
        Self { name, library, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Null until it has been looked up.
    pub fn address(&self) -> *mut c_void {
        self.address.load(Ordering::Acquire)
    }

    /// Remembers the result of a lookup. Returns false if that is some other function of this
    /// name, or is in a second copy of the library.
    pub fn keep(&self, found: *mut c_void) -> bool {
        let Some(file) = library::file_of(found) else { return false };
        if !library::is_named(&file, self.library) {
            return false;
        }
        let null = ptr::null_mut();
        match self.address.compare_exchange(null, found, Ordering::AcqRel, Ordering::Acquire) {
            // Programs close the loader and open it again, and the address must outlast that.
            Ok(_) => library::Library::already_loaded(file).is_some(),
            Err(kept) => kept == found,
        }
    }
}

/// Whether `dlsym` searches one library for `handle`, and so does not care who calls it.
pub fn is_in_one_library(handle: *mut c_void) -> bool {
    handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT
}

/// The `dlsym` that the process would use without us: the C library's, or another preloaded tool's.
#[cfg(all(target_arch = "x86_64", target_env = "gnu"))]
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut next = NEXT.load(Ordering::Relaxed);
    // SAFETY: every glibc for this target has `dlsym` in that version, with this signature.
    unsafe {
        if next.is_null() {
            let name = c"dlsym".as_ptr();
            let glibcs = libc::dlvsym(libc::RTLD_NEXT, name, c"GLIBC_2.2.5".as_ptr());
            next = mem::transmute::<*mut c_void, Dlsym>(glibcs)(libc::RTLD_NEXT, name);
            NEXT.store(next, Ordering::Relaxed);
        }
        mem::transmute::<*mut c_void, Dlsym>(next)
    }
}

/// Whether a library whose name starts with `prefix` is among the nearest callers.
#[cfg(target_env = "gnu")]
pub fn is_called_from(prefix: &str) -> bool {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: there is room for that many frames.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let mut files = frames.iter().take(count as usize).filter_map(|&at| library::file_of(at));
    files.any(|file| library::is_named(&file, prefix))
}

/// Intel's libraries need glibc, so none of them can be calling.
#[cfg(not(target_env = "gnu"))]
pub fn is_called_from(_: &str) -> bool {
    false
}
