//! The interposer, `libgpufetto_level_zero.so`, which is preloaded only for Intel GPUs.
//!
//! Level Zero has no way to load a tool, so gpufetto has to override four functions of the Level
//! Zero loader and of the C library. `docs/intel.md` gives the reason for each. They are in a
//! library of their own so that they never affect a program that only links `libgpufetto.so`, or
//! that has it preloaded for an AMD GPU.
//!
//! This library only routes calls. The work is done by the [`InterposerHooks`] of `libgpufetto.so`,
//! which is preloaded beside it. If that library is absent, every call is passed on unchanged.
//!
//! Every process that inherits the environment runs this code, and allocators and sanitizers call
//! it while they are still starting. So it never allocates, and has no lock and no constructor.
//!
//! This file is the root of a crate with no dependencies. `build.rs` compiles it, and only for
//! x86-64 with glibc, which is the one target that Intel's libraries exist for.
#![no_std]

mod hooks;

use core::ffi::{CStr, c_char, c_int, c_void};
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicPtr, Ordering};
use core::{mem, ptr};

use hooks::{Destructor, ExitHandler, InterposerHooks, UNINITIALIZED, ZeInit, ZeInitDrivers};

const RTLD_DEFAULT: *mut c_void = ptr::null_mut();
const RTLD_NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);
const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;

/// Every function that `wrap_function` may wrap has a name that starts with one of these.
const WRAPPED_PREFIXES: [&[u8]; 2] = [b"zeInit", b"pti"];

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type CxaAtexit = unsafe extern "C" fn(Destructor, *mut c_void, *mut c_void) -> c_int;

// Before glibc 2.34, `dlopen` and `dlvsym` are in libdl.
#[link(name = "c")]
#[link(name = "dl")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
}

/// The table of `libgpufetto.so`. It stays null in a process that never uses Level Zero or PTI.
static HOOKS: AtomicPtr<InterposerHooks> = AtomicPtr::new(ptr::null_mut());

#[unsafe(no_mangle)]
unsafe extern "C" fn zeInit(flags: u32) -> u32 {
    let function = match find_hooks() {
        Some(hooks) => Some(hooks.ze_init),
        // SAFETY: the address is null, or that of the loader's `zeInit`.
        None => unsafe { mem::transmute::<*mut c_void, Option<ZeInit>>(find_in_loader(c"zeInit")) },
    };
    // SAFETY: `zeInit` accepts any flags.
    function.map_or(UNINITIALIZED, |function| unsafe { function(flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeInitDrivers(
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    let function = match find_hooks() {
        Some(hooks) => Some(hooks.ze_init_drivers),
        // SAFETY: the address is null, or that of the loader's `zeInitDrivers`.
        None => unsafe {
            mem::transmute::<*mut c_void, Option<ZeInitDrivers>>(find_in_loader(c"zeInitDrivers"))
        },
    };
    // SAFETY: the program made these arguments for `zeInitDrivers`, and they are unchanged.
    function.map_or(UNINITIALIZED, |function| unsafe { function(count, drivers, description) })
}

/// The C library's `dlsym` uses its return address to decide what `RTLD_NEXT` and `RTLD_DEFAULT`
/// mean. So this jumps to the function that does the lookup, and leaves no frame of its own.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // The first two pushes save the arguments, and the third aligns the stack.
    core::arch::naked_asm!(
        "push rdi", "push rsi", "push rdx",
        "call {choose}",
        "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        choose = sym choose_dlsym,
    )
}

/// Returns the function that is to answer a call of `dlsym` with these arguments.
unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // Only a lookup in one library gives the same result whoever calls it.
    if handle == RTLD_DEFAULT || handle == RTLD_NEXT || name.is_null() {
        return next_dlsym();
    }
    // SAFETY: `dlsym` requires `name` to be a terminated string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if WRAPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        dlsym_and_wrap
    } else {
        next_dlsym()
    }
}

unsafe extern "C" fn dlsym_and_wrap(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // Our own lookup comes first, so that `dlerror` describes the program's.
    let hooks = find_hooks();
    // SAFETY: the program made these arguments for `dlsym`, and they are unchanged.
    let found = unsafe { next_dlsym()(handle, name) };
    match hooks {
        // SAFETY: `name` is a terminated string, and `found` is the symbol of that name.
        Some(hooks) if !found.is_null() => unsafe { (hooks.wrap_function)(name, found) },
        _ => found,
    }
}

/// C++ libraries call this to register the destructors of their statics.
#[unsafe(no_mangle)]
unsafe extern "C" fn __cxa_atexit(
    destructor: Destructor,
    object: *mut c_void,
    library: *mut c_void,
) -> c_int {
    let mut handler = ExitHandler { destructor, object, library };
    // gpufetto starts PTI only after Level Zero, so the hooks are known by the time they matter.
    if let Some(hooks) = known_hooks() {
        handler = (hooks.wrap_exit_handler)(handler);
    }
    // SAFETY: this is the caller's own handler, or one that calls it with the same object.
    unsafe { next_cxa_atexit()(handler.destructor, handler.object, handler.library) }
}

/// A library without `std` must have a panic handler, although nothing in this one can panic.
#[panic_handler]
fn on_panic(_: &PanicInfo) -> ! {
    abort()
}

/// Returns the table of `libgpufetto.so`, and looks it up if that has not succeeded yet.
fn find_hooks() -> Option<&'static InterposerHooks> {
    if known_hooks().is_none() {
        let name = c"gpufetto_internal_interposer_hooks_v1";
        // SAFETY: `name` is a terminated string.
        let table = unsafe { next_dlsym()(RTLD_DEFAULT, name.as_ptr()) };
        HOOKS.store(table.cast(), Ordering::Release);
    }
    known_hooks()
}

fn known_hooks() -> Option<&'static InterposerHooks> {
    // SAFETY: the pointer is null, or points to a constant table. The dynamic loader never unloads
    // a library in which a preloaded one has found a symbol through `RTLD_DEFAULT`.
    unsafe { HOOKS.load(Ordering::Acquire).as_ref() }
}

/// Returns the address of a function of the program's Level Zero loader, or null. `RTLD_NEXT` would
/// miss a loader that only a plugin or a Python extension is linked with.
fn find_in_loader(name: &CStr) -> *mut c_void {
    // SAFETY: both strings are terminated, and `RTLD_NOLOAD` loads no code.
    unsafe {
        let loader = dlopen(c"libze_loader.so.1".as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
        if loader.is_null() { ptr::null_mut() } else { next_dlsym()(loader, name.as_ptr()) }
    }
}

/// Returns the `dlsym` that the process would use without us: the C library's, or that of another
/// preloaded tool.
fn next_dlsym() -> Dlsym {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut next = NEXT.load(Ordering::Relaxed);
    // SAFETY: every glibc for x86-64 has `dlsym` in that version, with this signature.
    unsafe {
        if next.is_null() {
            let name = c"dlsym".as_ptr();
            let glibc_dlsym = dlvsym(RTLD_NEXT, name, c"GLIBC_2.2.5".as_ptr());
            next = mem::transmute::<*mut c_void, Dlsym>(glibc_dlsym)(RTLD_NEXT, name);
            NEXT.store(next, Ordering::Relaxed);
        }
        mem::transmute::<*mut c_void, Dlsym>(next)
    }
}

/// Returns the `__cxa_atexit` that the process would use without us.
fn next_cxa_atexit() -> CxaAtexit {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut next = NEXT.load(Ordering::Relaxed);
    // SAFETY: every glibc has this function, with this signature.
    unsafe {
        if next.is_null() {
            next = next_dlsym()(RTLD_NEXT, c"__cxa_atexit".as_ptr());
            NEXT.store(next, Ordering::Relaxed);
        }
        mem::transmute::<*mut c_void, CxaAtexit>(next)
    }
}
