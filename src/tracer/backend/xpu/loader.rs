//! The part of the Level Zero loader that we call.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::{mem, ptr};

use super::interposer_hooks::{UNINITIALIZED, ZeInit, ZeInitDrivers};
use crate::os::library::{Library, function_table};
use crate::os::{self, process};

pub const LIBRARY_NAME: &str = "libze_loader.so.1";
pub const LIBRARY_STEM: &str = "libze_loader.so";
pub const SUCCESS: u32 = 0;
pub const GPUS_ONLY: u32 = 1;

/// Any of Level Zero's opaque handles.
pub type ZeHandle = usize;

/// Returns the copy of the loader that the program has loaded, if there is one.
pub fn loaded() -> Option<Library> {
    Library::already_loaded(LIBRARY_NAME)
        .or_else(|| process::mapped_library(LIBRARY_STEM).and_then(Library::already_loaded))
}

/// Returns the address of the loader's function of that name, or null. If the program has no loader
/// yet, this loads the system's.
pub fn function(name: &str) -> *mut c_void {
    let find = || {
        let loader = loaded().or_else(|| Library::system(LIBRARY_NAME).ok())?;
        // SAFETY: the symbol is only taken as an address, which suits any type.
        unsafe { loader.function(name).ok() }
    };
    os::catch_panic(None, find).unwrap_or(ptr::null_mut())
}

/// Starts Level Zero's GPU drivers in this process.
pub fn init(loader: &Library) -> Result<u32, String> {
    // SAFETY: the address is that of the loader's `zeInit`.
    unsafe { Ok(call_init(loader.function("zeInit")?, GPUS_ONLY)) }
}

/// # Safety
/// `function` is null, or has the signature of `zeInit`.
pub unsafe fn call_init(function: *mut c_void, flags: u32) -> u32 {
    // SAFETY: `function` is null or has this signature, and it accepts any flags.
    unsafe {
        mem::transmute::<*mut c_void, Option<ZeInit>>(function)
            .map_or(UNINITIALIZED, |init| init(flags))
    }
}

/// # Safety
/// `function` is null or the loader's `zeInitDrivers`, and the other arguments are valid for it.
pub unsafe fn call_init_drivers(
    function: *mut c_void,
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    // SAFETY: `function` is null or has this signature, and the arguments are valid for it.
    unsafe {
        mem::transmute::<*mut c_void, Option<ZeInitDrivers>>(function)
            .map_or(UNINITIALIZED, |init| init(count, drivers, description))
    }
}

/// Any of the `ze_*_desc_t` structures that we pass. It has an `stype`, a null `pNext`, and up to
/// four members of four bytes each.
#[repr(C)]
pub struct ZeDescriptor {
    kind: u32,
    next: usize,
    members: [u32; 4],
}

impl ZeDescriptor {
    pub const fn new(kind: u32, members: [u32; 4]) -> Self {
        Self { kind, next: 0, members }
    }
}

function_table! {
    EventFunctions {
        get_drivers = "zeDriverGet"(*mut u32, *mut ZeHandle) -> u32;
        create_context = "zeContextCreate"(ZeHandle, *const ZeDescriptor, *mut ZeHandle) -> u32;
        create_pool = "zeEventPoolCreate"(ZeHandle, *const ZeDescriptor, u32, usize, *mut ZeHandle) -> u32;
        create_event = "zeEventCreate"(ZeHandle, *const ZeDescriptor, *mut ZeHandle) -> u32;
        signal = "zeEventHostSignal"(ZeHandle) -> u32;
        query = "zeEventQueryStatus"(ZeHandle) -> u32;
    }
}

/// An event of our own that is always signalled.
///
/// PTI looks for finished work only when some thread finds that an event or a queue has finished.
/// Querying this event makes PTI look, even if the program never waits for its work.
pub struct SignalledEvent {
    api: EventFunctions,
    event: ZeHandle,
}

impl SignalledEvent {
    pub fn new() -> Option<Self> {
        const HOST_VISIBLE: u32 = 1;
        const CONTEXT: ZeDescriptor = ZeDescriptor::new(0xd, [0; 4]);
        const POOL_OF_ONE: ZeDescriptor = ZeDescriptor::new(0x10, [HOST_VISIBLE, 1, 0, 0]);
        const EVENT: ZeDescriptor = ZeDescriptor::new(0x11, [0; 4]);
        let api = EventFunctions::from_library(&loaded()?).ok()?;
        let (mut count, mut driver, mut context, mut pool, mut event) = (1, 0, 0, 0, 0);
        // SAFETY: each call gets live references, and handles that the previous call has made.
        let is_made = unsafe {
            (api.get_drivers)(&mut count, &mut driver) == SUCCESS
                && driver != 0
                && (api.create_context)(driver, &CONTEXT, &mut context) == SUCCESS
                && (api.create_pool)(context, &POOL_OF_ONE, 0, 0, &mut pool) == SUCCESS
                && (api.create_event)(pool, &EVENT, &mut event) == SUCCESS
                && (api.signal)(event) == SUCCESS
        };
        if is_made { Some(Self { api, event }) } else { None }
    }

    pub fn query(&self) {
        // SAFETY: the event is never destroyed.
        unsafe { (self.api.query)(self.event) };
    }
}
