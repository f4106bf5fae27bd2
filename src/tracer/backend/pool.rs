//! The buffers that we lend to a vendor's library.

use std::ptr;

use crate::trace::activity::{Nanos, SECOND};

const MAX_BYTES: usize = 24 << 20;
/// A buffer that comes back later than this shows that the program launches far ahead of the GPU.
const LATE_RETURN: Nanos = SECOND;
/// Only small buffers are lent for this long after a late return. Large ones would hold back
/// seconds of finished work, and would save nothing while the GPU sets the pace.
const SMALL_FOR: Nanos = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// The usual one, because one unfinished kernel holds back all that shares its buffer,
    /// and because every flush has each launching thread begin a new one.
    Small = 64 << 10,
    Large = 1 << 20,
}

/// In words, for the alignment that records have.
type Buffer = Box<[u64]>;

#[derive(Default)]
pub struct Pool {
    free: Vec<Buffer>,
    lent: Vec<Loan>,
    small_until: Nanos,
}

struct Loan {
    buffer: Buffer,
    /// None once it is not expected back.
    since: Option<Nanos>,
}

/// The buffers that the vendor has, and is expected to give back.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub buffers: usize,
    pub overdue: usize,
    pub is_half_of_pool: bool,
}

impl Pool {
    /// Buffers that were lent before `due` count as overdue.
    pub fn backlog(&self, due: Nanos) -> Backlog {
        let times = || self.lent.iter().filter_map(|loan| loan.since);
        Backlog {
            buffers: times().count(),
            overdue: times().filter(|&since| since < due).count(),
            is_half_of_pool: self.lent_bytes() >= MAX_BYTES / 2,
        }
    }

    /// Whether all of the pool is lent, or as much again was never given back.
    pub fn is_spent(&self) -> bool {
        let all: usize = self.lent.iter().map(|loan| size_of_val(&*loan.buffer)).sum();
        let expected = self.lent_bytes();
        expected.max(all - expected) >= MAX_BYTES
    }

    /// A buffer to lend. One that is beyond the pool's size is thrown away when it comes back.
    pub fn lend(&mut self, now: Nanos, wanted: Size) -> Option<*mut [u8]> {
        // Large ones may go out nearly empty, so most of the pool is kept for small ones.
        let may_be_large = self.lent_bytes() < MAX_BYTES / 4 && self.small_until <= now;
        let bytes = if may_be_large { wanted } else { Size::Small } as usize;
        let spare = self.free.iter().rposition(|buffer| size_of_val(&**buffer) == bytes);
        let buffer = spare.map_or_else(|| vec![0; bytes / 8].into(), |at| self.free.remove(at));
        self.lent.push(Loan { buffer, since: Some(now) });
        let start = self.lent.last_mut()?.buffer.as_mut_ptr();
        Some(ptr::slice_from_raw_parts_mut(start.cast(), bytes))
    }

    /// The size of the buffer at `address`, if it is ours. Another tool's can reach us too.
    pub fn size_of_loan(&self, address: *mut u8) -> Option<usize> {
        Some(size_of_val(&*self.lent[self.position(address)?].buffer))
    }

    pub fn take_back(&mut self, now: Nanos, address: *mut u8) {
        let Some(index) = self.position(address) else { return };
        let Loan { buffer, since } = self.lent.swap_remove(index);
        if since.is_some_and(|since| since + LATE_RETURN < now) {
            self.small_until = now + SMALL_FOR;
        }
        if self.lent_bytes() < MAX_BYTES {
            self.free.push(buffer);
        }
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

    fn lent_bytes(&self) -> usize {
        let expected = self.lent.iter().filter(|loan| loan.since.is_some());
        expected.map(|loan| size_of_val(&*loan.buffer)).sum()
    }

    fn position(&self, address: *mut u8) -> Option<usize> {
        self.lent.iter().position(|loan| loan.buffer.as_ptr().addr() == address.addr())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_return_rules_out_large_buffers_for_a_while() {
        let mut pool = Pool::default();
        let mut gets_large = |lent_at: Nanos, returned_at: Nanos| {
            let buffer = pool.lend(lent_at * SECOND, Size::Large).unwrap();
            pool.take_back(returned_at * SECOND, buffer.cast());
            buffer.len() == Size::Large as usize
        };
        assert!(gets_large(0, 1) && gets_large(1, 3));
        assert!(!gets_large(3, 3) && !gets_large(12, 12));
        assert!(gets_large(13, 13));
    }
}
