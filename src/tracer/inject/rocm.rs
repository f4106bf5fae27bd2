//! How AMD's register library and rocprofiler-sdk call us.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::Api;
use crate::tracer::backend::Unavailable;
use crate::tracer::backend::rocm::relay::{self, Tables};
use crate::tracer::backend::rocm::sdk::Sdk;
use crate::tracer::backend::rocm::tool::{self, Tool};
use crate::tracer::backend::rocm::{Rocm, VENDOR, not_traced, roctx};
use crate::tracer::session::environment;
use crate::tracer::session::runtime::{self, Runtime, START_WAIT};

/// Called by the register library, in place of the SDK, as each part of ROCm is first used.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_set_api_table(
    name: *const c_char,
    version: u64,
    instance: u64,
    tables: *mut *mut c_void,
    len: u64,
) -> i32 {
    os::contain(relay::DECLINED, || {
        roctx::watch_old_library(on_old_roctx);
        let (settings, _) = environment::settings();
        let tables = Tables { name, version, instance, tables, len };
        // SAFETY: the register library's arguments, as they are.
        unsafe { relay::pass_on(tables, settings.library(&VENDOR)) }.unwrap_or_else(|why| {
            start(Err(why));
            relay::DECLINED
        })
    })
}

/// `rocprofiler_tool_configure_result_t`.
#[repr(C)]
struct Hooks {
    size: usize,
    initialize: extern "C" fn(*const c_void, *mut c_void) -> i32,
    finalize: extern "C" fn(*mut c_void),
    data: usize,
}

static HOOKS: Hooks = Hooks { size: size_of::<Hooks>(), initialize, finalize, data: 0 };
/// On its way from `rocprofiler_configure` to `initialize`.
static SDK: Mutex<Option<Sdk>> = Mutex::new(None);

/// Called by the SDK as it starts, whoever starts it.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_configure(
    version: u32,
    version_text: *const c_char,
    _priority: u32,
    client: *mut *const c_char,
) -> *const Hooks {
    static CONFIGURED: AtomicBool = AtomicBool::new(false);
    os::contain(ptr::null(), || {
        // The SDK also finds this symbol in a program that merely links us, and may find it twice.
        let is_asked_for = environment::is_the_injected_copy() || !environment::is_injected();
        if !is_asked_for || CONFIGURED.swap(true, Ordering::Relaxed) {
            return ptr::null();
        }
        match Sdk::calling(version, version_text) {
            Ok(sdk) => *lock(&SDK) = Some(sdk),
            Err(why) => {
                os::warn(&not_traced(why));
                return ptr::null();
            }
        }
        if !client.is_null() {
            // SAFETY: the client id starts with its name, or since ROCm 7 with a size and then its name.
            unsafe { client.add(Sdk::is_rocm_7(version).into()).write(c"gpufetto".as_ptr()) };
        }
        &HOOKS
    })
}

/// Starts nothing of ours. This may be `import torch`, in a process that only forks the workers.
extern "C" fn initialize(_finalize_client: *const c_void, _data: *mut c_void) -> i32 {
    os::contain((), || {
        let Some(sdk) = lock(&SDK).take() else { return };
        match sdk.at_first_use(on_first_use) {
            Ok(()) => tool::register(sdk, &environment::settings().0.collection),
            Err(why) => os::warn(&not_traced(why)),
        }
    });
    0
}

/// The SDK is about to go, at exit, and delivers nothing afterwards.
extern "C" fn finalize(_data: *mut c_void) {
    runtime::finish_at_exit();
}

extern "C" fn on_first_use(_: u32, _: u64, _: u64, _: *mut *mut c_void, _: u64, _: *mut c_void) {
    os::contain((), || {
        if let Some(tool) = tool::registered() {
            roctx::watch_old_library(on_old_roctx);
            start(tool);
        }
    });
}

/// Only the first call in a process acts.
fn start(tool: Result<&'static Tool, String>) {
    static HAS_STARTED: PerProcess<AtomicBool> = PerProcess::empty();
    if HAS_STARTED.get_or_init(AtomicBool::default).swap(true, Ordering::Relaxed) {
        return;
    }
    let runtime = Runtime::for_tool();
    match tool.map_err(not_traced) {
        Ok(tool) => runtime.add_backend(Rocm::new(runtime.intake, tool), START_WAIT),
        Err(why) => runtime.add_backend(Unavailable { api: Api::Hip, why }, START_WAIT),
    }
}

/// A range may come before the first HIP call, and then starts tracing as one of NVTX does.
unsafe extern "C" fn on_old_roctx(_domain: u32, function: u32, data: *const [u64; 2]) -> i32 {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    os::contain((), || {
        if !HAS_STARTED.load(Ordering::Acquire) {
            Runtime::for_tool();
            HAS_STARTED.store(true, Ordering::Release);
        }
        // SAFETY: the library's arguments, as they are.
        unsafe { roctx::on_old_call(function, &*data) };
    });
    0
}
