//! The program's threads, and ours among them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::{fs, io, mem, ptr, thread};

use crate::trace::activity::{Name, ThreadId, name_from_bytes};

thread_local! {
    static WORKS_FOR: Cell<Employer> = const { Cell::new(Employer::Program) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Employer {
    Program,
    UsForNow,
    Us,
}

/// The kernel answers a fault whose signal is blocked by killing the process without a word. These
/// stay open, so that the program's crash handler can say where the fault was.
const FAULTS: [i32; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL];

/// Starts a thread that blocks every signal except those of its own faults. Signals are the
/// program's to handle, and a SIGPIPE or SIGXFSZ caused by our output must not end it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let _borrowed = Borrowed::this_thread();
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(|| {
        WORKS_FOR.set(Employer::Us);
        body();
    });
    spawned.map(drop)
}

/// While this lives, the calling thread counts as ours. It takes no signals but its own faults
/// meanwhile, and so neither do the threads that it starts.
pub struct Borrowed {
    signals: libc::sigset_t,
    employer: Employer,
}

impl Borrowed {
    pub fn this_thread() -> Self {
        let employer = WORKS_FOR.get();
        if employer == Employer::Program {
            WORKS_FOR.set(Employer::UsForNow);
        }
        // SAFETY: signal sets are plain bits, and both are valid for the calls.
        unsafe {
            let (mut blocked, mut signals) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut blocked);
            for fault in FAULTS {
                libc::sigdelset(&mut blocked, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut signals);
            Self { signals, employer }
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        WORKS_FOR.set(self.employer);
        // SAFETY: this is the mask that `this_thread` stored.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.signals, ptr::null_mut()) };
    }
}

/// Whether the calling thread is doing our work, be it spawned or borrowed.
pub fn is_ours() -> bool {
    WORKS_FOR.get() != Employer::Program
}

/// Whether [`spawn`] started the calling thread.
pub fn is_spawned() -> bool {
    WORKS_FOR.get() == Employer::Us
}

pub fn current() -> ThreadId {
    ThreadId(rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned())
}

/// The calling thread's name, padded with zeros. Allocates nothing.
pub fn current_name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: PR_GET_NAME writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// The name of another thread of this process, if it is still alive.
pub fn name_of(thread: ThreadId) -> Option<Name> {
    let name = fs::read(format!("/proc/self/task/{}/comm", thread.0)).ok()?;
    Some(name_from_bytes(name.trim_ascii_end()))
}
