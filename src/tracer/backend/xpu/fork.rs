//! Switches PTI off in a forked child, which has its buffers and locks but not its thread.
//!
//! No PTI function is safe to call there. So the child switches off the two sources of PTI's
//! callbacks instead: Level Zero's tracing layer and SYCL's events. Each switch only stores a
//! value.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{mem, ptr};

use super::loader;
use super::locate::DISPATCHER;
use crate::os::library::Library;

static IS_COLLECTING: AtomicBool = AtomicBool::new(false);
static DISABLE_LEVEL_ZERO_LAYER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static SWITCH_SYCL_EVENTS: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Installs the fork handler. This must be called once, after PTI has started.
pub fn prepare() {
    DISABLE_LEVEL_ZERO_LAYER.store(loader::function("zelDisableTracingLayer"), Ordering::SeqCst);
    if let Some(dispatcher) = Library::already_loaded(DISPATCHER) {
        // SAFETY: the symbol is only taken as an address, which suits any type.
        let function = unsafe { dispatcher.function("xptiForceSetTraceEnabled") };
        SWITCH_SYCL_EVENTS.store(function.unwrap_or(ptr::null_mut()), Ordering::SeqCst);
    }
    // SAFETY: the handler takes no lock, and our library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

pub fn set_collecting(is_collecting: bool) {
    IS_COLLECTING.store(is_collecting, Ordering::SeqCst);
}

extern "C" fn in_child() {
    type Disable = Option<unsafe extern "C" fn() -> u32>;
    type Switch = Option<unsafe extern "C" fn(bool)>;
    if !IS_COLLECTING.swap(false, Ordering::SeqCst) {
        return;
    }
    let disable = DISABLE_LEVEL_ZERO_LAYER.load(Ordering::SeqCst);
    let switch = SWITCH_SYCL_EVENTS.load(Ordering::SeqCst);
    // SAFETY: each is null, or a function with that signature in a library that stays loaded.
    unsafe {
        if let Some(disable) = mem::transmute::<*mut c_void, Disable>(disable) {
            disable();
        }
        if let Some(switch) = mem::transmute::<*mut c_void, Switch>(switch) {
            switch(false);
        }
    }
}
