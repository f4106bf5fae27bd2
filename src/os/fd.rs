//! Keeps our file descriptors safe in a program that may close them, reuse their numbers or fork.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::lock;

/// A descriptor of ours that is checked before each use.
///
/// Daemons close every descriptor and then open their own files under the same
/// numbers. Writing to or closing our number after that would harm them.
#[derive(Debug)]
pub struct GuardedFd {
    descriptor: OpenDescriptor,
    is_socket: bool,
}

/// A descriptor's number, with the file that it referred to when we opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct OpenDescriptor {
    fd: RawFd,
    identity: Option<FileIdentity>,
}

/// A file's device and inode.
type FileIdentity = (libc::dev_t, libc::ino_t);

/// All our open descriptors. A forked child closes them, because its copy of a socket would keep a
/// connection alive after its parent's death. `fork` takes this lock, so nothing that can block
/// may run while it is held.
static OPEN: Mutex<Vec<OpenDescriptor>> = Mutex::new(Vec::new());

thread_local! {
    /// The lock on [`OPEN`], which the forking thread holds from before the fork until after it.
    static HELD_FOR_FORK: ManuallyDrop<Cell<Option<MutexGuard<'static, Vec<OpenDescriptor>>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

impl GuardedFd {
    pub fn for_file(file: impl Into<OwnedFd>) -> Self {
        let descriptor = OpenDescriptor::new(file.into());
        lock(&OPEN).push(descriptor);
        Self { descriptor, is_socket: false }
    }

    /// Opens a file of the kernel's that will be read many times.
    pub fn open(path: impl AsRef<Path>) -> Option<Self> {
        File::open(path).ok().map(Self::for_file)
    }

    /// Returns the current text of a small file that [`Self::open`] has opened.
    pub fn read_text(&self) -> Option<String> {
        let mut bytes = [MaybeUninit::uninit(); 8192];
        let (text, _) = rustix::io::pread(self.get().ok()?, &mut bytes, 0).ok()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// Connects a new socket to `address`. No child keeps the socket, whenever it is forked.
    pub fn connect(address: &SocketAddrUnix) -> io::Result<Self> {
        let socket = Self::unconnected(SocketFlags::empty())?;
        rustix::net::connect(socket.get()?, address)?;
        Ok(socket)
    }

    /// Binds a new socket to `address`. The socket is non-blocking, so [`Self::accept`] never
    /// waits.
    pub fn bind(address: &SocketAddrUnix) -> io::Result<Self> {
        let socket = Self::unconnected(SocketFlags::NONBLOCK)?;
        rustix::net::bind(socket.get()?, address)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let listener = self.get()?;
        Self::for_socket(|| rustix::net::accept_with(listener, SocketFlags::CLOEXEC))
    }

    fn unconnected(flags: SocketFlags) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        Self::for_socket(|| {
            rustix::net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None)
        })
    }

    /// Guards the socket that `make` returns. Any `fork` waits for `make`, so it must not block.
    pub fn for_socket(make: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let mut open = lock(&OPEN);
        let descriptor = OpenDescriptor::new(make()?);
        open.push(descriptor);
        Ok(Self { descriptor, is_socket: true })
    }

    /// Returns the descriptor, or an error if its number no longer refers to our file.
    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        if !self.descriptor.is_still_ours() {
            return Err(io::Error::other("the program closed our descriptor"));
        }
        // SAFETY: the number still refers to the file that we opened.
        Ok(unsafe { BorrowedFd::borrow_raw(self.descriptor.fd) })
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
        let mut open = lock(&OPEN);
        open.retain(|other| *other != self.descriptor);
        // Closing a file can wait for a remote disk, so a file is closed without the lock.
        if !self.is_socket {
            drop(open);
        }
        self.descriptor.close();
    }
}

impl OpenDescriptor {
    fn new(mut fd: OwnedFd) -> Self {
        // A program that has closed a standard stream may still write to its number, so move ours
        // out of the way.
        if fd.as_raw_fd() <= libc::STDERR_FILENO {
            fd = rustix::io::fcntl_dupfd_cloexec(&fd, libc::STDERR_FILENO + 1).unwrap_or(fd);
        }
        let fd = fd.into_raw_fd();
        Self { fd, identity: identify(fd) }
    }

    fn is_still_ours(self) -> bool {
        self.identity.is_some() && identify(self.fd) == self.identity
    }

    fn close(self) {
        if self.is_still_ours() {
            // SAFETY: the number still refers to our file, and its owner is done with it.
            unsafe { libc::close(self.fd) };
        }
    }
}

/// Returns the identity of the file that `fd` refers to, or `None` if `fd` is not open.
pub(super) fn identify(fd: RawFd) -> Option<FileIdentity> {
    // SAFETY: `stat` is plain integers, and `fstat` is harmless on any number.
    let stat = unsafe {
        let mut stat = std::mem::zeroed::<libc::stat>();
        if libc::fstat(fd, &mut stat) != 0 {
            return None;
        }
        stat
    };
    Some((stat.st_dev, stat.st_ino))
}

/// Makes every child that is forked from now on close its copies of our descriptors. Call this
/// only once.
pub fn close_in_forked_children() {
    extern "C" fn before() {
        HELD_FOR_FORK.with(|held| held.set(Some(lock(&OPEN))));
    }
    extern "C" fn in_parent() {
        HELD_FOR_FORK.with(|held| held.set(None));
    }
    extern "C" fn in_child() {
        if let Some(mut open) = HELD_FOR_FORK.with(|held| held.take()) {
            open.drain(..).for_each(OpenDescriptor::close);
        }
    }
    // SAFETY: our library is never unloaded, and the child's handler allocates nothing.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}
