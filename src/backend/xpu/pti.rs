//! The part of Intel's PTI that we call, and how it is found.
#![allow(unsafe_code)]

use std::ffi::c_char;
use std::path::{Path, PathBuf};
use std::{env, ptr};

use crate::backend::registry::Registry;
use crate::os::library::{self, Library, c_bytes, function_table};
use crate::os::log::log;
use crate::os::process;

pub type BufferRequested = unsafe extern "C" fn(*mut *mut u8, *mut usize);
pub type BufferCompleted = unsafe extern "C" fn(*mut u8, usize, usize);

/// `pti_api_group_id`: Level Zero, SYCL, and SYCL as seen through Level Zero.
pub const API_GROUPS: [u32; 3] = [1, 3, 4];
const END_OF_BUFFER: u32 = 1;
const NOT_IMPLEMENTED: u32 = 2;

function_table! {
    Functions {
        set_callbacks = "ptiViewSetCallbacks"(BufferRequested, BufferCompleted) -> u32;
        set_clock = "ptiViewSetTimestampCallback"(extern "C" fn() -> u64) -> u32;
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
    pub fn load(setting: Option<&Path>) -> Result<Self, String> {
        let library =
            match process::mapped_library("libpti_view.so").and_then(Library::already_loaded) {
                Some(library) => library,
                None => load_with_neighbours(
                    &setting.map(Path::to_owned).or_else(find).ok_or(NOT_FOUND)?,
                )?,
            };
        log!(DEBUG, "using PTI", path = library.path);
        Ok(Self { api: Functions::from_library(&library)?, path: library.path })
    }

    pub fn take_over(
        &self,
        request: BufferRequested,
        complete: BufferCompleted,
        clock: extern "C" fn() -> u64,
    ) -> Result<(), String> {
        call!(self.set_callbacks(request, complete))?;
        call!(self.set_clock(clock))
    }

    pub fn switch_kind(&self, kind: u32, on: bool) -> Result<(), String> {
        if on { call!(self.enable(kind)) } else { call!(self.disable(kind)) }
    }

    pub fn flush(&self) -> Result<(), String> {
        call!(self.flush())
    }

    pub fn functions(&self, group: u32) -> Registry {
        Registry::new(|id| {
            let mut name = ptr::null();
            call!(self.api_name(group, id, &mut name)).ok()?;
            // SAFETY: the name is null or a static string.
            Some(String::from_utf8_lossy(unsafe { c_bytes(name) }).into_owned())
        })
    }

    /// Appends where each record starts: their sizes differ between releases, and
    /// only the library knows them. Returns false if the buffer ends in damage.
    pub fn record_offsets(&self, buffer: &mut [u8], offsets: &mut Vec<usize>) -> bool {
        // SAFETY: the buffer is valid for its length, and `cursor` is PTI's own in it.
        let step =
            |start, len, cursor: &mut _| unsafe { (self.api.next_record)(start, len, cursor) };
        crate::backend::record::walk(buffer, offsets, END_OF_BUFFER, step)
    }
}

pub const NOT_FOUND: &str = "libpti_view was not found; install it with `pip install intel-pti \
                             intel-cmplr-lib-rt`, or name it in the setting pti_library";

pub fn find() -> Option<PathBuf> {
    let prefixes = library::python_prefixes().into_iter().map(|prefix| prefix.join("lib"));
    let one_api = env::var_os("ONEAPI_ROOT").map_or("/opt/intel/oneapi".into(), PathBuf::from);
    let folders = prefixes.chain(library::search_path()).chain([one_api.join("pti/latest/lib")]);
    let folders = folders.chain(library::system_folders()).filter(|folder| folder.is_absolute());
    let names = ["libpti_view.so.1", "libpti_view.so.0", "libpti_view.so"];
    folders.flat_map(|folder| names.map(|name| folder.join(name))).find(|path| path.exists())
}

/// Looks at the files only: without a driver, asking PTI anything aborts the process.
pub fn check_installation(view: &Path) -> Result<(), String> {
    library::check_trusted(view)?;
    let mut folders = view
        .parent()
        .map(Path::to_owned)
        .into_iter()
        .chain(library::search_path())
        .chain(library::system_folders());
    let has_runtime = folders.any(|folder| folder.join("libxptifw.so").exists());
    has_runtime
        .then_some(())
        .ok_or(format!("{} needs libxptifw.so; `pip install intel-cmplr-lib-rt`", view.display()))
}

/// PTI's wheels rely on the library path to find what lies right beside them.
fn load_with_neighbours(path: &Path) -> Result<Library, String> {
    library::check_trusted(path)?;
    for name in ["libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so"] {
        // Whichever is both needed and missing is named by the errors below.
        let _ = Library::load(&path.with_file_name(name));
    }
    Library::load(path)
}
