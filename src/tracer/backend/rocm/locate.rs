//! Finds HIP, and the rocprofiler-sdk that goes with it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::sdk::SdkFunctions;
use crate::os::library::{self, Library};
use crate::os::log::log;
use crate::os::process;

const HIP: &str = "libamdhip64.so";
const SDK: &str = "librocprofiler-sdk.so";
/// The versions in the names of HIP and of the SDK that was released with it, newest first.
const RELEASES: [(&str, &str); 2] = [(".7", ".1"), (".6", ".0")];

/// Loads the SDK. A copy that the program has loaded comes first, since only one copy can intercept
/// HIP. Next comes the one that the user names, and then the best match for the HIP that is loaded.
pub fn sdk(setting: Option<&Path>) -> Result<Library, String> {
    let usable = |sdk: Library| SdkFunctions::from_library(&sdk).map(|_| sdk);
    if let Some(sdk) = process::mapped_library(SDK).and_then(Library::already_loaded) {
        return usable(sdk);
    }
    let amd_variable = env::var_os("ROCPROFILER_REGISTER_LIBRARY").map(PathBuf::from);
    if let Some(path) = setting.or(amd_variable.as_deref().filter(|path| path.is_absolute())) {
        return Library::load(path).and_then(usable);
    }
    // PyTorch's wheels drop the version from the file's name, but the loader knows it.
    let is_loaded = |version| Library::already_loaded(format!("{HIP}{version}")).is_some();
    let release = RELEASES.into_iter().find(|&(hip, _)| is_loaded(hip));
    let mut refusal = None;
    for path in sdk_candidates(release.map(|(_, sdk)| sdk)) {
        match Library::load(&path).and_then(usable) {
            Ok(sdk) => return Ok(sdk),
            Err(why) => refusal = refusal.or(Some(why)),
        }
    }
    let (hip, version) = release.unwrap_or_default();
    let problem = refusal.unwrap_or_else(|| format!("{SDK}{version} was not found"));
    Err(format!(
        "{problem}; install rocprofiler-sdk from the ROCm release that {HIP}{hip} is from (6.2 or \
         later), or name it in the setting rocprofiler_library"
    ))
}

/// Returns the files that may be the SDK, best first. An SDK of another major release expects
/// different tables of HIP functions. So a file with no version in its name is accepted only from
/// HIP's own folder.
fn sdk_candidates(version: Option<&str>) -> Vec<PathBuf> {
    let versions = version.map_or(RELEASES.map(|(_, sdk)| sdk).into(), |version| vec![version]);
    let beside_hip = process::mapped_library(HIP).map(|hip| hip.with_file_name(SDK));
    let own_folder = beside_hip.as_deref().and_then(Path::parent).map(Path::to_owned);
    let mut paths = Vec::from_iter(beside_hip);
    for folder in own_folder.into_iter().chain(folders()) {
        paths.extend(versions.iter().map(|version| folder.join(format!("{SDK}{version}"))));
    }
    log!(TRACE, "looking for rocprofiler-sdk", paths);
    paths.retain(|path| path.exists());
    paths
}

/// Returns the path of the HIP library that a program is most likely to use.
pub fn hip() -> Option<PathBuf> {
    let versions = RELEASES.into_iter().map(|(hip, _)| hip).chain([""]);
    let names = Vec::from_iter(versions.map(|version| format!("{HIP}{version}")));
    folders()
        .find_map(|folder| names.iter().map(|name| folder.join(name)).find(|path| path.exists()))
}

/// Returns the folders in which ROCm's libraries may be, in the order that `docs/amd.md` gives.
fn folders() -> impl Iterator<Item = PathBuf> {
    let prefixes = library::python_prefixes();
    let packages = prefixes.iter().flat_map(|prefix| library::package_folders(prefix));
    // These are the packages of PyTorch and of TheRock, which is AMD's build of ROCm as wheels.
    let wheels = packages.flat_map(|all| ["torch", "_rocm_sdk_core"].map(|name| all.join(name)));
    let wheels = Vec::from_iter(wheels);

    let in_opt = fs::read_dir("/opt").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut side_by_side = Vec::from_iter(in_opt.filter(|root| library::is_named(root, "rocm-")));
    side_by_side.sort_unstable_by(|a, b| b.cmp(a));
    let named = env::var_os("ROCM_PATH").map(PathBuf::from);
    let installed = named.into_iter().chain(prefixes).chain(["/opt/rocm".into()]);

    let lib = |root: PathBuf| root.join("lib");
    (wheels.into_iter().map(lib))
        .chain(library::search_path())
        .chain(installed.chain(side_by_side).map(lib))
        .chain(library::system_folders())
        .filter(|folder| folder.is_absolute())
}
