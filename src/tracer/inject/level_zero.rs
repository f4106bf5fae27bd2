//! The entry points through which Intel's runtimes reach us.
//!
//! Level Zero has no way to load a tool, so the library in `interposer/` intercepts its two
//! initializers and calls the hooks in this file. SYCL does load tools, as XPTI subscribers.
//! `docs/intel.md` explains why each function is intercepted.

use std::ffi::{c_char, c_void};

use crate::os;
use crate::tracer::backend::xpu::intercept::InterceptedFunction;
use crate::tracer::backend::xpu::interposer_hooks::{ExitHandler, InterposerHooks};
use crate::tracer::backend::xpu::{self, VENDOR, Xpu, loader, sharing, subscriber, teardown};
use crate::tracer::session::environment;
use crate::tracer::session::runtime::{Runtime, START_WAIT};

/// The interposer looks this table up by name. It is not part of the API.
#[unsafe(no_mangle)]
static gpufetto_internal_interposer_hooks_v1: InterposerHooks =
    InterposerHooks { ze_init, ze_init_drivers, wrap_function, wrap_exit_handler };

/// The loader's initializers, as the program found them with `dlsym`.
static INIT: InterceptedFunction = InterceptedFunction::new(c"zeInit", loader::LIBRARY_STEM);
static INIT_DRIVERS: InterceptedFunction =
    InterceptedFunction::new(c"zeInitDrivers", loader::LIBRARY_STEM);

/// Handles the call of a program that is linked with the loader.
extern "C" fn ze_init(flags: u32) -> u32 {
    // SAFETY: the address is null, or that of the loader's `zeInit`.
    unsafe { init_and_attach(loader::function("zeInit"), flags) }
}

/// Handles the call of a program that looked the function up with `dlsym`.
extern "C" fn ze_init_wrapper(flags: u32) -> u32 {
    // SAFETY: `INIT` holds only the address of the loader's `zeInit`.
    unsafe { init_and_attach(INIT.original(), flags) }
}

/// Handles the call of a program that is linked with the loader.
unsafe extern "C" fn ze_init_drivers(
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    let original = loader::function("zeInitDrivers");
    // SAFETY: `original` is null or `zeInitDrivers`, for which the program made these arguments.
    unsafe { init_drivers_and_attach(original, count, drivers, description) }
}

/// Handles the call of a program that looked the function up with `dlsym`.
unsafe extern "C" fn ze_init_drivers_wrapper(
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    // SAFETY: `INIT_DRIVERS` holds `zeInitDrivers`, for which the program made these arguments.
    unsafe { init_drivers_and_attach(INIT_DRIVERS.original(), count, drivers, description) }
}

/// # Safety
/// `original` is null, or the loader's `zeInit`.
unsafe fn init_and_attach(original: *mut c_void, flags: u32) -> u32 {
    // SAFETY: `original` is null or `zeInit`.
    let result = unsafe { loader::call_init(original, flags) };
    if result == loader::SUCCESS {
        os::catch_panic((), attach);
    }
    result
}

/// # Safety
/// `original` is null or the loader's `zeInitDrivers`, and the other arguments are valid for it.
unsafe fn init_drivers_and_attach(
    original: *mut c_void,
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    // SAFETY: the arguments are valid for `zeInitDrivers`, which writes `count` when it succeeds.
    unsafe {
        let result = loader::call_init_drivers(original, count, drivers, description);
        // Unlike `zeInit`, this function can succeed without finding a driver.
        if result == loader::SUCCESS && count.as_ref().is_some_and(|&count| count > 0) {
            os::catch_panic((), attach);
        }
        result
    }
}

/// Adds the Intel backend, unless it has been added already.
fn attach() {
    let wants_counters = || environment::settings().0.counters == Some(true);
    if environment::is_the_injected_copy() && xpu::claim_attachment(wants_counters) {
        let runtime = Runtime::injected();
        let backend = Xpu::new(runtime.intake, runtime.settings().library(&VENDOR));
        runtime.add_backend(backend, START_WAIT);
    }
}

/// # Safety
/// `name` is a terminated string, and `found` is the address of a symbol of that name.
unsafe extern "C" fn wrap_function(name: *const c_char, found: *mut c_void) -> *mut c_void {
    // SAFETY: `name` is a terminated string, which the program keeps alive during its `dlsym`.
    let name = unsafe { os::library::c_bytes(name) };
    let initializers = [
        (&INIT, ze_init_wrapper as *mut c_void),
        (&INIT_DRIVERS, ze_init_drivers_wrapper as *mut c_void),
    ];
    os::catch_panic(found, || {
        for (function, wrapper) in initializers.into_iter().chain(sharing::wrappers()) {
            if function.name.to_bytes() == name
                && environment::is_the_injected_copy()
                && function.set_original(found)
            {
                return wrapper;
            }
        }
        found
    })
}

extern "C" fn wrap_exit_handler(handler: ExitHandler) -> ExitHandler {
    teardown::adopt_if_from_pti(handler)
}

/// SYCL calls this for each of its streams of events, in the library named by `XPTI_SUBSCRIBERS`.
#[unsafe(no_mangle)]
unsafe extern "C" fn xptiTraceInit(
    major: u32,
    minor: u32,
    version: *const c_char,
    stream: *const c_char,
) {
    if let Some(pti) = pti_subscriber() {
        // SAFETY: PTI's function has the same signature, and SYCL's arguments are unchanged.
        unsafe { (pti.init)(major, minor, version, stream) };
    }
}

/// Every subscriber must export this function. PTI's own does nothing, so it is not called.
#[unsafe(no_mangle)]
extern "C" fn xptiTraceFinish(_stream: *const c_char) {}

/// SYCL calls this to ask how much detail a subscriber wants of a stream.
#[unsafe(no_mangle)]
unsafe extern "C" fn xptiQuerySubscriberStreamDetailLevel(
    stream: *const c_char,
    level: *mut c_void,
) -> bool {
    let query = pti_subscriber().and_then(|pti| pti.query_detail);
    // SAFETY: PTI's function has the same signature, and SYCL's arguments are unchanged.
    query.is_some_and(|query| unsafe { query(stream, level) })
}

fn pti_subscriber() -> Option<&'static subscriber::PtiSubscriber> {
    os::catch_panic(None, || subscriber::load_once(environment::settings().0.library(&VENDOR)))
}
