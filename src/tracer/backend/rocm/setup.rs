//! What the command line does for AMD GPUs: it sets a program's variables, and runs the checks of
//! `gpufetto doctor`.

use std::path::Path;

use rustix::fs::Access;

use super::faults;
use super::locate;
use crate::os::library::Library;
use crate::tracer::backend::vendor::{DoctorCheck, Injection, Vendor, with_version};

pub const VENDOR: Vendor =
    Vendor { name: "AMD", library_setting: "rocprofiler_library", inject, run_checks };

const DRIVER: &str = "/dev/kfd";

/// Preloads our library on any machine that may run HIP. The SDK is not looked for until the
/// program uses HIP, because the program may bring its own copies of both.
fn inject(injection: &mut Injection, setting: Option<&Path>) -> Result<(), String> {
    if setting.is_some() || Path::new(DRIVER).exists() || locate::hip().is_some() {
        injection.preload();
    }
    Ok(())
}

fn run_checks(setting: Option<&Path>) -> Vec<DoctorCheck> {
    let driver = rustix::fs::access(DRIVER, Access::READ_OK | Access::WRITE_OK).map_err(|error| {
        format!(
            "{DRIVER}: {error}; install amdgpu and join the group `render`, or give the container \
             --device /dev/kfd --device /dev/dri"
        )
    });
    // HIP is loaded first, because its release decides which SDK is suitable.
    let hip = load_hip();
    let sdk = locate::sdk(setting, |_| Ok(()));
    let fault = sdk.as_ref().ok().and_then(|&(_, version)| faults::check(version, false).err());
    let mut checks = vec![
        ("driver", driver.map(|()| DRIVER.to_owned())),
        ("HIP", hip),
        ("rocprofiler-sdk", sdk.map(|(sdk, _)| with_version(&sdk.path))),
    ];
    checks.extend(fault.map(|reason| ("fix for ROCm", Err(reason))));
    checks
}

fn load_hip() -> Result<String, String> {
    const FIX: &str = "install AMD's build of ROCm 6.2 or later";
    let path = locate::hip().ok_or(format!("libamdhip64 was not found; {FIX}"))?;
    let (hip, shown) = (Library::load(&path)?, with_version(&path));
    if !hip.has("rocprofiler_register_library_api_table") {
        return Err(format!(
            "{shown} was built without rocprofiler-register, so no tool sees it; {FIX}"
        ));
    }
    Ok(format!("{shown}; a program's own copy comes first"))
}
