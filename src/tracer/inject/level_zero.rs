//! How Intel's runtimes reach us. Level Zero has no way to load a tool, so we are preloaded and
//! stand in front of its two initialisers. `docs/intel.md` explains each entry point.

use std::ffi::{c_char, c_void};

use crate::os;
use crate::tracer::backend::xpu::lookup::{self, Original};
use crate::tracer::backend::xpu::{self, VENDOR, Xpu, loader, subscriber};
use crate::tracer::session::environment;
use crate::tracer::session::runtime::{Runtime, START_WAIT};

#[unsafe(no_mangle)]
extern "C" fn zeInit(flags: u32) -> u32 {
    init(loader::function("zeInit"), flags)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeInitDrivers(count: *mut u32, drivers: usize, description: usize) -> u32 {
    // SAFETY: the program's arguments, passed on as they are.
    unsafe { init_drivers(loader::function("zeInitDrivers"), count, drivers, description) }
}

static FOUND_INIT: Original = Original::new(c"zeInit", loader::LIBRARY_STEM);
static FOUND_INIT_DRIVERS: Original = Original::new(c"zeInitDrivers", loader::LIBRARY_STEM);

extern "C" fn init_by_name(flags: u32) -> u32 {
    init(FOUND_INIT.address(), flags)
}

unsafe extern "C" fn init_drivers_by_name(count: *mut u32, drivers: usize, kinds: usize) -> u32 {
    // SAFETY: the program's arguments, passed on as they are.
    unsafe { init_drivers(FOUND_INIT_DRIVERS.address(), count, drivers, kinds) }
}

fn init(original: *mut c_void, flags: u32) -> u32 {
    // SAFETY: both callers pass null or the loader's `zeInit`.
    let result = unsafe { loader::call_init(original, flags) };
    if result == loader::SUCCESS {
        os::contain((), attach);
    }
    result
}

/// # Safety
/// `original` is null or the loader's `zeInitDrivers`, and the rest is as that wants it.
unsafe fn init_drivers(
    original: *mut c_void,
    count: *mut u32,
    drivers: usize,
    kinds: usize,
) -> u32 {
    // SAFETY: the caller's promise; and after a success, `count` is valid.
    unsafe {
        let result = loader::call_init_drivers(original, count, drivers, kinds);
        // This one can succeed and yet find no driver, which `zeInit` cannot.
        if result == loader::SUCCESS && count.as_ref().is_some_and(|&count| count > 0) {
            os::contain((), attach);
        }
        result
    }
}

fn attach() {
    let wants_counters = || environment::settings().0.counters == Some(true);
    if environment::is_the_injected_copy() && xpu::claim_attachment(wants_counters) {
        let runtime = Runtime::injected();
        let backend = Xpu::new(runtime.intake, runtime.settings().library(&VENDOR));
        runtime.add_backend(backend, START_WAIT);
    }
}

/// Called by SYCL for each of its streams of events, in the library named by `XPTI_SUBSCRIBERS`.
#[unsafe(no_mangle)]
unsafe extern "C" fn xptiTraceInit(
    major: u32,
    minor: u32,
    version: *const c_char,
    stream: *const c_char,
) {
    if let Some(pti) = pti_as_subscriber() {
        // SAFETY: SYCL's arguments, passed on as they are.
        unsafe { (pti.init)(major, minor, version, stream) };
    }
}

/// A subscriber must have this. PTI's does nothing.
#[unsafe(no_mangle)]
extern "C" fn xptiTraceFinish(_stream: *const c_char) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn xptiQuerySubscriberStreamDetailLevel(
    stream: *const c_char,
    level: *mut c_void,
) -> bool {
    let query = pti_as_subscriber().and_then(|pti| pti.query_detail);
    // SAFETY: SYCL's arguments, passed on as they are.
    query.is_some_and(|query| unsafe { query(stream, level) })
}

fn pti_as_subscriber() -> Option<&'static subscriber::Functions> {
    os::contain(None, || subscriber::get(environment::settings().0.library(&VENDOR)))
}

/// What stands in front of the C library. Only the command line's build is ever preloaded, and
/// Intel's libraries exist for this one target.
#[cfg(all(
    feature = "cli",
    target_arch = "x86_64",
    target_env = "gnu",
    not(target_feature = "crt-static")
))]
mod c_library {
    use super::*;
    use crate::tracer::backend::xpu::{sharing, teardown};

    /// The C library's `dlsym` goes by its return address for `RTLD_NEXT` and `RTLD_DEFAULT`.
    /// So this jumps to the function that answers, and leaves no frame of its own.
    #[unsafe(no_mangle)]
    #[unsafe(naked)]
    unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
        // The third push aligns the stack.
        std::arch::naked_asm!(
            "push rdi", "push rsi", "push rdx",
            "call {choose}",
            "pop rdx", "pop rsi", "pop rdi",
            "jmp rax",
            choose = sym choose_dlsym,
        )
    }

    /// Allocators and sanitizers get here while they start, so this allocates nothing.
    unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> lookup::Dlsym {
        // SAFETY: `name` is a string, as `dlsym` requires.
        if lookup::is_in_one_library(handle) && unsafe { replacement_for(name) }.is_some() {
            dlsym_and_replace
        } else {
            lookup::next_dlsym()
        }
    }

    unsafe extern "C" fn dlsym_and_replace(
        handle: *mut c_void,
        name: *const c_char,
    ) -> *mut c_void {
        // SAFETY: the program's arguments, passed on as they are.
        let (found, replacement) =
            unsafe { (lookup::next_dlsym()(handle, name), replacement_for(name)) };
        os::contain(found, || match replacement {
            Some((original, ours))
                if environment::is_the_injected_copy() && original.keep(found) =>
            {
                ours
            }
            _ => found,
        })
    }

    /// # Safety
    /// `name` is null or a string.
    unsafe fn replacement_for(name: *const c_char) -> Option<lookup::Replacement> {
        let initialisers = [
            (&FOUND_INIT, init_by_name as *mut c_void),
            (&FOUND_INIT_DRIVERS, init_drivers_by_name as *mut c_void),
        ];
        // SAFETY: the caller's promise.
        let name = unsafe { os::library::c_bytes(name) };
        let mut all = initialisers.into_iter().chain(sharing::replacements());
        all.find(|(original, _)| original.name.to_bytes() == name)
    }

    /// How C++ libraries register the destructors of their statics.
    #[unsafe(no_mangle)]
    unsafe extern "C" fn __cxa_atexit(
        destructor: teardown::Destructor,
        object: *mut c_void,
        library: *mut c_void,
    ) -> i32 {
        // SAFETY: the caller's arguments, passed on as they are.
        unsafe { teardown::register(destructor, object, library) }
    }
}
