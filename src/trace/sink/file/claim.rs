//! An open file that other recordings leave alone.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags, flock};
use rustix::io::{Errno, retry_on_intr};

use crate::os::fd::GuardedFd;

pub const TAKEN: &str = "another writer has it";

/// The claim is a lock on the file itself, so a writer that is killed leaves none behind.
pub struct Claim(GuardedFd);

impl Claim {
    /// Fails with `AlreadyExists` if another recording has the file.
    pub fn new(file: File) -> io::Result<Self> {
        let is_regular = file.metadata()?.is_file();
        let fd = GuardedFd::for_file(file);
        // Some cluster file systems have no locks, which is no reason not to write there.
        if is_regular
            && flock(fd.get()?, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK)
        {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, TAKEN));
        }
        Ok(Self(fd))
    }

    /// Of all who ask for one name at once, one gets it.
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

    pub fn is_at(&self, path: &Path) -> bool {
        self.fd().is_ok_and(|fd| is_at(fd, path))
    }

    /// Where the file is now, unless it was deleted.
    pub fn find(&self) -> Option<PathBuf> {
        let path = fs::read_link(self.path_in_proc().ok()?).ok()?;
        if self.is_at(&path) { Some(path) } else { None }
    }

    /// Someone else's file, or one on a file system without modes, keeps the mode that it has.
    pub fn set_mode(&self, mode: u32) {
        let _ = self.fd().map(|fd| rustix::fs::fchmod(fd, Mode::from_raw_mode(mode)));
    }

    /// Replaces the contents, after which writing goes on at their end.
    pub fn copy_from(&self, source: &Self) -> io::Result<()> {
        let (to, from, mut offset) = (self.fd()?, source.fd()?, 0);
        rustix::fs::ftruncate(to, 0)?;
        while retry_on_intr(|| rustix::fs::sendfile(to, from, Some(&mut offset), 1 << 30))? > 0 {}
        Ok(())
    }
}

impl Drop for Claim {
    /// Closing is not enough: a child made without fork handlers still shares the lock.
    fn drop(&mut self) {
        let _ = self.fd().map(|fd| flock(fd, FlockOperation::Unlock));
    }
}

pub fn is_at(fd: BorrowedFd<'_>, path: &Path) -> bool {
    let files = rustix::fs::fstat(fd).ok().zip(rustix::fs::stat(path).ok());
    files.is_some_and(|(open, named)| (open.st_dev, open.st_ino) == (named.st_dev, named.st_ino))
}
