//! The functions of `include/gpufetto.h`, which documents them.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::os::{self, library};
use crate::tracer::api::abi::{AbiSlice, ApiRequest, ProgramEvent, table};
use crate::tracer::api::emit;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// # Safety
/// `text` is null, or a terminated string that lives for `'a`.
unsafe fn span<'a>(text: *const c_char) -> AbiSlice<'a> {
    // SAFETY: `text` is null, or a terminated string that lives for `'a`.
    AbiSlice::new(unsafe { library::c_bytes(text) })
}

/// Makes a request. If it fails, the message is kept for `gpufetto_last_error`.
fn request(request: &ApiRequest<'_>) -> Option<u64> {
    os::catch_panic(None, || {
        let keep = |message: String| {
            LAST_ERROR.set(CString::new(message.replace('\0', "")).unwrap_or_default())
        };
        table().request(request).map_err(keep).ok()
    })
}

fn status(answer: Option<u64>) -> i32 {
    answer.map_or(-1, |_| 0)
}

fn event(event: &ProgramEvent<'_>) {
    os::catch_panic((), || emit(event));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_record(path: *const c_char, settings: *const c_char) -> u64 {
    // SAFETY: the header requires null or terminated strings, which outlive this call.
    request(&unsafe { ApiRequest::Record { path: span(path), settings: span(settings) } })
        .unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn gpufetto_finish(handle: u64) -> i32 {
    status(request(&ApiRequest::Finish { handle }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_register(settings: *const c_char) -> i32 {
    // SAFETY: the header requires null or a terminated string, which outlives this call.
    status(request(&ApiRequest::Register { settings: unsafe { span(settings) } }))
}

#[unsafe(no_mangle)]
extern "C" fn gpufetto_last_error() -> *const c_char {
    LAST_ERROR.try_with(|error| error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn gpufetto_is_recording() -> i32 {
    os::catch_panic(false, crate::tracer::api::is_recording).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_range_push(name: *const c_char) {
    // SAFETY: the header requires null or a terminated string, which outlives this call.
    event(&ProgramEvent::Push { name: unsafe { span(name) }, fields: AbiSlice::EMPTY });
}

#[unsafe(no_mangle)]
extern "C" fn gpufetto_range_pop() {
    event(&ProgramEvent::Pop);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_mark(name: *const c_char) {
    // SAFETY: the header requires null or a terminated string, which outlives this call.
    event(&ProgramEvent::Mark { name: unsafe { span(name) }, fields: AbiSlice::EMPTY });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_counter(name: *const c_char, value: f64) {
    // SAFETY: the header requires null or a terminated string, which outlives this call.
    event(&ProgramEvent::Counter { name: unsafe { span(name) }, value });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_trigger(name: *const c_char) {
    // SAFETY: the header requires null or a terminated string, which outlives this call.
    event(&ProgramEvent::Trigger { name: unsafe { span(name) } });
}
