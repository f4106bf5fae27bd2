//! `record --attach`: loads the library into a process that was started without it.
//!
//! 1. A short [`stub`] is written into padding in the process's code.
//! 2. One of its threads is stopped at a safe point, and sent to the stub ([`detour`]).
//! 3. The stub starts a thread, puts everything back, and goes on where it came from.
//! 4. The new thread makes a file in memory, which we fill, and loads it ([`handover`]).
//!
//! Step 2 takes effect with a single system call, and nothing after it relies on us. So the
//! process runs on, whenever we are killed.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_imports))]

#[cfg(target_arch = "x86_64")]
mod detour;
mod handover;
mod modules;
mod permission;
#[cfg(target_arch = "x86_64")]
mod stack;
#[cfg(target_arch = "x86_64")]
mod stub;
#[cfg(target_arch = "x86_64")]
mod tracee;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{FlockOperation, flock};

pub use permission::why_forbidden;

use crate::process::{Process, Sockets, Standing};
use handover::Handover;
use modules::AddressSpace;

/// Leaves the process dormant. Of `settings` it keeps those that no session may set.
pub fn attach(process: &Process, settings: &str) -> Result<()> {
    ensure!(
        process.has_started_cuda(),
        "--attach works for CUDA alone, since HIP and Level Zero accept a tracer only as they \
         start. Start it with `gpufetto run -- CMD`"
    );
    ensure!(!process.is_stopped(), "it is stopped");
    let space = AddressSpace::open(process).map_err(|_| anyhow!(why_forbidden(process)))?;
    // Two of us at once would load two copies.
    let turn = std::fs::File::open(process.path(""))?;
    flock(&turn, FlockOperation::LockExclusive)?;
    let standing = || process.standing(&Sockets::default().of(process));
    if matches!(standing(), Standing::Untraced) {
        let handover = Handover::new(process, settings.to_owned())?;
        start_loader(process, &space, &handover)?;
        handover.complete()?;
    }
    match standing() {
        Standing::Answered(_) => Ok(()),
        Standing::Unreachable(why) => bail!(why),
        _ => bail!("it loaded gpufetto, and then did not answer"),
    }
}

#[cfg(target_arch = "x86_64")]
fn start_loader(process: &Process, space: &AddressSpace, handover: &Handover) -> Result<()> {
    let stub = stub::install(space, handover.request_offset()).context("cannot attach")?;
    detour::send_a_thread(process, space, stub, handover.token())
}

#[cfg(not(target_arch = "x86_64"))]
fn start_loader(_: &Process, _: &AddressSpace, _: &Handover) -> Result<()> {
    bail!("--attach works on x86-64 alone. Start it with `gpufetto run -- CMD`")
}
