//! Finds HIP, and the rocprofiler-sdk and ROCr that go with it. ROCr is the HSA runtime under HIP.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::sdk::SdkFunctions;
use super::version::SdkVersion;
use crate::os::library::{self, Library};
use crate::os::log::log;
use crate::os::process;

const HIP: &str = "libamdhip64.so";
const ROCR: &str = "libhsa-runtime64.so";
pub const SDK: &str = "librocprofiler-sdk.so";
/// The versions in the names of HIP and of the SDK that was released with it, newest first.
/// ROCm 10 has the names of ROCm 7.
const RELEASES: [(&str, &str); 2] = [(".7", ".1"), (".6", ".0")];

/// Loads the SDK, unless `check` refuses its version. A copy that the program has loaded comes
/// first, since only one copy can intercept HIP. Next comes the one that the user names, and then
/// the best match for the HIP that is loaded.
///
/// If the file's name has the version, a refused SDK is not even loaded. Otherwise it is loaded and
/// asked, which does not start it.
pub fn sdk(
    setting: Option<&Path>,
    check: impl Fn(SdkVersion) -> Result<(), String>,
) -> Result<(Library, SdkVersion), String> {
    let with_version = |sdk: Library| -> Result<_, String> {
        let version = SdkFunctions::from_library(&sdk)?.version();
        Ok((sdk, version))
    };
    let checked = |(sdk, version)| check(version).map(|()| (sdk, version));
    let check_name = |path: &Path| SdkVersion::in_file_name(path).map_or(Ok(()), &check);
    if let Some(sdk) = process::mapped_library(SDK).and_then(Library::already_loaded) {
        return checked(with_version(sdk)?);
    }
    // The SDK sets this variable for the program's children. It names the file in which the loader
    // found `rocprofiler_set_api_table`, and that may be ours.
    let amd_variable = env::var_os("ROCPROFILER_REGISTER_LIBRARY").map(PathBuf::from);
    let amd_variable =
        amd_variable.filter(|path| path.is_absolute() && !library::is_named(path, "libgpufetto"));
    if let Some(path) = setting.or(amd_variable.as_deref()) {
        check_name(path)?;
        return checked(with_version(Library::load(path)?)?);
    }
    // PyTorch's wheels drop the version from the file's name, but the loader knows it.
    let is_loaded = |version| Library::already_loaded(format!("{HIP}{version}")).is_some();
    let release = RELEASES.into_iter().find(|&(hip, _)| is_loaded(hip));
    let mut refusal = None;
    for path in sdk_candidates(release.map(|(_, sdk)| sdk)) {
        check_name(&path)?;
        match Library::load(&path).and_then(with_version) {
            Ok(found) => return checked(found),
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

/// Returns the path of the ROCr library that the loaded HIP uses, or will load as it starts.
pub fn rocr() -> Option<PathBuf> {
    process::mapped_library(ROCR).or_else(|| {
        let hip = process::mapped_library(HIP)?;
        let names = [format!("{ROCR}.1"), ROCR.to_owned()];
        names.into_iter().map(|name| hip.with_file_name(name)).find(|path| path.exists())
    })
}

/// Returns the folders in which ROCm's libraries may be, in the order that `docs/amd.md` gives.
fn folders() -> impl Iterator<Item = PathBuf> {
    let prefixes = library::python_prefixes();
    let packages = prefixes.iter().flat_map(|prefix| library::package_folders(prefix));
    // These are the packages of PyTorch and of TheRock, which is AMD's build of ROCm as wheels.
    let wheels = packages.flat_map(|all| ["torch", "_rocm_sdk_core"].map(|name| all.join(name)));
    let wheels = Vec::from_iter(wheels);

    let side_by_side = versioned_folders(Path::new("/opt"), "rocm-");
    let named = env::var_os("ROCM_PATH").map(PathBuf::from);
    let installed = named.into_iter().chain(prefixes).chain(["/opt/rocm".into()]);
    // The packages of ROCm 7.14 and later install into a folder such as /opt/rocm/core-10.0. Only
    // the complete set of them makes the link /opt/rocm/lib.
    let installed = installed.flat_map(|root| {
        let cores = versioned_folders(&root, "core-");
        [root].into_iter().chain(cores)
    });

    let lib = |root: PathBuf| root.join("lib");
    (wheels.into_iter().map(lib))
        .chain(library::search_path())
        .chain(installed.chain(side_by_side).map(lib))
        .chain(library::system_folders())
        .filter(|folder| folder.is_absolute())
}

/// Returns the entries of `parent` whose names are `prefix` and a version, newest first.
fn versioned_folders(parent: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(entries.filter_map(|entry| {
        let name = entry.file_name();
        let parts = name.to_str()?.strip_prefix(prefix)?.split('.');
        Some((Vec::from_iter(parts.map(|part| part.parse::<u32>().ok())), entry.path()))
    }));
    found.sort_unstable();
    found.into_iter().rev().map(|(_, path)| path).collect()
}
