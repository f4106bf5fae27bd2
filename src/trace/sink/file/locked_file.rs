//! Locks an open file, so that other recordings leave it alone.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, flock};
use rustix::io::{Errno, retry_on_intr};

use crate::os::fd::GuardedFd;

/// The reason that a user is given when another recording has locked the file.
pub const HELD_BY_ANOTHER: &str = "another writer has it";

/// An open file on which we hold an exclusive `flock`. The lock is on the file itself, so a writer
/// that is killed leaves no lock file behind.
pub struct LockedFile(GuardedFd);

impl LockedFile {
    /// Locks `file`. Fails with `AlreadyExists` if another recording has locked it.
    pub fn new(file: File) -> io::Result<Self> {
        let is_regular = file.metadata()?.is_file();
        let fd = GuardedFd::for_file(file);
        // Other errors are ignored: some cluster file systems have no locks, and we still write
        // there.
        if is_regular
            && flock(fd.get()?, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, HELD_BY_ANOTHER));
        }
        Ok(Self(fd))
    }

    /// Creates and locks a new file. If several processes ask for one name at once, one gets it and
    /// the others fail with `AlreadyExists`.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::new(File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?)
    }

    /// Creates a file that has no name yet, on the file system of `folder`. The kernel deletes it
    /// when it is closed, unless [`Self::link`] has named it. Some file systems, such as NFS,
    /// cannot do this.
    pub fn create_unnamed(folder: &Path) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        Self::new(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o600))?.into())
    }

    /// Gives a file from [`Self::create_unnamed`] the name `path`, which must be free.
    pub fn link(&self, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, self.path_in_proc()?, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn path_in_proc(&self) -> io::Result<String> {
        Ok(format!("/proc/self/fd/{}", self.fd()?.as_raw_fd()))
    }

    pub fn fd(&self) -> io::Result<BorrowedFd<'_>> {
        self.0.get()
    }

    /// Returns whether `path` currently names this file.
    pub fn is_at(&self, path: &Path) -> bool {
        self.fd().is_ok_and(|fd| is_at(fd, path))
    }

    /// Returns the path that the file has now, or `None` if it was deleted.
    pub fn find(&self) -> Option<PathBuf> {
        let path = fs::read_link(self.path_in_proc().ok()?).ok()?;
        if self.is_at(&path) { Some(path) } else { None }
    }

    /// Sets the permissions if it can. Another user's file keeps those that it has, as does a file
    /// on a file system without permissions.
    pub fn set_mode(&self, mode: u32) {
        let _ = self.fd().map(|fd| rustix::fs::fchmod(fd, Mode::from_raw_mode(mode)));
    }

    /// Replaces the contents with those of `source`. Later writes go after them.
    pub fn copy_from(&self, source: &Self) -> io::Result<()> {
        let (to, from, mut offset) = (self.fd()?, source.fd()?, 0);
        rustix::fs::ftruncate(to, 0)?;
        while retry_on_intr(|| rustix::fs::sendfile(to, from, Some(&mut offset), 1 << 30))? > 0 {}
        Ok(())
    }
}

impl Drop for LockedFile {
    /// Unlocks the file. Closing it would not be enough, because a child that was forked without
    /// running the fork handlers still shares the lock.
    fn drop(&mut self) {
        let _ = self.fd().map(|fd| flock(fd, FlockOperation::Unlock));
    }
}

/// Returns whether `path` currently names the file that `fd` has open.
pub fn is_at(fd: BorrowedFd<'_>, path: &Path) -> bool {
    let files = rustix::fs::fstat(fd).ok().zip(rustix::fs::stat(path).ok());
    files.is_some_and(|(open, named)| (open.st_dev, open.st_ino) == (named.st_dev, named.st_ino))
}
