//! Level Zero has no way to load a tool, so we are preloaded and stand in front
//! of its two initialisers. A program that calls neither never notices us.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::xpu::pti::Pti;
use crate::backend::xpu::{VENDOR, Xpu, loader};
use crate::os::{self, process};
use crate::session::environment;
use crate::session::runtime::{Runtime, START_WAIT};

#[unsafe(no_mangle)]
extern "C" fn zeInit(flags: u32) -> u32 {
    os::contain(loader::UNINITIALIZED, || attach_on_success(loader::init(flags)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn zeInitDrivers(
    count: *mut u32,
    drivers: *mut c_void,
    description: *mut c_void,
) -> u32 {
    // SAFETY: the program's arguments, passed on as they are.
    let result = os::contain(loader::UNINITIALIZED, || unsafe {
        loader::init_drivers(count, drivers, description)
    });
    // This one can succeed and yet find no driver, which `zeInit` cannot.
    // SAFETY: after a success, `count` is valid.
    if result == loader::SUCCESS && unsafe { count.as_ref() }.is_some_and(|&count| count > 0) {
        attach_on_success(result);
    }
    result
}

/// PTI sees SYCL's calls only if it is there before SYCL starts.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn attach_before_sycl() {
        os::contain((), || {
            let is_preloaded =
                std::env::var_os("LD_PRELOAD").is_some() && environment::is_injected();
            if is_preloaded && process::mapped_library("libsycl.so").is_some() {
                zeInit(loader::GPUS_ONLY);
            }
        });
    }
    attach_before_sycl
};

fn attach_on_success(result: u32) -> u32 {
    // Also keeps out PTI's own call of `zeInit`.
    static ATTACHED: AtomicBool = AtomicBool::new(false);
    os::contain((), || {
        if result == loader::SUCCESS
            && environment::is_the_injected_copy()
            && !ATTACHED.swap(true, Ordering::Relaxed)
        {
            let runtime = Runtime::injected();
            match Pti::load(runtime.settings().library(&VENDOR)) {
                Ok(pti) => runtime.add_backend(Xpu::new(runtime.intake, pti), START_WAIT),
                Err(why) => runtime.intake.warn(format!("Level Zero is not traced: {why}")),
            }
        }
    });
    result
}
