//! Asks Kineto, which is PyTorch's profiler, whether it is recording.
//!
//! Kineto keeps its subscription to CUPTI for good, and CUPTI does not say whether that
//! subscription is in use.
#![allow(unsafe_code)]

use std::ptr;

use crate::os::library::{Library, function_table};
use crate::os::memory::checked_pointer;

const WORD: usize = size_of::<usize>();
/// `LibkinetoApi` has the pointer to its `ActivityProfilerProxy` at this offset.
const PROFILER: usize = WORD;
/// These are the offsets of two methods in the vtable of `ActivityProfilerProxy`.
const IS_INITIALIZED: usize = 3 * WORD;
const IS_ACTIVE: usize = 4 * WORD;

type BoolMethod = unsafe extern "C" fn(usize) -> bool;

function_table! {
    Functions {
        api = "_ZN9libkineto3apiEv"() -> usize;
        is_active = "_ZN9libkineto21ActivityProfilerProxy8isActiveEv"(usize) -> bool;
    }
}

/// Returns whether Kineto has been used, and is neither warming up nor recording now.
pub fn is_idle() -> bool {
    ask_if_idle() == Some(true)
}

/// Returns `None` if PyTorch is not loaded, or if its Kineto does not have the layout that we
/// expect.
fn ask_if_idle() -> Option<bool> {
    let functions = Functions::from_library(&Library::already_loaded("libtorch_cpu.so")?).ok()?;
    // SAFETY: `libkineto::api()` takes no arguments, and returns the address of a static.
    let profiler = checked_pointer(unsafe { (functions.api)() } + PROFILER)?;
    let methods = checked_pointer(profiler)?;
    // Finding the exported `isActive` in its expected slot confirms the offsets above.
    if checked_pointer(methods.wrapping_add(IS_ACTIVE))? != functions.is_active as usize {
        return None;
    }
    let is_initialized =
        ptr::with_exposed_provenance::<()>(checked_pointer(methods + IS_INITIALIZED)?);
    // SAFETY: both methods only read the profiler's state. `isActive` needs an initialized
    // profiler, and is called only for one.
    unsafe {
        let is_initialized = std::mem::transmute::<*const (), BoolMethod>(is_initialized);
        Some(is_initialized(profiler) && !(functions.is_active)(profiler))
    }
}
