//! The entry points through which AMD's register library and rocprofiler-sdk call us.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::Api;
use crate::tracer::backend::Unavailable;
use crate::tracer::backend::rocm::faults;
use crate::tracer::backend::rocm::relay::{self, ApiTables};
use crate::tracer::backend::rocm::sdk::Sdk;
use crate::tracer::backend::rocm::tool::{self, Tool};
use crate::tracer::backend::rocm::version::SdkVersion;
use crate::tracer::backend::rocm::{Rocm, VENDOR, not_traced, roctx};
use crate::tracer::session::environment;
use crate::tracer::session::runtime::{self, Runtime, START_WAIT};

/// The register library calls this in place of the SDK's function of the same name, as each part of
/// ROCm is first used.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_set_api_table(
    name: *const c_char,
    version: u64,
    instance: u64,
    tables: *mut *mut c_void,
    len: u64,
) -> i32 {
    os::catch_panic(relay::DECLINED, || {
        roctx::watch_legacy_library(on_legacy_roctx);
        let (settings, _) = environment::settings();
        let tables = ApiTables { name, version, instance, tables, len };
        let check = |sdk| faults::check(sdk, settings.collection.ignores_rocm_faults);
        // SAFETY: `tables` holds the arguments of this call from the register library.
        unsafe { relay::forward_to_sdk(tables, settings.library(&VENDOR), check) }.unwrap_or_else(
            |why| {
                start(Err(why));
                relay::DECLINED
            },
        )
    })
}

/// A `rocprofiler_tool_configure_result_t`, which tells the SDK how to start and end a tool.
#[repr(C)]
struct ToolConfiguration {
    size: usize,
    initialize: extern "C" fn(*const c_void, *mut c_void) -> i32,
    finalize: extern "C" fn(*mut c_void),
    data: usize,
}

static CONFIGURATION: ToolConfiguration =
    ToolConfiguration { size: size_of::<ToolConfiguration>(), initialize, finalize, data: 0 };
/// `rocprofiler_configure` leaves the SDK here for `initialize`, which the SDK calls next.
static SDK: Mutex<Option<Sdk>> = Mutex::new(None);

/// The SDK calls this as it starts, whether we started it or another tool did.
#[unsafe(no_mangle)]
unsafe extern "C" fn rocprofiler_configure(
    version: u32,
    version_text: *const c_char,
    _priority: u32,
    client: *mut *const c_char,
) -> *const ToolConfiguration {
    static CONFIGURED: AtomicBool = AtomicBool::new(false);
    os::catch_panic(ptr::null(), || {
        relay::on_sdk_start();
        let version = SdkVersion::from_number(version);
        // The SDK also finds this symbol in a copy of gpufetto that the program links, which must
        // defer to an injected copy. It may also find the same copy twice.
        let is_asked_for = environment::is_the_injected_copy() || !environment::is_injected();
        if !is_asked_for || CONFIGURED.swap(true, Ordering::Relaxed) {
            return ptr::null();
        }
        match Sdk::find_caller(version, version_text) {
            Ok(sdk) => *lock(&SDK) = Some(sdk),
            Err(why) => {
                os::warn(&not_traced(why));
                return ptr::null();
            }
        }
        if !client.is_null() {
            // SAFETY: the client id starts with its name, or since ROCm 7 with a size and then its
            // name.
            unsafe { client.add(version.has_rocm_7_layouts().into()).write(c"gpufetto".as_ptr()) };
        }
        &CONFIGURATION
    })
}

/// Registers with the SDK, but starts no thread or session. This may run during `import torch`, in
/// a process that only forks the workers.
extern "C" fn initialize(_finalize_client: *const c_void, _data: *mut c_void) -> i32 {
    os::catch_panic((), || {
        let Some(sdk) = lock(&SDK).take() else { return };
        match sdk.at_first_use(on_first_use) {
            Ok(()) => tool::register(sdk, &environment::settings().0.collection),
            Err(why) => os::warn(&not_traced(why)),
        }
    });
    0
}

/// The SDK calls this at exit, and delivers no records afterwards.
extern "C" fn finalize(_data: *mut c_void) {
    runtime::finish_at_exit();
}

extern "C" fn on_first_use(_: u32, _: u64, _: u64, _: *mut *mut c_void, _: u64, _: *mut c_void) {
    os::catch_panic((), || {
        if let Some(tool) = tool::registered() {
            roctx::watch_legacy_library(on_legacy_roctx);
            start(tool);
        }
    });
}

/// Adds the AMD backend, or one that reports why there is none. Only the first call in a process
/// has any effect.
fn start(tool: Result<&'static Tool, String>) {
    static HAS_STARTED: PerProcess<AtomicBool> = PerProcess::empty();
    if HAS_STARTED.get_or_init(AtomicBool::default).swap(true, Ordering::Relaxed) {
        return;
    }
    let runtime = Runtime::injected_or_plain();
    match tool.map_err(not_traced) {
        Ok(tool) => runtime.add_backend(Rocm::new(runtime.intake, tool), START_WAIT),
        Err(why) => runtime.add_backend(Unavailable { api: Api::Hip, why }, START_WAIT),
    }
}

/// The legacy ROCTx library calls this for each of its calls. A range may come before the first HIP
/// call, and it then starts tracing, as an NVTX range does.
unsafe extern "C" fn on_legacy_roctx(_domain: u32, function: u32, data: *const [u64; 2]) -> i32 {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    os::catch_panic((), || {
        if !HAS_STARTED.load(Ordering::Acquire) {
            Runtime::injected_or_plain();
            HAS_STARTED.store(true, Ordering::Release);
        }
        // SAFETY: the library passes a valid pointer to the arguments of the call in progress.
        unsafe { roctx::on_legacy_call(function, &*data) };
    });
    0
}
