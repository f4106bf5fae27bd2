//! Asks Kineto, which is PyTorch's profiler, whether it is recording.
//!
//! It keeps its subscription to CUPTI for good, and CUPTI does not say whether that is in use.
#![allow(unsafe_code)]

use std::ptr;

use crate::os::library::{Library, function_table};
use crate::os::memory::checked_pointer;

const WORD: usize = size_of::<usize>();
/// `LibkinetoApi` has its `ActivityProfilerProxy` in its second word.
const PROFILER: usize = WORD;
/// The places of two virtual methods of that class.
const IS_INITIALIZED: usize = 3 * WORD;
const IS_ACTIVE: usize = 4 * WORD;

type Question = unsafe extern "C" fn(usize) -> bool;

function_table! {
    Functions {
        api = "_ZN9libkineto3apiEv"() -> usize;
        is_active = "_ZN9libkineto21ActivityProfilerProxy8isActiveEv"(usize) -> bool;
    }
}

/// Whether Kineto has been used, and is neither warming up nor recording now.
pub fn is_idle() -> bool {
    ask_if_idle() == Some(true)
}

fn ask_if_idle() -> Option<bool> {
    let functions = Functions::from_library(&Library::already_loaded("libtorch_cpu.so")?).ok()?;
    // SAFETY: it returns the address of a static.
    let profiler = checked_pointer(unsafe { (functions.api)() } + PROFILER)?;
    let methods = checked_pointer(profiler)?;
    // This shows that the layout is the one above.
    if checked_pointer(methods.wrapping_add(IS_ACTIVE))? != functions.is_active as usize {
        return None;
    }
    let is_initialized =
        ptr::with_exposed_provenance::<()>(checked_pointer(methods + IS_INITIALIZED)?);
    // SAFETY: both methods only read the profiler's state, and the second needs the first to hold.
    unsafe {
        let is_initialized = std::mem::transmute::<*const (), Question>(is_initialized);
        Some(is_initialized(profiler) && !(functions.is_active)(profiler))
    }
}
