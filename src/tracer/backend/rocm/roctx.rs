//! Records ROCTx ranges and marks, from either of the two libraries that implement ROCTx.
//!
//! The SDK reports the calls of `librocprofiler-sdk-roctx`. The legacy library `libroctx64`, which
//! PyTorch uses, has a callback of its own.
#![allow(unsafe_code)]

use super::sdk::ARGUMENTS;
use crate::os::library::{self, Library, string_at};
use crate::os::process;
use crate::tracer::backend::ranges;
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::intake::Payload;

// Both libraries give their functions these numbers.
const MARK: u32 = 0;
const PUSH: u32 = 1;
const POP: u32 = 2;
const START: u32 = 3;
const STOP: u32 = 4;

// These bits keep each library's range ids distinct from the other's, from NVTX's and from ours.
const SDK_RANGES: u64 = 0b10 << 61;
const LEGACY_RANGES: u64 = 0b11 << 61;

/// The legacy library's callback. It gets a domain, a function, and the call's message and range
/// id.
pub type LegacyCallback = unsafe extern "C" fn(u32, u32, *const [u64; 2]) -> i32;

/// Registers `callback` with each loaded copy of the legacy library.
pub fn watch_legacy_library(callback: LegacyCallback) {
    type Register = unsafe extern "C" fn(LegacyCallback);
    let files = process::mapped_files().into_iter();
    let copies = files.filter(|file| library::is_named(file, "libroctx64"));
    for copy in copies.filter_map(Library::already_loaded) {
        // SAFETY: this is the function's signature, and our code is never unloaded.
        unsafe {
            if let Ok(register) = copy.function::<Register>("roctxRegisterTracerCallback") {
                register(callback);
            }
        }
    }
}

/// # Safety
/// The arguments are those of an [`LegacyCallback`] in progress.
pub unsafe fn on_legacy_call(function: u32, &[message, number]: &[u64; 2]) {
    // SAFETY: the library passes the call's own message, if the function takes one.
    unsafe { on_call(function, message, LEGACY_RANGES | number) }
}

/// # Safety
/// `payload` is that of a ROCTx call in progress.
pub(super) unsafe fn on_sdk_call(
    function: u32,
    is_enter: bool,
    payload: RecordBytes,
) -> Result<(), Malformed> {
    // A range begins as its call returns, and ends as its call begins.
    if is_enter == matches!(function, PUSH | START) {
        return Ok(());
    }
    let argument = payload.u64(ARGUMENTS)?;
    let number = match function {
        START => payload.u64(payload.0.len() - 8)?,
        _ => argument,
    };
    // SAFETY: if the function takes a message, that is its first argument.
    unsafe { on_call(function, argument, SDK_RANGES | number) };
    Ok(())
}

/// # Safety
/// `message` is the address of a string, if the function takes one.
unsafe fn on_call(function: u32, message: u64, number: u64) {
    // SAFETY: this is called only for the functions whose `message` is the address of a string.
    let message = || unsafe { string_at(message) };
    match function {
        MARK => ranges::mark(message(), None, Payload::None),
        PUSH => ranges::push(message(), None, Payload::None),
        POP => ranges::pop(None, Payload::None),
        START => ranges::start(number, message(), None, Payload::None),
        STOP => ranges::end(number, None, Payload::None),
        _ => {}
    }
}
