//! What the command line needs for NVIDIA: the variables that inject us into a program, and the
//! checks that `doctor` makes.

use std::path::Path;

use super::cupti::Cupti;
use super::driver::{self, Driver};
use super::locate;
use super::nccl::offer::offer_plugin;
use crate::os::library::Library;
use crate::trace::activity::Device;
use crate::tracer::backend::vendor::{DoctorCheck, Injection, Vendor};

pub const VENDOR: Vendor =
    Vendor { name: "NVIDIA", library_setting: "cupti_library", inject, run_checks };

/// Makes the driver, NVTX and NCCL load us. CUPTI is not looked for until a session starts, since
/// the program may bring its own.
fn inject(injection: &mut Injection, _: Option<&Path>) -> Result<(), String> {
    injection.set_as_only_tool("CUDA_INJECTION64_PATH");
    injection.set_as_only_tool("NVTX_INJECTION64_PATH");
    offer_plugin(injection);
    Ok(())
}

fn run_checks(setting: Option<&Path>) -> Vec<DoctorCheck> {
    let (library, driver, gpus) = match start_cuda() {
        Ok(found) => found,
        Err(why) => {
            let fix = "install NVIDIA's driver, or give the container its GPUs (--gpus all)";
            return vec![("driver", Err(format!("{why}; {fix}")))];
        }
    };
    let (major, minor) = driver.version().unwrap_or_default();
    let mut findings =
        vec![("driver", Ok(format!("{}, for CUDA {major}.{minor}", library.path.display())))];
    for gpu in gpus {
        let address = gpu.pci.map(|address| address.to_string()).unwrap_or_default();
        let architecture = gpu.architecture.unwrap_or_default();
        findings.push(("GPU", Ok(format!("{}, {architecture}, at {address}", gpu.name))));
    }
    let cupti = locate::cupti(setting, Some(major)).and_then(Cupti::new).map(|cupti| {
        let (path, version) = (cupti.path().display(), cupti.version);
        format!("{path}, version {version}; a program's own copy comes first")
    });
    findings.push(("CUPTI", cupti));
    findings
}

/// Starts CUDA in this process, and returns the driver with its GPUs.
pub fn start_cuda() -> Result<(Library, Driver, Vec<Device>), String> {
    let library = Library::system(driver::LIBRARY_NAME)?;
    let driver = Driver::from_library(&library)?;
    driver.initialize().map_err(|code| format!("cuInit failed with error {code}"))?;
    let gpus = Vec::from_iter(driver.gpus().into_iter().flatten().map(|gpu| gpu.device));
    if gpus.is_empty() {
        Err("the driver sees none".to_owned())
    } else {
        Ok((library, driver, gpus))
    }
}
