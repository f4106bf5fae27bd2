//! Finds the file of a module, among the places where it may be.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

use super::elf::ElfFile;
use crate::trace::activity::Module;

/// Distributions install debug information here, in a file that is named after the build id.
const DEBUG_FOLDER: &str = "/usr/lib/debug/.build-id";
/// With these flags, opening a path does nothing to the device or the FIFO that it may lead to.
const ONLY_LOCATE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Says where to look for modules. By default it looks at their paths, and insists on a build id.
#[derive(Default)]
pub struct ModuleFinder<'a> {
    /// These processes may have loaded the modules, and may see other files than we do.
    pub pids: &'a [u32],
    /// A module that has no build id is accepted if its file has not changed since this time.
    pub unchanged_since: Option<SystemTime>,
}

impl ModuleFinder<'_> {
    /// Opens the file that has the module's names.
    pub fn open(&self, module: &Module) -> Option<File> {
        let has_build_id = !module.build_id.is_empty();
        if !module.path.starts_with('/') || !(has_build_id || self.unchanged_since.is_some()) {
            return None;
        }
        let accept = |located: Option<OwnedFd>| {
            let file = open_regular(&located?)?;
            ElfFile::of_module(file.try_clone().ok()?, module)?;
            if has_build_id || self.is_unchanged(&file) { Some(file) } else { None }
        };
        let in_process = |pid: &u32| {
            let root = locate(&format!("/proc/{pid}/root"))?;
            let flags = ResolveFlags::IN_ROOT;
            let path = &*module.path;
            accept(rustix::fs::openat2(root, path, ONLY_LOCATE, Mode::empty(), flags).ok())
                .or_else(|| accept(locate(&format!("/proc/{pid}/root{path}"))))
        };
        // This link still leads to an executable that has been deleted or replaced.
        let as_executable = |pid: &u32| accept(locate(&format!("/proc/{pid}/exe")));
        accept(debug_file_of(module).and_then(|path| locate(&path)))
            .or_else(|| self.pids.iter().find_map(in_process))
            .or_else(|| accept(locate(&module.path)))
            .or_else(|| if has_build_id { self.pids.iter().find_map(as_executable) } else { None })
    }

    fn is_unchanged(&self, file: &File) -> bool {
        let Ok(status) = file.metadata() else { return false };
        let changed = Duration::new(status.ctime().max(0) as u64, status.ctime_nsec() as u32);
        self.unchanged_since.is_some_and(|since| SystemTime::UNIX_EPOCH + changed <= since)
    }
}

fn debug_file_of(module: &Module) -> Option<String> {
    let (first, rest) = module.build_id.split_first()?;
    let rest = String::from_iter(rest.iter().map(|byte| format!("{byte:02x}")));
    Some(format!("{DEBUG_FOLDER}/{first:02x}/{rest}.debug"))
}

fn locate(path: &str) -> Option<OwnedFd> {
    rustix::fs::openat(CWD, path, ONLY_LOCATE, Mode::empty()).ok()
}

/// Opens a located file for reading, if it is a regular one. The files in `/proc`, some of which
/// block their reader, claim to be regular and empty.
fn open_regular(located: &OwnedFd) -> Option<File> {
    let status = rustix::fs::fstat(located).ok()?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile || status.st_size == 0 {
        return None;
    }
    let path = format!("/proc/self/fd/{}", located.as_raw_fd());
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Some(rustix::fs::open(path, flags, Mode::empty()).ok()?.into())
}
