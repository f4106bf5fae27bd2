//! How rocprofiler-sdk loads us.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::rocm::Rocm;
use crate::backend::rocm::sdk::Sdk;
use crate::os::library::{self, Library};
use crate::os::log::log;
use crate::os::{self, lock};
use crate::session::environment;
use crate::session::runtime::{self, Runtime, START_WAIT};

/// `rocprofiler_tool_configure_result_t`.
#[repr(C)]
struct Tool {
    size: usize,
    initialize: extern "C" fn(*const c_void, *mut c_void) -> i32,
    finalize: extern "C" fn(*mut c_void),
    data: usize,
}

static TOOL: Tool = Tool { size: size_of::<Tool>(), initialize, finalize, data: 0 };
/// On its way from `rocprofiler_configure` to `initialize`.
static SDK: Mutex<Option<Sdk>> = Mutex::new(None);

/// Called by the SDK, as HIP starts, in each library named by `ROCP_TOOL_LIBRARIES`.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_configure(
    version: u32,
    version_text: *const c_char,
    _priority: u32,
    client: *mut *const c_char,
) -> *const Tool {
    static CONFIGURED: AtomicBool = AtomicBool::new(false);
    os::contain(ptr::null(), || {
        // The SDK also finds this symbol in a program that merely links us, and may find it twice.
        let is_asked_for = environment::is_the_injected_copy() || !environment::is_injected();
        if !is_asked_for || CONFIGURED.swap(true, Ordering::Relaxed) {
            return ptr::null();
        }
        // A process can have two copies of the SDK. The text lies in the one that is calling.
        let caller = library::file_of(version_text.cast()).and_then(Library::already_loaded);
        log!(DEBUG, "rocprofiler-sdk calls", version, path = caller.as_ref().map(|sdk| &sdk.path));
        let caller = caller.ok_or_else(|| "the calling rocprofiler-sdk was not found".to_owned());
        match caller.and_then(|library| Sdk::new(library, version)) {
            Ok(sdk) => *lock(&SDK) = Some(sdk),
            Err(why) => {
                os::warn(&format!("HIP is not traced: {why}"));
                return ptr::null();
            }
        }
        if !client.is_null() {
            // SAFETY: the client id starts with its name, or since ROCm 7 with a size and then its name.
            unsafe { client.add(Sdk::is_rocm_7(version).into()).write(c"gpufetto".as_ptr()) };
        }
        &TOOL
    })
}

extern "C" fn initialize(_finalize_client: *const c_void, _data: *mut c_void) -> i32 {
    os::contain((), || {
        let Some(sdk) = lock(&SDK).take() else { return };
        let runtime = Runtime::for_tool();
        match Rocm::configure(sdk, &runtime.settings().collection, runtime.intake) {
            Ok(backend) => runtime.add_backend(backend, START_WAIT),
            Err(why) => runtime.intake.warn(format!("HIP is not traced: {why}")),
        }
    });
    0
}

/// The SDK is about to go, at exit, and delivers nothing afterwards.
extern "C" fn finalize(_data: *mut c_void) {
    runtime::finish_at_exit();
}
