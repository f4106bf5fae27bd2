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
/// From this version on, one thread waits for all kernels. Before it, each running kernel holds a
/// thread of a small pool, so kernels that wait for each other can deadlock.
const FIRST_WITHOUT_HANDLER_POOL: SdkVersion = SdkVersion(1, 4, 2);

pub fn uses_interposition(sdk: SdkVersion) -> bool {
    sdk >= FIRST_WITH_INTERPOSITION && !is_interposition_off()
}

/// Checks that a tool may register for kernels with this SDK, without calling the SDK or ROCr. An
/// error has the reason and the fixed release. If `are_ignored`, no fault counts.
pub fn check(sdk: SdkVersion, are_ignored: bool) -> Result<(), String> {
    if are_ignored {
        Ok(())
    } else if uses_interposition(sdk) {
        check_interposition(sdk)
    } else {
        check_intercept_queues(sdk)
    }
}

fn check_interposition(sdk: SdkVersion) -> Result<(), String> {
    if sdk >= FIRST_WITHOUT_HANDLER_POOL {
        return Ok(());
    }
    Err(format!(
        "rocprofiler-sdk {sdk} can hang a job whose kernels it traces; start the job with \
         ROCPROFILER_QUEUE_INTERPOSITION=0, or install ROCm 10.2 (rocprofiler-sdk 1.4.2), which \
         has the fix"
    ))
}

fn check_intercept_queues(sdk: SdkVersion) -> Result<(), String> {
    if !overruns_intercept_queues(&rocr_build_id().unwrap_or_default(), sdk) {
        return Ok(());
    }
    Err("the runtime of ROCm 7.2 to 7.12 can corrupt the job's memory once a tool intercepts its \
         queues; ROCm 7.13 has the fix, and if your build has it too, set rocm_checks=off"
        .to_owned())
}

/// Reads the SDK's switch as the SDK does.
fn is_interposition_off() -> bool {
    let value = env::var("ROCPROFILER_QUEUE_INTERPOSITION").unwrap_or_default().to_lowercase();
    value.parse() == Ok(0_u32) || ["off", "false", "no", "n", "f"].contains(&&*value)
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
