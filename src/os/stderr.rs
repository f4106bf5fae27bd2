//! Writes our warnings and log lines to standard error, which belongs to the traced program.
//!
//! A line is dropped if writing it would block the program, or if descriptor 2 may by now be a
//! file of the program's own. A failed write raises no signal.
#![allow(unsafe_code)]

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{env, mem, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, FdFlags};
use rustix::stdio::stderr;

use super::fd;
use super::thread::Borrowed;

/// The command line sets this private variable to the [`identity`] of the standard error that a job
/// starts with. The library is loaded only when the GPU's runtime starts, and by then the program
/// may have replaced its standard error.
pub const VARIABLE: &str = "GPUFETTO_STDERR";

/// The device and inode of descriptor 2 when this code was loaded.
static AT_LOAD: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static IS_COMMAND_LINE: AtomicBool = AtomicBool::new(false);
static WAS_ATTACHED: AtomicBool = AtomicBool::new(false);
static HAS_DROPPED_WARNING: AtomicBool = AtomicBool::new(false);

/// Fills in [`AT_LOAD`]. The loader runs it as a constructor.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn remember() {
        let (device, inode) = fd::identify(libc::STDERR_FILENO).unwrap_or_default();
        AT_LOAD[0].store(device, Relaxed);
        AT_LOAD[1].store(inode, Relaxed);
    }
    remember
};

/// Declares that this process is our own command line. Standard error is then ours, so lines are
/// never dropped, and a write may block as in any program.
pub fn claim() {
    IS_COMMAND_LINE.store(true, Relaxed);
}

/// Declares that we were loaded into a running program. We then cannot tell whether descriptor 2 is
/// still the one that it started with.
pub fn note_attach() {
    WAS_ATTACHED.store(true, Relaxed);
}

/// Returns the value of [`VARIABLE`] for the programs that this process starts.
pub fn identity() -> String {
    let (device, inode) = fd::identify(libc::STDERR_FILENO).unwrap_or_default();
    format!("{device}:{inode}")
}

/// Prints one line, unless descriptor 2 may be a file of the program's own. Unlike `eprintln!`,
/// this takes no lock that a forked child could inherit.
pub fn warn(message: &str) {
    let may_be_programs_file = match env::var(VARIABLE) {
        _ if IS_COMMAND_LINE.load(Relaxed) || stderr().is_terminal() => false,
        Ok(at_start) => at_start != identity(),
        Err(_) => WAS_ATTACHED.load(Relaxed),
    };
    if may_be_programs_file || !write_line(message) {
        HAS_DROPPED_WARNING.store(true, Relaxed);
    }
}

/// Returns whether any warning could not be printed. In that case `gpufetto record` prints this
/// process's warnings for it.
pub fn has_dropped_warning() -> bool {
    HAS_DROPPED_WARNING.load(Relaxed)
}

/// Prints one line, and returns whether it was written.
///
/// Unlike [`warn`], this follows a redirection that a shell or a launcher made after the job
/// started. That suits the log, which the user has asked for.
pub fn write_line(message: &str) -> bool {
    let mut line = format!("gpufetto: {message}");
    if !IS_COMMAND_LINE.load(Relaxed) {
        if !is_unchanged_since_load() || !has_room() {
            return false;
        }
        // A pipe that has room accepts up to `PIPE_BUF` bytes without blocking.
        while line.len() >= libc::PIPE_BUF {
            line.pop();
        }
    }
    line.push('\n');
    write_without_signals(line.as_bytes())
}

/// Returns whether descriptor 2 is inherited, and is the same file as when this code was loaded.
fn is_unchanged_since_load() -> bool {
    // A descriptor that closes on exec was not inherited, so the program has opened it.
    let is_inherited = rustix::io::fcntl_getfd(stderr()) == Ok(FdFlags::empty());
    let at_load = (AT_LOAD[0].load(Relaxed), AT_LOAD[1].load(Relaxed));
    is_inherited && fd::identify(libc::STDERR_FILENO) == Some(at_load)
}

fn has_room() -> bool {
    let mut stderr = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
    poll(&mut stderr, Some(&Timespec::default())).is_ok() && stderr[0].revents() == PollFlags::OUT
}

fn write_without_signals(bytes: &[u8]) -> bool {
    let _signals_blocked = Borrowed::this_thread();
    let result = rustix::io::write(stderr(), bytes);
    match result {
        Err(Errno::PIPE) => discard_pending(libc::SIGPIPE),
        Err(Errno::FBIG) => discard_pending(libc::SIGXFSZ),
        _ => {}
    }
    result.is_ok()
}

/// Consumes the signal that this thread has just caused, so that it is not delivered when signals
/// are unblocked again.
fn discard_pending(signal: i32) {
    // SAFETY: a signal set and a time are plain bits, and both are valid for the calls.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::sigtimedwait(&set, ptr::null_mut(), &mem::zeroed());
    }
}
