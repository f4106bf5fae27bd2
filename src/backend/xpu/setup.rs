//! Intel, as the command line sees it.

use std::path::Path;

use super::{loader, pti};
use crate::backend::vendor::{Finding, Injection, Vendor, with_version};
use crate::os::library::{self, Library};

pub const VENDOR: Vendor =
    Vendor { name: "Intel", library_setting: "pti_library", inject, examine };

fn inject(injection: &mut Injection, setting: Option<&Path>) -> Result<(), String> {
    // Without a Level Zero loader there is nothing to preload for, and no process need carry us.
    if !has_level_zero() {
        return Ok(());
    }
    injection.join("LD_PRELOAD");
    // PTI asks for two of its own files by bare name. Their whole folder, often a
    // Python environment's, could change which libraries the program gets.
    let Some(view) = setting.map(Path::to_owned).or_else(pti::find) else { return Ok(()) };
    let files = ["libpti.so", "libxptifw.so"].map(|name| (name, view.with_file_name(name)));
    let files =
        Vec::from_iter(files.into_iter().filter(|(_, file)| library::check_trusted(file).is_ok()));
    if !files.is_empty() {
        let folder = (injection.link)(&files)?;
        injection.append("LD_LIBRARY_PATH", &folder.to_string_lossy());
    }
    Ok(())
}

fn has_level_zero() -> bool {
    let prefixes = library::python_prefixes().into_iter().map(|prefix| prefix.join("lib"));
    let mut folders = library::search_path().chain(library::system_folders()).chain(prefixes);
    folders.any(|folder| folder.join(loader::LIBRARY_NAME).exists())
}

fn examine(setting: Option<&Path>) -> Vec<Finding> {
    let driver = match has_level_zero().then(|| loader::init(loader::GPUS_ONLY)) {
        None => Err(format!("{} was not found; install Level Zero (libze1)", loader::LIBRARY_NAME)),
        Some(loader::SUCCESS) => {
            Library::system(loader::LIBRARY_NAME).map(|library| with_version(&library.path))
        }
        Some(code) => Err(format!(
            "the loader has no GPU driver (zeInit gave {code:#x}); install libze-intel-gpu1"
        )),
    };
    let path = setting.map(Path::to_owned).or_else(pti::find).ok_or(pti::NOT_FOUND.to_owned());
    let pti = path.and_then(|path| pti::check_installation(&path).map(|()| with_version(&path)));
    vec![("Level Zero", driver), ("PTI", pti)]
}
