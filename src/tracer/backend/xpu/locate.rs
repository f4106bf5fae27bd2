//! Where Intel's libraries are.

use std::env;
use std::path::{Path, PathBuf};

use crate::os::library;

/// What `libpti_view` forwards to.
pub const CORE: &str = "libpti.so";
/// The library that passes SYCL's calls on to tools. PTI needs it for any program.
pub const DISPATCHER: &str = "libxptifw.so";
/// Private to the command line: the `libpti_view` that it found and checked.
pub const VARIABLE: &str = "GPUFETTO_PTI";

pub const INSTALL: &str = "install it with `pip install intel-pti intel-cmplr-lib-rt`, or name \
                           libpti_view in the setting pti_library";

/// The folders that the dynamic loader searches.
pub fn default_folders() -> impl Iterator<Item = PathBuf> {
    library::search_path().chain(library::system_folders())
}

/// The library folders of `program`'s own environment, and of the active ones.
pub fn environment_folders(program: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let own = program.and_then(|program| program.ancestors().nth(2)).map(Path::to_owned);
    own.into_iter().chain(library::python_prefixes()).map(|prefix| prefix.join("lib"))
}

pub fn file(folders: impl IntoIterator<Item = PathBuf>, names: &[&str]) -> Option<PathBuf> {
    let folders = folders.into_iter().filter(|folder| folder.is_absolute());
    let mut paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    paths.find(|path| path.exists())
}

/// PTI's outer library, `libpti_view`.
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
