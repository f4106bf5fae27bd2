//! Stops one thread of another process through ptrace, to read and change its registers.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions, waitid};

pub type Registers = libc::user_regs_struct;

/// A thread that is deep in a driver may not stop for a long time, so we give up after this.
const STOP_WAIT: Duration = Duration::from_millis(500);
const STOP_POLL: Duration = Duration::from_micros(50);

/// A thread that we trace. Other modules see it only while it is stopped.
pub struct Tracee(Pid);

/// Why a traced thread has stopped.
enum StopReason {
    /// Our `PTRACE_INTERRUPT` stopped it.
    Interrupted,
    /// It was about to take this signal.
    Signal(i32),
    /// Its whole process was stopped, as by `SIGSTOP`.
    GroupStop,
}

/// Stops `thread` for as long as `visit` runs. Returns `None`, without calling `visit`, if the
/// thread did not stop in time or stopped for a reason other than our request.
pub fn while_stopped<T: Send>(
    thread: u32,
    visit: impl FnOnce(&Tracee) -> io::Result<T> + Send,
) -> io::Result<Option<T>> {
    let trace = || {
        let tracee = Tracee(Pid::from_raw(thread.cast_signed()));
        ptrace::seize(tracee.0, ptrace::Options::empty())?;
        ptrace::interrupt(tracee.0)?;
        let (visited, signal) = match tracee.wait_for_stop()? {
            Some(StopReason::Interrupted) => (visit(&tracee).map(Some), 0),
            Some(StopReason::Signal(signal)) => (Ok(None), signal),
            Some(StopReason::GroupStop) => (Ok(None), 0),
            None => return Ok(None),
        };
        tracee.detach(signal)?;
        visited
    };
    // If Ctrl-Z suspended us now, the other process's thread would stay stopped with us.
    // SAFETY: `SIG_IGN` installs no handler, so no code of ours runs in a signal's context.
    let old_action = unsafe { libc::signal(libc::SIGTSTP, libc::SIG_IGN) };
    // The kernel detaches from a tracee that has not stopped only when its tracing thread ends.
    // So each attempt gets a thread of its own.
    let visited = thread::scope(|scope| scope.spawn(trace).join());
    // SAFETY: `old_action` is the action that was installed for this signal a moment ago.
    unsafe { libc::signal(libc::SIGTSTP, old_action) };
    visited.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Tracee {
    pub fn registers(&self) -> io::Result<Registers> {
        Ok(ptrace::getregs(self.0)?)
    }

    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        Ok(ptrace::setregs(self.0, *registers)?)
    }

    /// Returns why the thread stopped, or `None` if it has not stopped within [`STOP_WAIT`].
    ///
    /// This does not use nix's `waitid`, which fails on a real-time signal because nix's `Signal`
    /// cannot hold one.
    fn wait_for_stop(&self) -> io::Result<Option<StopReason>> {
        // `NOWAIT` leaves the status with the kernel. If we collected it and were then killed, the
        // kernel would forget the signal that the thread was about to take.
        let options = WaitIdOptions::STOPPED
            | WaitIdOptions::NOHANG
            | WaitIdOptions::NOWAIT
            | WaitIdOptions::from_bits_retain(libc::__WALL.cast_unsigned());
        let thread = rustix::process::Pid::from_raw(self.0.as_raw()).ok_or(Errno::ESRCH)?;
        let deadline = Instant::now() + STOP_WAIT;
        while Instant::now() < deadline {
            let status = waitid(WaitId::Pid(thread), options)?;
            if let Some(code) = status.and_then(|status| status.trapping_signal()) {
                let (event, signal) = (code >> 8, code & 0xff);
                return Ok(Some(match (event, signal) {
                    (0, _) => StopReason::Signal(signal),
                    (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => StopReason::Interrupted,
                    _ => StopReason::GroupStop,
                }));
            }
            thread::sleep(STOP_POLL);
        }
        Ok(None)
    }

    /// Lets the thread run on, and delivers `signal` to it unless that is 0.
    ///
    /// This does not use nix's `detach`, which cannot deliver a real-time signal.
    fn detach(self, signal: i32) -> nix::Result<()> {
        let (thread, data) = (self.0.as_raw(), libc::c_long::from(signal));
        // SAFETY: `PTRACE_DETACH` reads its arguments as numbers, and touches none of our memory.
        let result = unsafe { libc::ptrace(libc::PTRACE_DETACH, thread, 0_usize, data) };
        Errno::result(result).map(drop)
    }
}
