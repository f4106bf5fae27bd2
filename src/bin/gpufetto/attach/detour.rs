//! Finds a thread that can start another without harm, and sends it through the stub.
//!
//! `pthread_create` takes the allocator's locks and some of glibc's. A thread holds none of them
//! while it waits for an event, or while it runs code that belongs to neither.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, bail, ensure};
use gpufetto::internal::os::TimeLimit;
use gpufetto::internal::os::log::log;

use super::modules::AddressSpace;
use super::stub::RED_ZONE;
use super::tracee::{self, Registers, Tracee};
use super::{stack, why_forbidden};
use crate::process::Process;

const SEARCH_TIME: TimeLimit = TimeLimit::seconds("safe_point", 5);
const SEARCH_PAUSE: Duration = Duration::from_millis(1);
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// The kernel's own errors for a call that it will make again.
const RESTART_FROM_THE_START: [i64; 3] = [-512, -513, RESTART_UNLESS_HANDLED];
const RESTART_UNLESS_HANDLED: i64 = -514;
const RESTART_WITH_TIME_LEFT: i64 = -516;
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

struct Detour<'a> {
    process: &'a Process,
    space: &'a AddressSpace,
    stub: u64,
    token: u64,
    /// The code of glibc and of any other allocator, and what they call with a lock held.
    delicate_code: Vec<Range<u64>>,
}

pub fn send_a_thread(process: &Process, space: &AddressSpace, stub: u64, token: u64) -> Result<()> {
    ensure!(
        !process.status("x86_Thread_features").iter().any(|feature| feature == "shstk"),
        "it has a shadow stack, which forbids --attach. Start it with `gpufetto run -- CMD`"
    );
    let allocators = space.modules().filter(|it| it.is_glibc() || it.symbol("malloc").is_some());
    let vdso = space.mappings.iter().filter(|it| it.path == "[vdso]");
    let code = allocators.flat_map(|module| Vec::from_iter(module.code()));
    let delicate_code = code.chain(vdso.map(|it| it.addresses.clone())).collect();
    let detour = Detour { process, space, stub, token, delicate_code };
    let deadline = Instant::now() + SEARCH_TIME.get();
    while Instant::now() < deadline && process.is_running() {
        for thread in candidates(process) {
            match tracee::while_stopped(thread, |tracee| detour.take_if_safe(thread, tracee)) {
                Ok(Some(true)) => return Ok(()),
                // A thread that is ending is refused in the same way as a forbidden one.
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

/// The threads worth stopping, best first. A stop would cut some other calls short, such as `write`.
fn candidates(process: &Process) -> Vec<u32> {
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
        // The driver's own threads always wait, and the program's signals go to its first thread.
        Some((!is_waiting, !text("comm").starts_with("cuda"), thread == process.pid, thread))
    });
    let mut ranked = Vec::from_iter(ranked);
    ranked.sort_unstable();
    ranked.into_iter().map(|(.., thread)| thread).collect()
}

fn is_wait(call: i64, second_argument: u64) -> bool {
    // This is how condition variables and semaphores wait. Locks use the plain `FUTEX_WAIT`.
    let awaits_event = second_argument as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET;
    WAITS.contains(&call) || call == libc::SYS_futex && awaits_event
}

fn has_ended(process: &Process, thread: u32) -> bool {
    process.text(&format!("task/{thread}/cmdline")).unwrap_or_default().is_empty()
}

impl Detour<'_> {
    fn take_if_safe(&self, thread: u32, tracee: &Tracee) -> io::Result<bool> {
        let mut stopped = tracee.registers()?;
        let call = stopped.orig_rax.cast_signed();
        let is_in_wait = is_wait(call, stopped.rsi);
        // Stopping it made `epoll_wait` fail, which the program need not see.
        if is_in_wait && stopped.rax.cast_signed() == -i64::from(libc::EINTR) {
            stopped.rax = RESTART_UNLESS_HANDLED.cast_unsigned();
            tracee.set_registers(&stopped)?;
        }
        let mut resumed = as_resumed(stopped);
        let is_safe = match call {
            0.. => is_in_wait && resumed.rip != stopped.rip,
            _ => !self.delicate_code.iter().any(|code| code.contains(&stopped.rip)),
        };
        if !is_safe || !stack::is_safe_for_stub(self.space, &stopped) {
            return Ok(false);
        }
        let frame = [self.token, resumed.rip].map(u64::to_le_bytes).concat();
        resumed.rsp -= RED_ZONE + frame.len() as u64;
        resumed.rip = self.stub;
        self.space.memory.write_all_at(&frame, resumed.rsp)?;
        tracee.set_registers(&resumed)?;
        log!(DEBUG, "attaching", pid = self.process.pid, thread, was_waiting = call >= 0);
        Ok(true)
    }
}

/// The registers with which the kernel would let the thread go on.
fn as_resumed(stopped: Registers) -> Registers {
    let call = match stopped.rax.cast_signed() {
        _ if stopped.orig_rax.cast_signed() < 0 => None,
        RESTART_WITH_TIME_LEFT => Some(libc::SYS_restart_syscall.cast_unsigned()),
        error => RESTART_FROM_THE_START.contains(&error).then_some(stopped.orig_rax),
    };
    let again = call.map(|call| (call, stopped.rip - SYSCALL_INSTRUCTION_BYTES));
    let (rax, rip) = again.unwrap_or((stopped.rax, stopped.rip));
    Registers { rax, rip, orig_rax: u64::MAX, ..stopped }
}
