//! Finds Intel's libraries in the file system.

use std::env;
use std::path::{Path, PathBuf};

use crate::os::library;

/// PTI's core library. Tools call `libpti_view`, which loads this one and forwards to it.
pub const CORE: &str = "libpti.so";
/// The library that passes SYCL's calls on to tools. PTI needs it for any program.
pub const DISPATCHER: &str = "libxptifw.so";
/// The private variable in which the command line names the `libpti_view` that it has checked.
pub const VARIABLE: &str = "GPUFETTO_PTI";

pub const INSTALL_ADVICE: &str = "install it with `pip install intel-pti intel-cmplr-lib-rt`, or name \
                           libpti_view in the setting pti_library";

/// Returns the folders that the dynamic loader searches.
pub fn default_folders() -> impl Iterator<Item = PathBuf> {
    library::search_path().chain(library::system_folders())
}

/// Returns the `lib` folder beside the `bin` folder that `program` is in, and then those of the
/// active Python environments.
pub fn environment_folders(program: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let own = program.and_then(|program| program.ancestors().nth(2)).map(Path::to_owned);
    own.into_iter().chain(library::python_prefixes()).map(|prefix| prefix.join("lib"))
}

/// Returns the first file that exists in one of `folders` under one of `names`.
pub fn file(folders: impl IntoIterator<Item = PathBuf>, names: &[&str]) -> Option<PathBuf> {
    let folders = folders.into_iter().filter(|folder| folder.is_absolute());
    let mut paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    paths.find(|path| path.exists())
}

/// Returns the path of `libpti_view`, the part of PTI that tools call.
pub fn view(setting: Option<&Path>, program: Option<&Path>) -> Result<PathBuf, String> {
    if let Some(path) = setting {
        return Ok(path.to_owned());
    }
    let one_api = env::var_os("ONEAPI_ROOT").map_or("/opt/intel/oneapi".into(), PathBuf::from);
    let folders = environment_folders(program)
        .chain(library::search_path())
        .chain([one_api.join("pti/latest/lib")])
        .chain(library::system_folders());
    file(folders, &["libpti_view.so.1", "libpti_view.so.0", "libpti_view.so"])
        .ok_or("libpti_view was not found".to_owned())
}
