//! Finds and loads vendor libraries, from trustworthy places only.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use libloading::os::unix::{Library as Handle, RTLD_LAZY, RTLD_LOCAL};
use object::NativeEndian;
use object::elf::{DT_SONAME, DT_SYMBOLIC, Dyn64, FileHeader64, PT_DYNAMIC};
use object::read::elf::{FileHeader, ProgramHeader};
use rustix::fs::MemfdFlags;

use super::log::log;
use super::{process, thread};

/// A loaded shared library. It is never unloaded, because a vendor's threads and callbacks may
/// still run after we are done with it.
pub struct Library {
    handle: Handle,
    pub path: PathBuf,
}

impl Library {
    /// Returns the library at `path` if the process has already loaded it. This never loads one.
    pub fn already_loaded(path: impl AsRef<Path>) -> Option<Self> {
        Self::open(path.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    /// Returns the executable, together with the libraries whose symbols are global.
    pub fn program() -> Self {
        Self { handle: Handle::this(), path: "the program".into() }
    }

    /// Loads the library at `path`, unless other users could have put it there.
    pub fn load(path: &Path) -> Result<Self, String> {
        let result = check_trusted(path).and_then(|()| Self::open(path, 0));
        match &result {
            Ok(_) => log!(DEBUG, "loaded a library", path),
            Err(why) => log!(DEBUG, "{why}"),
        }
        result
    }

    /// Returns the library called `name` if it is loaded, and otherwise loads the installed one.
    pub fn system(name: &str) -> Result<Self, String> {
        if let Some(library) = process::mapped_library(name).and_then(Self::already_loaded) {
            return Ok(library);
        }
        Self::load(&find_installed(name)?)
    }

    /// Loads a second instance of the library called `name`, which shares no state with the one
    /// that the program has or will load.
    pub fn private_copy(name: &str) -> Result<Self, String> {
        let original = process::mapped_library(name).map_or_else(|| find_installed(name), Ok)?;
        check_trusted(&original)?;
        let copy = self_contained_copy(&original)
            .map_err(|error| format!("cannot copy {}: {error}", original.display()))?;
        // The loader remembers a path for good, and would return our copy to whoever opens that
        // path later. With our thread's id in it, no other thread would use this one.
        let path = format!("/proc/self/task/{}/fd/{}", thread::current().0, copy.as_raw_fd());
        Self::open(Path::new(&path), 0)
    }

    fn open(path: &Path, flags: i32) -> Result<Self, String> {
        let flags = flags | RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE;
        // SAFETY: this runs the library's initialisers, which its vendor means
        // to be run in programs like the one that we are in.
        let handle = unsafe { Handle::open(Some(path), flags) }.map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            format!("{} did not load: {}", path.display(), cause.unwrap_or(error.to_string()))
        })?;
        Ok(Self { handle, path: path.to_owned() })
    }

    /// Returns whether this library, or one that it depends on, exports the symbol `name`.
    pub fn has(&self, name: &str) -> bool {
        self.address(name).is_some()
    }

    pub fn address(&self, symbol: &str) -> Option<usize> {
        // SAFETY: the pointer is not followed.
        unsafe { self.function::<*const c_void>(symbol) }.ok().map(|pointer| pointer.addr())
    }

    /// Looks up the function called `name`.
    ///
    /// # Safety
    /// `F` must be the function pointer type of the symbol.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: `F` is the symbol's type, and the pointer stays valid because the library is
        // never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("{} has no {name}", self.path.display()))
    }
}

fn find_installed(name: &str) -> Result<PathBuf, String> {
    let mut paths = search_path().chain(system_folders()).map(|folder| folder.join(name));
    paths.find(|path| path.exists()).ok_or_else(|| format!("{name} was not found"))
}

/// Copies `library` to a file in memory, with `DT_SYMBOLIC` in the place of its `DT_SONAME`.
/// Without that name, the loader does not give the copy to the program. With that flag, the copy's
/// calls of its own functions stay within it, even if the program is linked with the original.
fn self_contained_copy(library: &Path) -> io::Result<File> {
    let mut bytes = fs::read(library)?;
    let soname = soname_entry(&mut bytes).ok_or_else(|| io::Error::other("it has no SONAME"))?;
    soname.d_tag.set(NativeEndian, DT_SYMBOLIC);
    let mut copy = File::from(rustix::fs::memfd_create("gpufetto", MemfdFlags::CLOEXEC)?);
    copy.write_all(&bytes)?;
    Ok(copy)
}

/// Finds the `DT_SONAME` entry in the dynamic segment of an ELF file.
fn soname_entry(file: &mut [u8]) -> Option<&mut Dyn64<NativeEndian>> {
    let header = FileHeader64::<NativeEndian>::parse(&*file).ok()?;
    let segments = header.program_headers(NativeEndian, &*file).ok()?;
    let dynamic = segments.iter().find(|segment| segment.p_type(NativeEndian) == PT_DYNAMIC)?;
    let (start, length) = dynamic.file_range(NativeEndian);
    let table = file.get_mut(start as usize..)?.get_mut(..length as usize)?;
    let entries: &mut [Dyn64<_>] = object::slice_from_all_bytes_mut(table).ok()?;
    entries.iter_mut().find(|entry| entry.d_tag.get(NativeEndian) == DT_SONAME)
}

/// Declares a table of C functions, each looked up under the name beside it.
macro_rules! function_table {
    ($(#[$meta:meta])* $table:ident {
        $($field:ident = $symbol:literal ($($parameter:ty),*) $(-> $result:ty)?;)*
    }) => {
        $(#[$meta])*
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        impl $table {
            pub fn from_library(library: &$crate::os::library::Library) -> Result<Self, String> {
                // SAFETY: each signature in the table is the one in the vendor's header.
                unsafe { Ok(Self { $($field: library.function($symbol)?,)* }) }
            }
        }
    };
}
pub(crate) use function_table;

/// Returns the bytes of a C string. A null pointer gives an empty slice.
///
/// # Safety
/// `text` is null, or a terminated string that lives for `'a`.
pub unsafe fn c_bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: a `text` that is not null is a terminated string that lives for `'a`.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// Returns the bytes of the C string at an address that was read from a vendor's record.
///
/// # Safety
/// `address` is 0, or the address of a terminated string that lives for `'a`.
pub unsafe fn string_at<'a>(address: u64) -> &'a [u8] {
    // SAFETY: the pointer is null, or points to a terminated string that lives for `'a`.
    unsafe { c_bytes(std::ptr::with_exposed_provenance(address as usize)) }
}

/// Returns the path of the library or executable that is mapped at `address`.
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "the address is only compared")]
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers; `dladdr` only compares the address,
    // and the name that it returns lives as long as the mapping.
    let name = unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        if libc::dladdr(address, &mut info) == 0 {
            return None;
        }
        c_bytes(info.dli_fname)
    };
    Some(OsStr::from_bytes(name).into())
}

/// Keeps our own code mapped when whoever loaded it closes it again.
pub fn pin_ourselves() {
    if let Some(path) = file_of(pin_ourselves as *const c_void) {
        // Opening a library marks it `RTLD_NODELETE`, so the handle is not needed.
        Library::already_loaded(path);
    }
}

/// Returns whether the file name in `path` starts with `prefix`.
pub fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// Refuses a path that depends on the current folder, or that other users can change.
pub fn check_trusted(path: &Path) -> Result<(), String> {
    const STICKY: u32 = 0o1000;
    let refuse = |why: String| Err(format!("{} is not loaded: {why}", path.display()));
    if path.is_relative() {
        return refuse("the path is not absolute".to_owned());
    }
    let real = fs::canonicalize(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let own_group = rustix::process::getegid().as_raw();
    for (depth, part) in real.ancestors().enumerate().chain(path.ancestors().enumerate()) {
        let Ok(metadata) = fs::metadata(part) else { continue };
        let mode = metadata.mode();
        let by_group = mode & 0o020 != 0 && ![0, own_group].contains(&metadata.gid());
        // In a sticky folder such as /tmp, others cannot replace our subfolder, but they can add a
        // file. So a sticky folder is safe only if the library is not directly inside it.
        let protected = mode & STICKY != 0 && depth > 1;
        if (mode & 0o002 != 0 || by_group) && !protected {
            return refuse(format!("others can write to {}", part.display()));
        }
    }
    Ok(())
}

/// Returns the absolute entries of `LD_LIBRARY_PATH`. The others depend on the current folder.
pub fn search_path() -> impl Iterator<Item = PathBuf> {
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&path).filter(|folder| folder.is_absolute()).collect::<Vec<_>>().into_iter()
}

/// Returns the folders listed in `/etc/ld.so.conf.d`, followed by the usual library folders.
pub fn system_folders() -> impl Iterator<Item = PathBuf> {
    let lists = fs::read_dir("/etc/ld.so.conf.d").into_iter().flatten().flatten();
    let lists: Vec<_> = lists.filter_map(|list| fs::read_to_string(list.path()).ok()).collect();
    let listed = lists.iter().flat_map(|list| list.lines()).filter(|line| line.starts_with('/'));
    let usual = ["/usr/lib64", "/usr/lib", "/usr/lib/wsl/lib", "/run/opengl-driver/lib"];
    listed.chain(usual).map(|folder| folder.trim().into()).collect::<Vec<_>>().into_iter()
}

/// Returns the roots of the Python environments that the program may be using.
pub fn python_prefixes() -> Vec<PathBuf> {
    let in_use = process::mapped_files().into_iter().filter_map(|file| {
        let packages = file.ancestors().find(|folder| is_package_folder(folder))?;
        packages.ancestors().nth(3).map(Path::to_owned)
    });
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).find(|folder| folder.join("python3").exists());
    let on_path = on_path.and_then(|folder| folder.parent().map(Path::to_owned));
    let mut prefixes: Vec<_> = in_use.chain(active.map(PathBuf::from)).chain(on_path).collect();
    prefixes.retain(|prefix| prefix.is_absolute());
    prefixes.dedup();
    prefixes
}

/// Returns the folders under `prefix` that pip installs into.
pub fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let versions = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let versions = versions.map(|entry| entry.path()).filter(|path| is_named(path, "python3"));
    versions.flat_map(|version| ["site-packages", "dist-packages"].map(|name| version.join(name)))
}

fn is_package_folder(folder: &Path) -> bool {
    folder.ends_with("site-packages") || folder.ends_with("dist-packages")
}
