//! `record --attach`: loads the library into a process that was started without it.
//!
//! 1. We write a short [`stub`] into unused padding in the process's code.
//! 2. We stop one of its threads at a safe point, and point that thread at the stub ([`hijack`]).
//! 3. The stub starts a loader thread, restores the registers, and returns to the interrupted code.
//! 4. The loader thread creates a file in memory. We fill it with the library, and the thread loads
//!    it ([`transfer`]).
//!
//! Step 2 takes effect with a single system call, and the process depends on us for nothing after
//! that. So it keeps running at whatever moment we are killed.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]

#[cfg(target_arch = "x86_64")]
mod hijack;
mod modules;
mod permission;
#[cfg(target_arch = "x86_64")]
mod stack;
#[cfg(target_arch = "x86_64")]
mod stub;
#[cfg(target_arch = "x86_64")]
mod tracee;
mod transfer;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, flock};

pub use permission::why_forbidden;

use crate::process::{ControlSockets, OsProcess, Reachability};
use modules::AddressSpace;
use transfer::LibraryTransfer;

/// Loads gpufetto into `process`, which is dormant afterwards. The library starts with `settings`.
pub fn attach(process: &OsProcess, settings: &str) -> Result<()> {
    ensure!(
        process.has_started_cuda(),
        "--attach works for CUDA alone, since HIP and Level Zero accept a tracer only as they \
         start. Start it with `gpufetto run -- CMD`"
    );
    ensure!(!process.is_stopped(), "it is stopped");
    let space = AddressSpace::open(process).map_err(|_| anyhow!(why_forbidden(process)))?;
    // Two commands that attached at once would load two copies, so they take turns.
    let attach_lock = std::fs::File::open(process.path(""))?;
    flock(&attach_lock, FlockOperation::LockExclusive)?;
    let reachability = || process.reachability(&ControlSockets::default().of(process));
    if matches!(reachability(), Reachability::WithoutGpufetto) {
        let transfer = LibraryTransfer::new(process, settings.to_owned())?;
        start_loader(process, &space, &transfer)?;
        transfer.complete()?;
    }
    match reachability() {
        Reachability::Reachable(_) => Ok(()),
        Reachability::Unreachable(why) => bail!(why),
        _ => bail!("it loaded gpufetto, and then did not answer"),
    }
}

#[cfg(target_arch = "x86_64")]
fn start_loader(
    process: &OsProcess,
    space: &AddressSpace,
    transfer: &LibraryTransfer,
) -> Result<()> {
    let stub = stub::install(space, transfer.request_offset()).context("cannot attach")?;
    hijack::run_stub(process, space, stub, transfer.token())
}

#[cfg(not(target_arch = "x86_64"))]
fn start_loader(_: &OsProcess, _: &AddressSpace, _: &LibraryTransfer) -> Result<()> {
    bail!("--attach works on x86-64 alone. Start it with `gpufetto run -- CMD`")
}
