//! The Level Zero loader, whose initialisation is our cue to load PTI.
#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::os::library::Library;

pub const LIBRARY_NAME: &str = "libze_loader.so.1";
pub const SUCCESS: u32 = 0;
pub const UNINITIALIZED: u32 = 0x7800_0001;
pub const GPUS_ONLY: u32 = 1;

/// The loader's own `zeInit`.
pub fn init(flags: u32) -> u32 {
    type Init = unsafe extern "C" fn(u32) -> u32;
    // SAFETY: this is its signature, and the argument is a number.
    unsafe { function::<Init>("zeInit").map_or(UNINITIALIZED, |init| init(flags)) }
}

/// The loader's own `zeInitDrivers`.
///
/// # Safety
/// As for that function.
pub unsafe fn init_drivers(count: *mut u32, drivers: *mut c_void, description: *mut c_void) -> u32 {
    type InitDrivers = unsafe extern "C" fn(*mut u32, *mut c_void, *mut c_void) -> u32;
    // SAFETY: this is its signature, and the rest is the caller's promise.
    unsafe {
        function::<InitDrivers>("zeInitDrivers")
            .map_or(UNINITIALIZED, |init| init(count, drivers, description))
    }
}

/// # Safety
/// `F` is the type of the function.
unsafe fn function<F: Copy>(name: &str) -> Option<F> {
    let loader =
        Library::already_loaded(LIBRARY_NAME).or_else(|| Library::system(LIBRARY_NAME).ok())?;
    // SAFETY: the caller's promise.
    unsafe { loader.function(name).ok() }
}
