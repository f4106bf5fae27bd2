//! One thread of another process, stopped through ptrace.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

pub type Registers = libc::user_regs_struct;

/// A thread that is deep in a driver may not stop for a long time.
const STOP_WAIT: Duration = Duration::from_millis(500);
const STOP_POLL: Duration = Duration::from_micros(50);
const INTERRUPTED: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;

pub struct Tracee(u32);

/// Stops `thread` for as long as `visit` runs. None if it did not stop in time, or not for us.
pub fn while_stopped<T: Send>(
    thread: u32,
    visit: impl FnOnce(&Tracee) -> io::Result<T> + Send,
) -> io::Result<Option<T>> {
    let trace = || {
        let tracee = Tracee(thread);
        tracee.request(libc::PTRACE_SEIZE, 0)?;
        tracee.request(libc::PTRACE_INTERRUPT, 0)?;
        let Some(cause) = tracee.await_stop()? else { return Ok(None) };
        let visited = (cause == INTERRUPTED).then(|| visit(&tracee)).transpose();
        // A signal that was on its way to the program goes on.
        let signal = if cause >> 8 == 0 { cause } else { 0 };
        tracee.request(libc::PTRACE_DETACH, signal as usize)?;
        visited
    };
    // SAFETY: no handler is installed. Ctrl-Z would otherwise suspend the other thread with us.
    let suspending = unsafe { libc::signal(libc::SIGTSTP, libc::SIG_IGN) };
    // A tracee that has not stopped can only be let go by the end of the thread that traces it.
    let visited = thread::scope(|scope| scope.spawn(trace).join());
    // SAFETY: as it was before.
    unsafe { libc::signal(libc::SIGTSTP, suspending) };
    visited.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

impl Tracee {
    pub fn registers(&self) -> io::Result<Registers> {
        // SAFETY: registers are plain integers.
        let mut registers: Registers = unsafe { mem::zeroed() };
        self.request(libc::PTRACE_GETREGS, (&raw mut registers).expose_provenance())?;
        Ok(registers)
    }

    pub fn set_registers(&self, registers: &Registers) -> io::Result<()> {
        self.request(libc::PTRACE_SETREGS, ptr::from_ref(registers).expose_provenance())
    }

    fn request(&self, request: libc::c_uint, data: usize) -> io::Result<()> {
        // SAFETY: where `data` is an address, it is that of the structure which the request takes.
        let result = unsafe { libc::ptrace(request, self.0, ptr::null_mut::<c_void>(), data) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Returns the signal and the event that it stopped for.
    fn await_stop(&self) -> io::Result<Option<i32>> {
        // Collecting the status would make the kernel forget a signal if we were killed.
        let options = libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        let deadline = Instant::now() + STOP_WAIT;
        while Instant::now() < deadline {
            // SAFETY: `siginfo_t` is plain integers, and `waitid` fills in the two that are read.
            unsafe {
                let mut status: libc::siginfo_t = mem::zeroed();
                if libc::waitid(libc::P_PID, self.0, &mut status, options) < 0 {
                    return Err(io::Error::last_os_error());
                }
                if status.si_pid() != 0 {
                    return Ok(Some(status.si_status()));
                }
            }
            thread::sleep(STOP_POLL);
        }
        Ok(None)
    }
}
