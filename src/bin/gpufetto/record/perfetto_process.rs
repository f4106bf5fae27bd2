//! Runs Perfetto's programs as our children. Any of them can hang, so every wait here is bounded.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use gpufetto::command_line::os::poll_until;
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal};

const EXIT_WAIT: Duration = Duration::from_secs(2);

/// A running `perfetto`, `traced` or `traced_probes`. Dropping this asks the process to stop, and
/// kills it if it does not.
pub struct PerfettoProcess(pub Child);

impl PerfettoProcess {
    /// Starts `command` in a process group of its own, so that a Ctrl-C meant for the traced
    /// program does not reach it. The kernel sends it SIGTERM when we end.
    #[allow(unsafe_code)]
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let end_with_parent =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks, so it is safe
        // between `fork` and `exec`.
        let child = unsafe { command.process_group(0).pre_exec(end_with_parent) }.spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    pub fn ask_to_stop(&mut self) {
        if !self.has_ended() {
            let _ = rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
    }
}

impl Drop for PerfettoProcess {
    fn drop(&mut self) {
        self.ask_to_stop();
        if !poll_until(EXIT_WAIT, || self.has_ended()) && self.0.kill().is_ok() {
            poll_until(EXIT_WAIT, || self.has_ended());
        }
    }
}

/// A file in memory that takes a child's output. Unlike a pipe, it blocks neither the child nor us.
pub struct CapturedOutput(pub File);

impl CapturedOutput {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::fs::memfd_create("gpufetto", MemfdFlags::CLOEXEC)?.into()))
    }

    pub fn first_byte(&self) -> Option<u8> {
        let mut byte = [0];
        self.0.read_exact_at(&mut byte, 0).ok().map(|()| byte[0])
    }

    pub fn text(mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.0.rewind()?;
        io::copy(&mut self.0, &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}
