//! The snapshots that callers are waiting for. They take turns on the listener's thread, so that
//! none has to start a thread in a job that may be stuck, and none keeps other callers waiting.

use std::io;

use rustix::io::Errno;
use rustix::net::RecvFlags;

use crate::os;
use crate::os::fd::GuardedFd;
use crate::trace::proto::collector::Bundle;
use crate::trace::sink::frame::Outbox;

const MAX_AT_ONCE: usize = 8;

/// Takes one snapshot, a look at a time.
pub trait SnapshotTaker {
    /// Takes one more look. Returns the snapshot's packets once it is complete.
    fn advance(&mut self) -> Option<Vec<u8>>;
}

#[derive(Default)]
pub struct PendingSnapshots(Vec<PendingSnapshot>);

struct PendingSnapshot {
    caller: GuardedFd,
    /// This is `None` once the snapshot is in `outbox`.
    taker: Option<Box<dyn SnapshotTaker>>,
    outbox: Outbox,
}

impl PendingSnapshots {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Begins a snapshot for `caller` with `start`, unless too many are under way.
    pub fn add(
        &mut self,
        caller: GuardedFd,
        start: impl FnOnce() -> Box<dyn SnapshotTaker>,
    ) -> io::Result<()> {
        if self.0.len() == MAX_AT_ONCE {
            return Err(io::Error::other("too many snapshots are under way"));
        }
        let taker = os::catch_panic(None, || Some(start()));
        self.0.push(PendingSnapshot { caller, taker, outbox: Outbox::default() });
        Ok(())
    }

    /// Advances each snapshot, and drops those that have been sent or whose callers have gone.
    pub fn advance(&mut self) {
        self.0.retain_mut(|pending| os::catch_panic(false, || pending.advance().unwrap_or(false)));
    }
}

impl PendingSnapshot {
    /// Returns whether there is more to do.
    fn advance(&mut self) -> io::Result<bool> {
        // The caller sends nothing more, so anything but "no data yet" means that it has gone.
        if rustix::net::recv(self.caller.get()?, &mut [0], RecvFlags::DONTWAIT) != Err(Errno::AGAIN)
        {
            return Ok(false);
        }
        if let Some(packets) = self.taker.as_mut().and_then(|taker| taker.advance()) {
            self.taker = None;
            self.outbox.send(&self.caller, &Bundle { packets, ..Bundle::default() })?;
        }
        self.outbox.retry(&self.caller)?;
        Ok(self.taker.is_some() || self.outbox.backlog() > 0)
    }
}
