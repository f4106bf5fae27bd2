//! Starts our threads, and tells them from the program's.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::{fs, io, mem, ptr, thread};

use crate::trace::activity::{Name, ThreadId, name_from_bytes};

thread_local! {
    static ROLE: Cell<ThreadRole> = const { Cell::new(ThreadRole::Program) };
}

/// Whose work a thread is doing. The backends use this to leave our own GPU calls out of a trace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadRole {
    /// One of the program's threads, running the program's code.
    Program,
    /// One of the program's threads, doing our work while it holds a [`Borrowed`].
    Borrowed,
    /// A thread that [`spawn`] started.
    Spawned,
}

/// We never block these signals. If a fault's signal is blocked, the kernel kills the process
/// silently, and the program's crash handler cannot say where the fault was.
const FAULTS: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];

/// Starts a thread that blocks every signal except those of its own faults. Signals are the
/// program's to handle, and a SIGPIPE or SIGXFSZ caused by our output must not end it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let _borrowed = Borrowed::this_thread();
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(|| {
        ROLE.set(ThreadRole::Spawned);
        body();
    });
    spawned.map(drop)
}

/// A guard that makes the calling thread count as ours until it is dropped.
///
/// Meanwhile the thread blocks all signals except those of its own faults. Any thread that it
/// starts inherits that mask.
pub struct Borrowed {
    previous_mask: libc::sigset_t,
    previous_role: ThreadRole,
}

impl Borrowed {
    pub fn this_thread() -> Self {
        let previous_role = ROLE.get();
        if previous_role == ThreadRole::Program {
            ROLE.set(ThreadRole::Borrowed);
        }
        // SAFETY: signal sets are plain bits, and both are valid for the calls.
        unsafe {
            let (mut blocked, mut previous_mask) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut blocked);
            for fault in FAULTS {
                libc::sigdelset(&mut blocked, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut previous_mask);
            Self { previous_mask, previous_role }
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        ROLE.set(self.previous_role);
        // SAFETY: this is the mask that `this_thread` stored.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.previous_mask, ptr::null_mut()) };
    }
}

/// Runs `work` with the calling thread counted as ours. This is cheaper than [`Borrowed`], since it
/// leaves the signals alone.
pub fn as_ours<T>(work: impl FnOnce() -> T) -> T {
    /// Restores the thread's role, even after a panic.
    struct Restore(ThreadRole);
    impl Drop for Restore {
        fn drop(&mut self) {
            ROLE.set(self.0);
        }
    }
    let _restore = Restore(ROLE.replace(ThreadRole::Borrowed));
    work()
}

/// Returns whether the calling thread is doing our work, because we spawned or borrowed it.
pub fn is_ours() -> bool {
    ROLE.get() != ThreadRole::Program
}

/// Returns whether [`spawn`] started the calling thread.
pub fn is_spawned() -> bool {
    ROLE.get() == ThreadRole::Spawned
}

pub fn current() -> ThreadId {
    ThreadId(rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
}

/// Returns the calling thread's name, padded with zeros. This allocates nothing.
pub fn current_name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: PR_GET_NAME writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// Returns the name of another thread of this process, if it is still alive.
pub fn name_of(thread: ThreadId) -> Option<Name> {
    let name = fs::read(format!("/proc/self/task/{}/comm", thread.0)).ok()?;
    Some(name_from_bytes(name.trim_ascii_end()))
}
