//! Finds the one libcupti that this process should use.

use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use crate::os::library::{self, Library};
use crate::os::log::log;
use crate::os::process;

const NEWEST_MAJOR: u32 = 15;
const OLDEST_MAJOR: u32 = 12;

/// Returns the program's own libcupti if it has loaded one, since two copies in a process clash.
/// Otherwise it loads the one that `setting` names, or else the one that the program is most likely
/// to load later.
pub fn cupti(setting: Option<&Path>, driver_major: Option<u32>) -> Result<Library, String> {
    if let Some(path) = process::mapped_library("libcupti.so") {
        log!(DEBUG, "the program has loaded its own CUPTI", path);
        // The versioned name gives the copy that the program's own calls are bound to, such as a
        // preloaded one beside PyTorch's. It also finds a file that was replaced after it was mapped.
        let majors = major_of(&path).into_iter().chain(OLDEST_MAJOR..=NEWEST_MAJOR);
        let by_name = majors.map(|major| PathBuf::from(file_name(major)));
        let loaded = by_name.chain([path.clone()]).find_map(Library::already_loaded);
        return loaded
            .map(with_real_path)
            .ok_or_else(|| format!("the program's {} cannot be opened", path.display()));
    }
    if let Some(path) = setting {
        return Library::load(path);
    }
    let mut refusal = None;
    for path in candidates(driver_major) {
        match Library::load(&path) {
            Ok(library) => return Ok(library),
            Err(why) => refusal = refusal.or(Some(why)),
        }
    }
    Err(refusal.unwrap_or_else(|| {
        "libcupti was not found; install it with `pip install nvidia-cuda-cupti` (CUDA 13) or \
         `nvidia-cuda-cupti-cu12`, or name it in the setting cupti_library"
            .to_owned()
    }))
}

/// Gives a library that was opened by its name the path of its file, which the trace states.
fn with_real_path(mut cupti: Library) -> Library {
    let address = cupti.address("cuptiGetVersion").map(ptr::without_provenance);
    cupti.path = address.and_then(library::file_of).unwrap_or(cupti.path);
    cupti
}

/// Lists the copies of libcupti on this machine that the driver can run, best first.
pub fn candidates(driver_major: Option<u32>) -> Vec<PathBuf> {
    let runtime = process::mapped_library("libcudart.so");
    let runtime_major = runtime.as_deref().and_then(major_of);
    let newest = driver_major.unwrap_or(NEWEST_MAJOR);
    let majors = runtime_major.into_iter().chain((OLDEST_MAJOR..=newest).rev());
    let folders = folders(runtime.as_deref());
    log!(TRACE, "looking for CUPTI", folders);
    let mut found: Vec<PathBuf> = Vec::new();
    for path in
        majors.flat_map(|major| folders.iter().map(move |folder| folder.join(file_name(major))))
    {
        if let Ok(real) = fs::canonicalize(path)
            && !found.contains(&real)
        {
            found.push(real);
        }
    }
    log!(DEBUG, "looked for CUPTI", driver_major, runtime, found);
    found
}

/// Lists the folders to search. Python wheels come first, because once we have loaded a libcupti,
/// the program gets that copy in place of its own.
fn folders(runtime: Option<&Path>) -> Vec<PathBuf> {
    let prefixes = library::python_prefixes();
    let packages = prefixes.iter().flat_map(|prefix| library::package_folders(prefix));
    let wheels = packages.flat_map(|folder| {
        let wheels = fs::read_dir(folder.join("nvidia")).into_iter().flatten().flatten();
        wheels.map(|wheel| wheel.path().join("lib"))
    });
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let toolkits =
        toolkits.flat_map(|root| ["lib64", "extras/CUPTI/lib64"].map(|lib| root.join(lib)));
    (wheels.chain(runtime.and_then(Path::parent).map(Path::to_owned)))
        .chain(library::search_path())
        .chain(prefixes.iter().map(|prefix| prefix.join("lib")))
        .chain(toolkits)
        .chain(library::system_folders())
        .filter(|folder| folder.is_absolute())
        .collect()
}

fn file_name(major: u32) -> String {
    format!("libcupti.so.{major}")
}

fn major_of(library: &Path) -> Option<u32> {
    library.file_name()?.to_str()?.split_once(".so.")?.1.split('.').next()?.parse().ok()
}
