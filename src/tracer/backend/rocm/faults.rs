//! Knows which releases of ROCm can hang or corrupt a job whose kernels are traced. Recording and
//! `gpufetto doctor` both ask here, and `docs/amd.md` gives the evidence.
//!
//! The SDK sees kernels in one of two ways:
//!
//! - With *intercept queues*, ROCr passes every packet through the SDK. That is so from the moment
//!   at which a tool registers for kernels, even if the tool never starts to trace.
//! - With *queue interposition*, the SDK wraps the functions that write to a queue, and passes them
//!   through while no tool traces. This is the default from SDK 1.3.2.

use std::{env, fs};

use memchr::memmem;

use super::locate;
use super::version::SdkVersion;

const FIRST_WITH_INTERPOSITION: SdkVersion = SdkVersion(1, 3, 2);
/// From this version on, one thread waits for all kernels, in place of a pool of threads.
const FIRST_WITHOUT_HANDLER_POOL: SdkVersion = SdkVersion(1, 4, 2);
const INTERPOSITION_FIX: &str = "ROCm 10.2 (rocprofiler-sdk 1.4.2) has the fix";

/// The faults of the ROCm in this process. Each check fails with the reason and the fixed release.
#[derive(Clone, Copy)]
pub struct Faults {
    sdk: SdkVersion,
    pub uses_interposition: bool,
    overruns_intercept_queues: bool,
    /// The size of the SDK's pool of threads, each of which waits for one running kernel.
    handler_threads: Option<u32>,
}

impl Faults {
    /// Works the faults out without calling the SDK or ROCr. If `are_ignored`, all checks pass.
    pub fn of(sdk: SdkVersion, are_ignored: bool) -> Self {
        let uses_interposition = sdk >= FIRST_WITH_INTERPOSITION && !is_interposition_off();
        let mut faults = Self {
            sdk,
            uses_interposition,
            overruns_intercept_queues: false,
            handler_threads: None,
        };
        if are_ignored {
            return faults;
        }
        if !uses_interposition {
            let build_id = rocr_build_id().unwrap_or_default();
            faults.overruns_intercept_queues = overruns_intercept_queues(&build_id, sdk);
        } else if sdk < FIRST_WITHOUT_HANDLER_POOL {
            faults.handler_threads = Some(handler_threads());
        }
        faults
    }

    /// Checks that a tool may register for kernels at all.
    pub fn check_registering(self) -> Result<(), String> {
        if !self.overruns_intercept_queues {
            return Ok(());
        }
        Err("the runtime of ROCm 7.2 to 7.12 can corrupt the job's memory once a tool intercepts \
             its queues; ROCm 7.13 has the fix, and if your build has it too, set rocm_checks=off"
            .to_owned())
    }

    /// Checks that tracing may start for the first time on queues that are in use.
    pub fn check_late_start(self) -> Result<(), String> {
        if self.handler_threads.is_none() {
            return Ok(());
        }
        Err(format!(
            "rocprofiler-sdk {} can hang if tracing starts after the job has begun to use its \
             GPUs, so record from the job's start; {INTERPOSITION_FIX}",
            self.sdk
        ))
    }

    /// Checks that the kernels of this many GPUs may be traced in one process. The kernels of a
    /// collective end only together, and so each needs a thread of its own.
    pub fn check_gpu_count(self, gpus: u32) -> Result<(), String> {
        match self.handler_threads {
            Some(threads) if gpus > threads => Err(format!(
                "rocprofiler-sdk {} can hang if it traces more than {threads} GPUs in one process, \
                 so set ROCPROFILER_ASYNC_SIGNAL_HANDLER_THREADS to at least their number; \
                 {INTERPOSITION_FIX}",
                self.sdk
            )),
            _ => Ok(()),
        }
    }

    /// Returns the reason for each thing that may be refused.
    pub fn reasons(self) -> impl Iterator<Item = String> {
        let checks =
            [self.check_registering(), self.check_late_start(), self.check_gpu_count(u32::MAX)];
        checks.into_iter().filter_map(Result::err)
    }
}

/// Reads the SDK's switch as the SDK does.
fn is_interposition_off() -> bool {
    let value = env::var("ROCPROFILER_QUEUE_INTERPOSITION").unwrap_or_default().to_lowercase();
    value.parse() == Ok(0_u32) || ["off", "false", "no", "n", "f"].contains(&&*value)
}

/// Follows `get_async_signal_handler` in the SDK's `queue_interposition.cpp`.
fn handler_threads() -> u32 {
    let variables = ["ROCPROFILER_ASYNC_SIGNAL_HANDLER_THREADS", "GPU_MAX_HW_QUEUES"];
    let number_in = |variable| env::var(variable).ok()?.parse().ok();
    variables.into_iter().find_map(number_in).unwrap_or(4).max(1)
}

/// Returns the text by which ROCr's file names its build, such as `1.18.0-rocm-rel-7.2-43-fc00`.
/// ROCr's version alone does not tell ROCm 7.0 from 7.2, and wheels drop it from the file's name.
fn rocr_build_id() -> Option<String> {
    const LABEL: &[u8] = b"ROCR BUILD ID: ";
    let file = fs::read(locate::rocr()?).ok()?;
    let rest = &file[memmem::find(&file, LABEL)? + LABEL.len()..];
    let text = String::from_utf8_lossy(&rest[..memchr::memchr(0, rest)?]);
    Some(text.trim_matches('"').to_owned())
}

/// Returns whether ROCr's `InterceptQueue::StoreRelaxed` runs past the end of a buffer when a batch
/// of packets wraps around the queue's ring.
fn overruns_intercept_queues(build_id: &str, sdk: SdkVersion) -> bool {
    if let Some((_, release)) = build_id.split_once("-rocm-rel-") {
        return release.split(['.', '-']).take(2).eq(["7", "2"]);
    }
    // Builds by TheRock or by a distribution name no release, so the SDK's version dates them. Some
    // images put a newer SDK on the ROCr of ROCm 7.2, whose version is 1.18.
    sdk >= SdkVersion(1, 1, 0) && (sdk < SdkVersion(1, 3, 0) || build_id.starts_with("1.18."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_is_dated_by_its_release_or_else_by_the_sdk() {
        for (build_id, sdk, is_faulty) in [
            ("1.18.0-rocm-rel-7.1-20-0", SdkVersion(1, 1, 0), false),
            ("1.18.0-rocm-rel-7.2-81-0", SdkVersion(1, 0, 0), true),
            ("1.18.0-local-build-0", SdkVersion(1, 0, 0), false),
            ("1.18.0-local-build-0", SdkVersion(1, 3, 2), true),
            ("", SdkVersion(1, 2, 1), true),
            ("1.21.0-local-build-2b22ab01", SdkVersion(1, 3, 2), false),
        ] {
            assert_eq!(overruns_intercept_queues(build_id, sdk), is_faulty, "{build_id} {sdk}");
        }
    }
}
