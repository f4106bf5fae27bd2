//! The program's threads, and ours among them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::{fs, io, mem, ptr, thread};

use crate::activity::{Name, ThreadId, name_from_bytes};

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread that takes no signals: they are the program's to handle, and
/// a SIGPIPE or SIGXFSZ caused by our output must not end it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: signal sets are plain bits, and both are valid for the calls.
    let previous = unsafe {
        let mut all = mem::zeroed();
        let mut previous = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        previous
    };
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(|| {
        IS_OURS.set(true);
        body();
    });
    // SAFETY: `previous` is the mask that the call above stored.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut()) };
    spawned.map(drop)
}

/// Whether [`spawn`] started the calling thread.
pub fn is_ours() -> bool {
    IS_OURS.get()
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
