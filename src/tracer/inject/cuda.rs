//! The entry points through which the CUDA driver, NVTX, NCCL and `record --attach` load us.

use std::ffi::c_char;

use crate::os;
use crate::os::library::c_bytes;
use crate::tracer::backend::cuda::nccl::plugin::{self, Plugin};
use crate::tracer::backend::cuda::{Cuda, VENDOR, nvtx};
use crate::tracer::session::environment;
use crate::tracer::session::runtime::{Runtime, START_WAIT};

/// The CUDA driver calls this as it starts, in the library named by `CUDA_INJECTION64_PATH`.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> i32 {
    os::catch_panic((), add_cuda);
    // Whatever went wrong has been reported, and is no reason for CUDA to fail.
    1
}

/// The stub that `record --attach` writes into a process calls this on a new thread. The stub is
/// always from the same build, and this function is not part of the API.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpufetto_internal_attach(settings: *const c_char) {
    os::catch_panic((), || {
        os::stderr::note_attach();
        // SAFETY: the stub passes a terminated string on its stack.
        environment::attach_with(String::from_utf8_lossy(unsafe { c_bytes(settings) }).into());
        add_cuda();
    });
}

fn add_cuda() {
    let runtime = Runtime::injected();
    let cuda = Cuda::new(runtime.intake, runtime.settings().library(&VENDOR));
    runtime.add_backend(cuda, START_WAIT);
}

/// Each copy of NVTX calls this at its first use, in the library named by `NVTX_INJECTION64_PATH`.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(get_exports: nvtx::GetExportTable) -> i32 {
    os::catch_panic(false, || {
        Runtime::injected_or_plain();
        // SAFETY: NVTX passes its own `GetExportTable` function.
        unsafe { nvtx::install(get_exports) }
    })
    .into()
}

/// Each copy of NVTX calls this for each extension that the program uses, after it has called
/// `InitializeInjectionNvtx2`.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtxExtension(
    module: &nvtx::extension::ExtensionModule,
) -> i32 {
    // SAFETY: NVTX passes a valid description of the extension's module.
    os::catch_panic(false, || unsafe { nvtx::extension::install(module) }).into()
}

/// NCCL looks for these tables in its profiler plugin, and uses the latest version that it knows.
#[unsafe(no_mangle)]
static ncclProfiler_v4: Plugin = plugin::VERSION_4;
#[unsafe(no_mangle)]
static ncclProfiler_v5: Plugin = plugin::VERSION_5;
