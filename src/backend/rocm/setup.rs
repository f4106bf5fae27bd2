//! AMD, as the command line sees it.

use std::path::{Path, PathBuf};

use crate::backend::vendor::{Finding, Injection, Vendor, with_version};
use crate::os::library;

pub const VENDOR: Vendor =
    Vendor { name: "AMD", library_setting: "rocprofiler_library", inject, examine };

fn inject(injection: &mut Injection, _: Option<&Path>) -> Result<(), String> {
    const TOOLS: &str = "ROCP_TOOL_LIBRARIES";
    injection.join(TOOLS);
    // ROCm 7.0 drops what comes after the last colon of a list.
    let tools = injection.get(TOOLS);
    if tools.contains(':') {
        injection.set(TOOLS, tools + ":");
    }
    Ok(())
}

fn examine(_: Option<&Path>) -> Vec<Finding> {
    let root = std::env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
    let folders = library::search_path().chain([root.join("lib")]).chain(library::system_folders());
    let names = ["librocprofiler-sdk.so.1", "librocprofiler-sdk.so.0"];
    let sdk =
        folders.flat_map(|folder| names.map(|name| folder.join(name))).find(|path| path.exists());
    let driver = Path::new("/dev/kfd");
    let no_driver = "/dev/kfd is not there; install amdgpu, or give the container --device /dev/kfd --device /dev/dri";
    let no_sdk = "librocprofiler-sdk was not found; install rocprofiler-sdk from ROCm 6.2 or later";
    vec![
        ("driver", driver.exists().then(|| with_version(driver)).ok_or(no_driver.to_owned())),
        ("rocprofiler-sdk", sdk.as_deref().map(with_version).ok_or(no_sdk.to_owned())),
    ]
}
