//! Descriptors that the program may close, reuse or hand to a forked child.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};

use rustix::net::SendFlags;

/// A descriptor of ours that is checked before each use.
///
/// Daemons close every descriptor and then open their own files under the same
/// numbers. Writing to or closing our number after that would harm them.
#[derive(Debug)]
pub struct GuardedFd {
    fd: RawFd,
    identity: u64,
    slot: Option<&'static Slot>,
}

/// Where the fork handler, which can take no lock, finds a descriptor.
#[derive(Debug)]
struct Slot {
    fd: AtomicI32,
    identity: AtomicU64,
}

const VACANT: RawFd = -1;
static SLOTS: [Slot; 32] =
    [const { Slot { fd: AtomicI32::new(VACANT), identity: AtomicU64::new(0) } }; 32];

impl GuardedFd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        let fd = fd.into().into_raw_fd();
        let identity = identify(fd).unwrap_or_default();
        let slot = SLOTS.iter().find(|slot| {
            slot.fd.compare_exchange(VACANT, fd, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        });
        if let Some(slot) = slot {
            slot.identity.store(identity, Ordering::Release);
        }
        Self { fd, identity, slot }
    }

    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        if identify(self.fd) != Some(self.identity) {
            return Err(io::Error::other("the program closed our descriptor"));
        }
        // SAFETY: the number still refers to the file that we opened.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }

    /// Sends on a socket without raising SIGPIPE.
    pub fn send(&self, bytes: &[u8], flags: SendFlags) -> io::Result<usize> {
        let fd = self.get()?;
        Ok(rustix::io::retry_on_intr(|| rustix::net::send(fd, bytes, flags | SendFlags::NOSIGNAL))?)
    }

    /// Ends a connection, which also wakes a thread that is blocked on it.
    pub fn shut_down(&self) {
        if let Ok(fd) = self.get() {
            // An error means that the connection has already ended.
            let _ = rustix::net::shutdown(fd, rustix::net::Shutdown::Both);
        }
    }
}

impl Drop for GuardedFd {
    fn drop(&mut self) {
        if let Some(slot) = self.slot {
            slot.fd.store(VACANT, Ordering::Release);
        }
        close_if_ours(self.fd, self.identity);
    }
}

/// Closes a forked child's copies, which would keep its parent's connections
/// alive after the parent's death. Async-signal-safe.
pub fn close_all_in_child() {
    for slot in &SLOTS {
        let fd = slot.fd.swap(VACANT, Ordering::AcqRel);
        if fd != VACANT {
            close_if_ours(fd, slot.identity.load(Ordering::Acquire));
        }
    }
}

fn close_if_ours(fd: RawFd, identity: u64) {
    if identify(fd) == Some(identity) {
        // SAFETY: the number still refers to our file, and its owner is done with it.
        unsafe { libc::close(fd) };
    }
}

fn identify(fd: RawFd) -> Option<u64> {
    // SAFETY: `stat` is plain integers, and `fstat` is harmless on any number.
    let stat = unsafe {
        let mut stat = std::mem::zeroed::<libc::stat>();
        (libc::fstat(fd, &mut stat) == 0).then_some(stat)
    }?;
    Some(stat.st_ino ^ stat.st_dev.rotate_left(40))
}
