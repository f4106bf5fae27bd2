//! The shared libraries that are injected into programs. The executable embeds them, so that it
//! needs no other file, and unpacks them into a cache folder when they are first used.

// `build.rs` compiles this crate from `tools/embed_library.rs`.
#[cfg(not(prebuilt_library))]
extern crate embed_library;

use std::env;
use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use gpufetto::command_line::os::check_trusted;
use gpufetto::command_line::os::log::log;
use rustix::process::{Resource, getrlimit};

/// The contents of `libgpufetto.so`.
#[cfg(not(prebuilt_library))]
pub static EMBEDDED_LIBRARY: &[u8] = embed_library::bytes!();
#[cfg(prebuilt_library)]
pub static EMBEDDED_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libgpufetto.so"));

/// The contents of the interposer. This is empty on targets that Intel's libraries do not support.
static INTERPOSER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libgpufetto_level_zero.so"));

/// The paths of the libraries in the cache.
pub struct UnpackedLibraries {
    pub library: String,
    pub interposer: Option<String>,
}

/// Marks the errors of [`unpack`], which must not keep a job from starting.
#[derive(Debug, thiserror::Error)]
#[error("cannot unpack the tracing library")]
pub struct NotUnpacked;

/// Writes the libraries into the cache, unless they are there already.
pub fn unpack() -> Result<UnpackedLibraries> {
    in_cache([EMBEDDED_LIBRARY, INTERPOSER], unpack_into).context(NotUnpacked)
}

/// Returns a folder that holds only these symbolic links. Putting it on a library path adds exactly
/// those names.
pub fn folder_of_links(links: &[(&str, PathBuf)]) -> Result<PathBuf> {
    in_cache(links, |folder| {
        for (name, file) in links {
            match symlink(file, folder.join(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
                _ => {}
            }
        }
        Ok(folder.to_owned())
    })
}

/// Calls `fill` with a private folder in each cache in turn, until it succeeds. The folder is named
/// after a hash of `content`, so that an upgrade never replaces the files of a running job.
fn in_cache<T>(content: impl Hash, fill: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(content);
    let mut failure = anyhow!("there is no cache folder");
    for cache in cache_folders() {
        let folder = cache.join(format!("{}-{hash:016x}", env!("CARGO_PKG_VERSION")));
        let try_folder = || {
            make_private(&cache)?;
            make_private(&folder)?;
            fill(&folder)
        };
        match try_folder() {
            Ok(filled) => return Ok(filled),
            Err(error) => {
                log!(DEBUG, "cannot use a cache folder: {error:#}", folder);
                failure = error.context(folder.display().to_string());
            }
        }
    }
    Err(failure.context("set XDG_CACHE_HOME to a folder of your own"))
}

/// Returns the caches to try, best first. A home folder comes before the temporary one, because the
/// other hosts of a cluster usually see it too. `XDG_CACHE_HOME` must work without a home folder,
/// as in a container whose user has no account.
fn cache_folders() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let caches = variable("XDG_CACHE_HOME")
        .into_iter()
        .chain(variable("HOME").map(|home| home.join(".cache")));
    let temporary =
        env::temp_dir().join(format!("gpufetto-{}", rustix::process::geteuid().as_raw()));
    caches
        .map(|cache| cache.join("gpufetto"))
        .chain([temporary])
        .filter(|folder| folder.is_absolute())
}

fn make_private(folder: &Path) -> Result<()> {
    // The path goes into variables and settings, which are text.
    ensure!(folder.to_str().is_some(), "its path is not UTF-8");
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let metadata = fs::symlink_metadata(folder)?;
    let is_private =
        metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0;
    ensure!(is_private, "it is not private to this user");
    Ok(())
}

fn unpack_into(folder: &Path) -> Result<UnpackedLibraries> {
    let flags = rustix::fs::statvfs(folder)?.f_flag;
    ensure!(!flags.contains(rustix::fs::StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    let library = write_library(folder, "libgpufetto.so", EMBEDDED_LIBRARY)?;
    let interposer = if INTERPOSER.is_empty() {
        None
    } else {
        Some(write_library(folder, "libgpufetto_level_zero.so", INTERPOSER)?)
    };
    Ok(UnpackedLibraries { library, interposer })
}

/// Makes sure that the file `name` in `folder` holds `contents`, and returns its path.
fn write_library(folder: &Path, name: &str, contents: &[u8]) -> Result<String> {
    let path = folder.join(name);
    if !fs::read(&path).is_ok_and(|unpacked| unpacked == contents) {
        // Writing past the limit would kill us with SIGXFSZ, and no message.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        ensure!(contents.len() as u64 <= limit, "the library is larger than `ulimit -f` allows");
        // The file is written under another name and then renamed, so that a command that starts at
        // the same time never sees half a library.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.persist(&path)?;
    }
    check_trusted(&path).map_err(anyhow::Error::msg)?;
    // `make_private` has checked that the path is UTF-8.
    Ok(path.display().to_string())
}
