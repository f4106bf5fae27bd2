//! The part of Intel's PTI that we call, and how it is loaded.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use super::{locate, subscriber, teardown};
use crate::os::library::{self, Library, c_bytes, function_table};
use crate::os::log::log;
use crate::os::process;
use crate::tracer::backend::registry::Registry;

pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut u8, usize, usize);
pub type Clock = extern "C" fn() -> u64;

/// `pti_api_group_id`: Level Zero, SYCL, and SYCL as seen through Level Zero.
pub const API_GROUPS: [u32; 3] = [1, 3, 4];
const END_OF_BUFFER: u32 = 1;
const NOT_IMPLEMENTED: u32 = 2;

function_table! {
    Functions {
        set_callbacks = "ptiViewSetCallbacks"(BufferRequested, BufferCompleted) -> u32;
        set_clock = "ptiViewSetTimestampCallback"(Clock) -> u32;
        timestamp = "ptiViewGetTimestamp"() -> u64;
        enable = "ptiViewEnable"(u32) -> u32;
        disable = "ptiViewDisable"(u32) -> u32;
        flush = "ptiFlushAllViews"() -> u32;
        next_record = "ptiViewGetNextRecord"(*mut u8, usize, *mut *mut u8) -> u32;
        api_name = "ptiViewGetApiIdName"(u32, u32, *mut *const c_char) -> u32;
    }
}

pub struct Pti {
    api: Functions,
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
    /// Level Zero must have initialised: with a loader but no driver, PTI aborts the process.
    pub fn start(setting: Option<&Path>) -> Result<Self, String> {
        let library = load_library(setting)?;
        log!(DEBUG, "using PTI", path = library.path);
        let pti = Self { api: Functions::from_library(&library)?, path: library.path };
        // This has the core library loaded, and does not yet make its collector.
        pti.function_name(API_GROUPS[0], 0);
        // SAFETY: it takes no arguments.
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

    pub fn set_clock(&self, clock: Clock) -> Result<(), String> {
        call!(self.set_clock(clock))
    }

    pub fn switch_kind(&self, kind: u32, on: bool) -> Result<(), String> {
        if on { call!(self.enable(kind)) } else { call!(self.disable(kind)) }
    }

    pub fn flush(&self) -> Result<(), String> {
        call!(self.flush())
    }

    pub fn functions(&self, group: u32) -> Registry {
        Registry::new(|id| self.function_name(group, id))
    }

    fn function_name(&self, group: u32, id: u32) -> Option<String> {
        let mut name = ptr::null();
        call!(self.api_name(group, id, &mut name)).ok()?;
        // SAFETY: the name is null or a static string.
        Some(String::from_utf8_lossy(unsafe { c_bytes(name) }).into_owned())
    }

    /// Appends where each record starts: their sizes differ between releases, and
    /// only the library knows them. Returns false if the buffer ends in damage.
    pub fn record_offsets(&self, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
        // SAFETY: the buffer is valid for its length, and `cursor` is PTI's own in it.
        let step =
            |start, len, cursor: &mut _| unsafe { (self.api.next_record)(start, len, cursor) };
        crate::tracer::backend::record::walk(buffer, offsets, END_OF_BUFFER, step)
    }
}

/// The program's own `libpti_view` if it has one, so that there is never a second.
pub fn load_library(setting: Option<&Path>) -> Result<Library, String> {
    if let Some(own) = process::mapped_library("libpti_view.so").and_then(Library::already_loaded) {
        return Ok(own);
    }
    let checked = env::var_os(locate::VARIABLE).map(PathBuf::from);
    let path = locate::view(setting.or(checked.as_deref()), None)
        .map_err(|why| format!("{why}; {}", locate::INSTALL))?;
    library::check_trusted(&path)?;
    // PTI's wheels rely on the library path to find what lies right beside them.
    for name in ["libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so"] {
        // Whichever is both needed and missing is named by the error below.
        let _ = Library::load(&path.with_file_name(name));
    }
    // Loading it overwrites these, for the program and for its children.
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
