//! Starts CUDA and CUPTI in `record`, and says what to do where the counters cannot be had.

use std::path::{Path, PathBuf};

use super::cupti::{CuptiError, PmSampling, code};
use crate::os::process;
use crate::os::thread::Borrowed;
use crate::trace::activity::Device;
use crate::tracer::backend::cuda::{locate, start_cuda};

/// CUPTI's profiler in this process, with the GPUs that the process sees.
pub struct Profiler {
    pub cupti: PmSampling,
    gpus: Vec<Device>,
}

impl Profiler {
    /// Loads the libcupti at `library`, or else the best one on this machine. It makes no context.
    pub fn open(library: Option<&Path>) -> Result<Self, String> {
        // The driver's threads inherit this thread's signal mask.
        let _borrowed = Borrowed::this_thread();
        let (_, driver, gpus) = start_cuda()
            .map_err(|why| format!("`record` cannot start CUDA in its own process: {why}"))?;
        let cupti = PmSampling::new(&locate::cupti(library, driver.version().map(|it| it.0))?)?;
        cupti.initialize_profiler().map_err(|error| explain(&error))?;
        Ok(Self { cupti, gpus })
    }

    pub fn gpu_with_uuid(&self, uuid: &[u8]) -> Result<&Device, String> {
        let found = self.gpus.iter().find(|gpu| gpu.uuid.is_some_and(|own| own == uuid));
        found.ok_or_else(|| {
            "`record` does not see that GPU; start it with the job's CUDA_VISIBLE_DEVICES, or with \
             none"
                .to_owned()
        })
    }
}

/// Returns the libcupti that a traced process has loaded. A process of another user gets `None`,
/// since that user could otherwise run any code as us.
pub fn cupti_of(peer: libc::ucred) -> Option<PathBuf> {
    if peer.uid != rustix::process::geteuid().as_raw() {
        return None;
    }
    process::library_mapped_in(peer.pid, "libcupti.so")
}

/// Returns the reason for a refusal and its fix, or else the error as it is.
pub fn explain(error: &CuptiError) -> String {
    let reason = match error.code {
        code::INSUFFICIENT_PRIVILEGES => {
            "the driver lets only administrators read the GPU's counters; run `record` as root, \
             give its container --cap-add=SYS_ADMIN, or load the module nvidia with \
             NVreg_RestrictProfilingToAdminUsers=0"
        }
        code::HARDWARE_BUSY | code::INVALID_OPERATION => {
            "another tool holds the GPU's counters; stop Nsight, another `record --kernel-metrics` \
             or the job's own profiler, or pause DCGM with `dcgmi profile --pause`"
        }
        code if code::UNSUPPORTED_DEVICES.contains(&code) => {
            "the driver has no such counters for a MIG instance or a virtual or confidential GPU; \
             use a whole GPU"
        }
        _ => return error.to_string(),
    };
    format!("{reason} ({error})")
}
