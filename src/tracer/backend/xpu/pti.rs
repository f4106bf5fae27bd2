//! The part of Intel's PTI that we call, and how it is loaded.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use super::{locate, subscriber, teardown};
use crate::os::library::{self, Library, c_bytes, function_table};
use crate::os::log::log;
use crate::os::process;
use crate::tracer::backend::registry::FunctionRegistry;

pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut u8, usize, usize);
pub type TimestampCallback = extern "C" fn() -> u64;

/// The values of `pti_api_group_id` for Level Zero, SYCL, and SYCL as seen through Level Zero.
pub const API_GROUPS: [u32; 3] = [1, 3, 4];
const END_OF_BUFFER: u32 = 1;
const NOT_IMPLEMENTED: u32 = 2;

function_table! {
    PtiFunctions {
        set_callbacks = "ptiViewSetCallbacks"(BufferRequested, BufferCompleted) -> u32;
        set_clock = "ptiViewSetTimestampCallback"(TimestampCallback) -> u32;
        timestamp = "ptiViewGetTimestamp"() -> u64;
        enable = "ptiViewEnable"(u32) -> u32;
        disable = "ptiViewDisable"(u32) -> u32;
        flush = "ptiFlushAllViews"() -> u32;
        next_record = "ptiViewGetNextRecord"(*mut u8, usize, *mut *mut u8) -> u32;
        api_name = "ptiViewGetApiIdName"(u32, u32, *mut *const c_char) -> u32;
    }
}

/// A `libpti_view` that has been loaded and started.
pub struct Pti {
    api: PtiFunctions,
    pub path: PathBuf,
}

/// Calls a PTI function whose arguments are plain values or live references.
macro_rules! call {
    ($pti:ident.$function:ident($($argument:expr),*)) => {{
        // SAFETY: the arguments are numbers, our callbacks, or valid for the call.
        match unsafe { ($pti.api.$function)($($argument),*) } {
            0 => Ok(()),
            NOT_IMPLEMENTED => Err(format!(
                "{} cannot load its libpti.so; PTILOG_LEVEL=error has it say why", $pti.path.display()
            )),
            result => Err(format!("PTI gave result {result} for {}", stringify!($function))),
        }
    }};
}

impl Pti {
    /// Level Zero must have initialized successfully first. If there is a loader but no driver, PTI
    /// aborts the process.
    pub fn start(setting: Option<&Path>) -> Result<Self, String> {
        let library = load_library(setting)?;
        log!(DEBUG, "using PTI", path = library.path);
        let pti = Self { api: PtiFunctions::from_library(&library)?, path: library.path };
        // Asking for a name makes PTI load its core library, but not yet create its collector.
        // Asking for the time then creates the collector, whose destructor we adopt.
        pti.function_name(API_GROUPS[0], 0);
        // SAFETY: the function takes no arguments, and Level Zero has a driver.
        teardown::adopt_during(|| _ = unsafe { (pti.api.timestamp)() });
        Ok(pti)
    }

    pub fn set_callbacks(
        &self,
        request: BufferRequested,
        complete: BufferCompleted,
    ) -> Result<(), String> {
        call!(self.set_callbacks(request, complete))
    }

    pub fn set_clock(&self, clock: TimestampCallback) -> Result<(), String> {
        call!(self.set_clock(clock))
    }

    pub fn set_view_enabled(&self, kind: u32, is_enabled: bool) -> Result<(), String> {
        if is_enabled { call!(self.enable(kind)) } else { call!(self.disable(kind)) }
    }

    pub fn flush(&self) -> Result<(), String> {
        call!(self.flush())
    }

    pub fn functions(&self, group: u32) -> FunctionRegistry {
        FunctionRegistry::new(|id| self.function_name(group, id))
    }

    fn function_name(&self, group: u32, id: u32) -> Option<String> {
        let mut name = ptr::null();
        call!(self.api_name(group, id, &mut name)).ok()?;
        // SAFETY: the name is null or a static string.
        Some(String::from_utf8_lossy(unsafe { c_bytes(name) }).into_owned())
    }

    /// Appends the offset of each record in `buffer`. The sizes of records differ between releases,
    /// so only PTI can step through them. Returns false if the end of the buffer is malformed.
    pub fn record_offsets(&self, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
        // SAFETY: the buffer is valid for its length, and `cursor` is null or was set by PTI.
        let step =
            |start, len, cursor: &mut _| unsafe { (self.api.next_record)(start, len, cursor) };
        crate::tracer::backend::record::walk(buffer, offsets, END_OF_BUFFER, step)
    }
}

/// Loads `libpti_view`. If the program has a copy already, that one is used, so that the process
/// never has two.
pub fn load_library(setting: Option<&Path>) -> Result<Library, String> {
    if let Some(own) = process::mapped_library("libpti_view.so").and_then(Library::already_loaded) {
        return Ok(own);
    }
    let checked = env::var_os(locate::VARIABLE).map(PathBuf::from);
    let path = locate::view(setting.or(checked.as_deref()), None)
        .map_err(|why| format!("{why}; {}", locate::INSTALL_ADVICE))?;
    library::check_trusted(&path)?;
    // PTI's wheels find these neighbours only through `LD_LIBRARY_PATH`, so we load them first.
    for name in ["libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so"] {
        // If one is missing and PTI needs it, the error from loading PTI names it.
        let _ = Library::load(&path.with_file_name(name));
    }
    // PTI overwrites these variables as it loads, which would affect the program and its children.
    let before = subscriber::VARIABLES.map(|name| (name, env::var_os(name)));
    let library = Library::load(&path);
    for (name, value) in before {
        if let Some(value) = value {
            // SAFETY: glibc replaces one pointer and frees nothing, as it just did for PTI.
            unsafe { env::set_var(name, value) };
        }
    }
    library
}
