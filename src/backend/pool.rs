//! The buffers that we lend to a vendor's library.

use crate::activity::Nanos;

/// Small, because one unfinished kernel holds back all that shares its buffer,
/// and because every flush has each launching thread begin a new one.
pub const BUFFER_BYTES: usize = 64 << 10;
const MAX_BUFFERS: usize = 384;

/// In words, for the alignment that records have.
pub type Buffer = Box<[u64]>;

#[derive(Default)]
pub struct Pool {
    free: Vec<Buffer>,
    lent: Vec<Loan>,
}

struct Loan {
    buffer: Buffer,
    /// None once it is not expected back.
    since: Option<Nanos>,
}

impl Pool {
    /// The address of a buffer to lend. With the pool spent: none if the vendor can
    /// take that, else one that is thrown away when it comes back.
    pub fn lend(&mut self, now: Nanos, may_refuse: bool) -> Option<*mut u8> {
        let spent = self.lent.iter().filter(|loan| loan.since.is_some()).count() >= MAX_BUFFERS;
        let fresh = || (!spent || !may_refuse).then(|| vec![0; BUFFER_BYTES / 8].into());
        let buffer = self.free.pop().or_else(fresh)?;
        self.lent.push(Loan { buffer, since: Some(now) });
        self.lent.last_mut().map(|loan| loan.buffer.as_mut_ptr().cast())
    }

    /// Whether the buffer at `address` is ours. Another tool's can reach us too.
    pub fn has_lent(&self, address: *mut u8) -> bool {
        self.position(address).is_some()
    }

    pub fn take_back(&mut self, address: *mut u8) {
        let loan = self.position(address).map(|index| self.lent.swap_remove(index));
        self.free.extend(loan.map(|loan| loan.buffer).filter(|_| self.lent.len() < MAX_BUFFERS));
    }

    /// When the oldest buffer that is still out was lent.
    pub fn oldest_loan(&self) -> Option<Nanos> {
        self.lent.iter().filter_map(|loan| loan.since).min()
    }

    /// Frees what is not in use, and gives up on the rest, which whoever has it may
    /// still write to. Returns how many buffers that was.
    pub fn close(&mut self) -> usize {
        self.free = Vec::new();
        self.lent.iter_mut().filter_map(|loan| loan.since.take()).count()
    }

    fn position(&self, address: *mut u8) -> Option<usize> {
        self.lent.iter().position(|loan| loan.buffer.as_ptr().addr() == address.addr())
    }
}
