//! Facts about this process, such as its name and mapped files, and about a socket's peer.

use std::fmt::Display;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::trace::activity::Process;

/// Returns what identifies this process in a trace.
pub fn identity() -> Process {
    let mut process = Process { pid: std::process::id(), name: name(), ..Process::default() };
    process.set_rank(super::rank::of_this_process());
    process
}

/// Returns the program's name and its Python script, as in `python train.py`.
pub fn name() -> String {
    let command = fs::read("/proc/self/cmdline").unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    let mut words = command.split('\0').map(|word| word.rsplit('/').next().unwrap_or(word));
    let name = words.next().unwrap_or_default();
    match words.find(|word| word.ends_with(".py")) {
        Some(script) => format!("{name} {script}"),
        None => name.to_owned(),
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns the files mapped into this process, each once, in address order.
pub fn mapped_files() -> Vec<PathBuf> {
    files_mapped_in("self")
}

/// Works like [`mapped_files`] for the process with this folder in `/proc`.
pub fn files_mapped_in(process: impl Display) -> Vec<PathBuf> {
    let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    let mut files: Vec<PathBuf> = String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(|line| Some(Path::new(&line[line.find('/')?..]).to_owned()))
        .collect();
    files.dedup();
    files
}

/// Returns the first mapped file whose name starts with `prefix`.
pub fn mapped_library(prefix: &str) -> Option<PathBuf> {
    library_mapped_in("self", prefix)
}

/// Works like [`mapped_library`] for the process with this folder in `/proc`.
pub fn library_mapped_in(process: impl Display, prefix: &str) -> Option<PathBuf> {
    files_mapped_in(process).into_iter().find(|path| super::library::is_named(path, prefix))
}

/// Returns whether the process at the other end of `socket` is visible in our pid namespace. If it
/// is, we assume that it numbers processes as we do.
pub fn shares_pid_namespace(socket: &super::fd::GuardedFd) -> bool {
    !socket.get().and_then(peer_of).is_ok_and(|peer| peer.pid == 0)
}

/// Returns the credentials of the process that made the other end of `socket`. The pid is 0 if
/// that process is outside our pid namespace.
#[allow(unsafe_code)]
pub fn peer_of(socket: BorrowedFd<'_>) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // `rustix` cannot be used here: its pid type rules out 0.
    // SAFETY: `peer` is valid for `len` bytes.
    let status = unsafe {
        let peer = (&raw mut peer).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, peer, &mut len)
    };
    if status == 0 { Ok(peer) } else { Err(io::Error::last_os_error()) }
}

/// Returns whether `uid` is certainly our own user or root.
pub fn is_own_user_or_root(uid: u32) -> bool {
    /// A user namespace shows this id for every user that it does not map, so it may be anyone.
    const UNMAPPED_UID: u32 = 65534;
    let maps_all_users = || {
        let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        map.split_whitespace().eq(["0", "0", "4294967295"])
    };
    let is_own = uid == rustix::process::geteuid().as_raw();
    uid == 0 || is_own && (uid != UNMAPPED_UID || maps_all_users())
}
