//! How the CUDA driver and NVTX load us.

use crate::backend::cuda::{Cuda, VENDOR, nvtx};
use crate::os;
use crate::session::runtime::{Runtime, START_WAIT};

/// Called by the CUDA driver, as it starts, in the library named by `CUDA_INJECTION64_PATH`.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> i32 {
    os::contain((), || {
        let runtime = Runtime::injected();
        let cuda = Cuda::new(runtime.intake, runtime.settings().library(&VENDOR));
        runtime.add_backend(cuda, START_WAIT);
    });
    // Whatever went wrong has been reported, and is no reason for CUDA to fail.
    1
}

/// Called by each copy of NVTX, at its first use, in the library named by `NVTX_INJECTION64_PATH`.
#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(get_exports: nvtx::GetExportTable) -> i32 {
    os::contain(false, || {
        Runtime::for_tool();
        // SAFETY: NVTX passed the function.
        unsafe { nvtx::install(get_exports) }
    })
    .into()
}
