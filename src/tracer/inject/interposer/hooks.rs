//! The interface between the interposer and `libgpufetto.so`. Both compile this file.
//!
//! When one `gpufetto` command runs inside another, the two libraries may come from different
//! releases. So this layout never changes, and a new one would get a new symbol.

use core::ffi::{c_char, c_void};

/// `ZE_RESULT_ERROR_UNINITIALIZED`, which the initializers return if there is no loader to call.
pub const UNINITIALIZED: u32 = 0x7800_0001;

/// The signature of `zeInit`.
pub type ZeInit = unsafe extern "C" fn(flags: u32) -> u32;
/// The signature of `zeInitDrivers`.
pub type ZeInitDrivers =
    unsafe extern "C" fn(count: *mut u32, drivers: *mut c_void, description: *mut c_void) -> u32;

/// The functions of `libgpufetto.so` that the interposer calls. That library exports this table as
/// `gpufetto_internal_interposer_hooks_v1`.
#[repr(C)]
pub struct InterposerHooks {
    /// Calls the loader's `zeInit`, and starts tracing if that succeeds.
    pub ze_init: ZeInit,
    /// Calls the loader's `zeInitDrivers`, and starts tracing if that finds a driver.
    pub ze_init_drivers: ZeInitDrivers,
    /// Takes a name and the address that `dlsym` found for it. Returns the address to give to the
    /// program, which is either `found` or a wrapper around it.
    pub wrap_function: unsafe extern "C" fn(name: *const c_char, found: *mut c_void) -> *mut c_void,
    /// Takes a handler that is about to be registered, and returns the one to register instead.
    pub wrap_exit_handler: extern "C" fn(ExitHandler) -> ExitHandler,
}

/// The arguments of `__cxa_atexit`.
#[repr(C)]
pub struct ExitHandler {
    pub destructor: Destructor,
    /// The argument that `destructor` is called with.
    pub object: *mut c_void,
    /// The `__dso_handle` of a library. The handler runs, at the latest, when that is finalized.
    pub library: *mut c_void,
}

pub type Destructor = unsafe extern "C" fn(object: *mut c_void);
