//! Finds a thread of the process that can safely call `pthread_create`, and makes it run the stub.
//!
//! `pthread_create` takes the allocator's locks and some of glibc's, so the thread must hold none
//! of them. That is so while it waits for an event, or runs code outside glibc and the allocator,
//! provided that it is not in a signal handler. [`stack`] checks for the handler.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail, ensure};
use gpufetto::command_line::os::TimeLimit;
use gpufetto::command_line::os::log::log;

use super::modules::AddressSpace;
use super::stub::RED_ZONE;
use super::tracee::{self, Registers, Tracee};
use super::{stack, why_forbidden};
use crate::process::OsProcess;

const SEARCH_TIME: TimeLimit = TimeLimit::seconds("safe_point", 5);
const SEARCH_PAUSE: Duration = Duration::from_millis(1);
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

// When a stop interrupts a system call, the kernel leaves one of these codes in `rax`. They tell
// it to restart the call, and a program never sees them.
const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
/// The call is restarted unless a signal handler runs first.
const ERESTARTNOHAND: i64 = -514;
/// The call goes on through `restart_syscall`, which knows how much of its timeout is left.
const ERESTART_RESTARTBLOCK: i64 = -516;

/// The system calls in which a thread waits for an event, and which can be restarted unnoticed.
const WAITS: [i64; 16] = {
    use libc::*;
    [
        SYS_poll,
        SYS_ppoll,
        SYS_select,
        SYS_pselect6,
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_nanosleep,
        SYS_clock_nanosleep,
        SYS_pause,
        SYS_read,
        SYS_accept,
        SYS_accept4,
        SYS_wait4,
        SYS_waitid,
        SYS_restart_syscall,
    ]
};

/// What is needed to judge a stopped thread, and to redirect it to the stub.
struct ThreadHijack<'a> {
    process: &'a OsProcess,
    space: &'a AddressSpace,
    stub: u64,
    token: u64,
    /// The code in which a thread may hold a lock that `pthread_create` needs: that of glibc, of
    /// any other allocator, and of the vDSO, which they call with locks held.
    locking_code: Vec<Range<u64>>,
}

/// Makes one thread of `process` run the code at `stub`, with `token` as its argument.
pub fn run_stub(process: &OsProcess, space: &AddressSpace, stub: u64, token: u64) -> Result<()> {
    ensure!(
        !process.status("x86_Thread_features").iter().any(|feature| feature == "shstk"),
        "it has a shadow stack, which forbids --attach. Start it with `gpufetto run -- CMD`"
    );
    let mut locking_code = Vec::new();
    for module in space.modules() {
        if module.is_glibc() || module.symbol("malloc").is_some() {
            locking_code.extend(module.code());
        }
    }
    let vdso = space.mappings.iter().filter(|mapping| mapping.path == "[vdso]");
    locking_code.extend(vdso.map(|mapping| mapping.addresses.clone()));
    let hijack = ThreadHijack { process, space, stub, token, locking_code };
    let deadline = Instant::now() + SEARCH_TIME.get();
    while Instant::now() < deadline && process.is_running() {
        for thread in candidates(process) {
            match tracee::while_stopped(thread, |tracee| hijack.redirect_if_safe(thread, tracee)) {
                Ok(Some(true)) => return Ok(()),
                // ptrace gives this error for a thread that is exiting, too.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    ensure!(has_ended(process, thread), why_forbidden(process));
                }
                outcome => log!(TRACE, "no safe point", thread, outcome),
            }
        }
        thread::sleep(SEARCH_PAUSE);
    }
    ensure!(process.is_running(), "it has ended");
    bail!("none of its threads came to a point at which attaching is safe; it runs on unchanged")
}

/// Returns the threads that are worth stopping, best first. Threads that are in a system call other
/// than a wait are left out, because a stop would cut a call such as `write` short.
fn candidates(process: &OsProcess) -> Vec<u32> {
    let ranked = process.threads().into_iter().filter_map(|thread| {
        let text = |file| process.text(&format!("task/{thread}/{file}")).unwrap_or_default();
        let state = text("syscall");
        let words = Vec::from_iter(state.split_whitespace());
        let argument = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let is_waiting = match words[..] {
            ["running"] | ["-1", ..] | [] => false,
            [call, _, second, ..] if is_wait(call.parse().ok()?, argument(second)?) => true,
            _ => return None,
        };
        // Waiting threads come first, and among them the driver's, which do little else. The main
        // thread comes last, because the program's signals usually go to it.
        Some((!is_waiting, !text("comm").starts_with("cuda"), thread == process.pid, thread))
    });
    let mut ranked = Vec::from_iter(ranked);
    ranked.sort_unstable();
    ranked.into_iter().map(|(.., thread)| thread).collect()
}

/// Returns whether the system call `call` waits for an event, and not for a lock.
fn is_wait(call: i64, second_argument: u64) -> bool {
    // Condition variables and semaphores wait with `FUTEX_WAIT_BITSET`, and locks with
    // `FUTEX_WAIT`.
    let awaits_event = second_argument as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET;
    WAITS.contains(&call) || call == libc::SYS_futex && awaits_event
}

fn has_ended(process: &OsProcess, thread: u32) -> bool {
    process.text(&format!("task/{thread}/cmdline")).unwrap_or_default().is_empty()
}

impl ThreadHijack<'_> {
    /// Points the stopped thread at the stub if it is at a safe point, and returns whether it was.
    fn redirect_if_safe(&self, thread: u32, tracee: &Tracee) -> io::Result<bool> {
        let mut stopped = tracee.registers()?;
        let call = stopped.orig_rax.cast_signed();
        let is_in_wait = is_wait(call, stopped.rsi);
        // Our stop makes `epoll_wait` fail with `EINTR`. Restart it, so the program does not
        // notice.
        if is_in_wait && stopped.rax.cast_signed() == -i64::from(libc::EINTR) {
            stopped.rax = ERESTARTNOHAND.cast_unsigned();
            tracee.set_registers(&stopped)?;
        }
        let mut resumed = as_resumed(stopped);
        let is_in_system_call = call >= 0;
        let is_safe = if is_in_system_call {
            // A wait that will not be restarted has already ended.
            is_in_wait && resumed.rip != stopped.rip
        } else {
            !self.locking_code.iter().any(|code| code.contains(&stopped.rip))
        };
        if !is_safe || !stack::is_safe_for_stub(self.space, &stopped) {
            return Ok(false);
        }
        let frame = [self.token, resumed.rip].map(u64::to_le_bytes).concat();
        resumed.rsp -= RED_ZONE + frame.len() as u64;
        resumed.rip = self.stub;
        self.space.memory.write_all_at(&frame, resumed.rsp)?;
        tracee.set_registers(&resumed)?;
        log!(DEBUG, "attaching", pid = self.process.pid, thread, was_waiting = is_in_system_call);
        Ok(true)
    }
}

/// Returns the registers with which the kernel would resume the thread. If it would restart a
/// system call, they point at the `syscall` instruction again.
fn as_resumed(stopped: Registers) -> Registers {
    // This `orig_rax` means "not in a system call", so the kernel does not restart one as well.
    let resumed = Registers { orig_rax: u64::MAX, ..stopped };
    if stopped.orig_rax.cast_signed() < 0 {
        return resumed;
    }
    let call = match stopped.rax.cast_signed() {
        ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND => stopped.orig_rax,
        ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall.cast_unsigned(),
        _ => return resumed,
    };
    Registers { rax: call, rip: stopped.rip - SYSCALL_INSTRUCTION_BYTES, ..resumed }
}
