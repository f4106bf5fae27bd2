//! The buffers that we lend to a vendor's library, which writes its records into them.
//!
//! The vendor may write to a lent buffer at any time. So the pool keeps only a raw pointer to it,
//! and makes no `Box` of it and no reference to it until it has come back.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::{self, NonNull};

use crate::trace::activity::{Nanos, SECOND};

/// The limit on the bytes that are lent and expected back. The same limit applies separately to
/// the loans that were given up, which stay allocated.
const MAX_BYTES: usize = 24 << 20;
/// A buffer that comes back later than this shows that the program launches far ahead of the GPU.
const LATE_RETURN: Nanos = SECOND;
/// Only small buffers are lent for this long after a late return. Large ones would hold back
/// seconds of finished work, and would save nothing while the GPU sets the pace.
const SMALL_FOR: Nanos = 10 * SECOND;

/// The size of a buffer, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferSize {
    /// This is the usual size, because one unfinished kernel holds back all the records in its
    /// buffer, and because every flush makes each launching thread begin a new buffer.
    Small = 64 << 10,
    /// This size suits a thread that fills a small buffer between two flushes.
    Large = 1 << 20,
}

/// Allocates buffers, reuses them, and keeps track of those that the vendor has.
#[derive(Default)]
pub struct BufferPool {
    /// Buffers are made of `u64`, because records need that alignment.
    free: Vec<Box<[u64]>>,
    lent: Vec<Loan>,
    /// No large buffer is lent before this time.
    small_until: Nanos,
}

/// A buffer that the vendor has. Dropping a loan leaks the buffer, which may still be written to.
struct Loan {
    /// This points to a leaked `Box`.
    memory: NonNull<[u64]>,
    /// The time at which the buffer was lent. It is `None` once we have given up on the loan.
    since: Option<Nanos>,
}

// SAFETY: a loan is the only owner of its allocation, which holds plain numbers and belongs to no
// thread.
unsafe impl Send for Loan {}

impl Loan {
    fn bytes(&self) -> usize {
        self.memory.len() * size_of::<u64>()
    }
}

/// A summary of the buffers that the vendor has, and is expected to give back.
#[derive(Clone, Copy)]
pub struct OutstandingBuffers {
    pub buffers: usize,
    pub overdue: usize,
    pub is_half_of_pool: bool,
}

impl BufferPool {
    /// Summarizes the loans that are expected back. Those made before `due` count as overdue.
    pub fn outstanding(&self, due: Nanos) -> OutstandingBuffers {
        let times = || self.lent.iter().filter_map(|loan| loan.since);
        OutstandingBuffers {
            buffers: times().count(),
            overdue: times().filter(|&since| since < due).count(),
            is_half_of_pool: self.expected_bytes() >= MAX_BYTES / 2,
        }
    }

    /// Returns whether the loans that are expected back, or those that were given up, have reached
    /// [`MAX_BYTES`].
    pub fn is_spent(&self) -> bool {
        let expected = self.expected_bytes();
        let given_up = self.lent.iter().map(Loan::bytes).sum::<usize>() - expected;
        expected >= MAX_BYTES || given_up >= MAX_BYTES
    }

    /// Lends a buffer, even if the pool is spent. The caller decides whether to refuse the vendor.
    pub fn lend(&mut self, now: Nanos, wanted: BufferSize) -> *mut [u8] {
        // Large buffers may be flushed nearly empty, so most of the pool is kept for small ones.
        let may_be_large = self.expected_bytes() < MAX_BYTES / 4 && self.small_until <= now;
        let bytes = if may_be_large { wanted } else { BufferSize::Small } as usize;
        let words = bytes / size_of::<u64>();
        let buffer = match self.free.iter().rposition(|buffer| buffer.len() == words) {
            Some(index) => self.free.remove(index),
            None => vec![0; words].into(),
        };
        let memory = NonNull::from(Box::leak(buffer));
        self.lent.push(Loan { memory, since: Some(now) });
        ptr::slice_from_raw_parts_mut(memory.as_ptr().cast(), bytes)
    }

    /// Returns the size of the buffer at `address`, if we lent it. Another tool's buffers can
    /// reach our callbacks too.
    pub fn size_of_loan(&self, address: *mut u8) -> Option<usize> {
        Some(self.lent[self.position(address)?].bytes())
    }

    /// Ends the loan of the buffer at `address`, if we lent it. The buffer is kept for reuse, or
    /// freed if the remaining loans are still at the limit.
    ///
    /// # Safety
    /// Nothing reads or writes the buffer from now on.
    pub unsafe fn take_back(&mut self, now: Nanos, address: *mut u8) {
        let Some(index) = self.position(address) else { return };
        let Loan { memory, since } = self.lent.swap_remove(index);
        // SAFETY: `lend` leaked this box, its only loan has just been removed, and nothing else
        // uses the memory any more.
        let buffer = unsafe { Box::from_raw(memory.as_ptr()) };
        if since.is_some_and(|since| since + LATE_RETURN < now) {
            self.small_until = now + SMALL_FOR;
        }
        if self.expected_bytes() < MAX_BYTES {
            self.free.push(buffer);
        }
    }

    /// Returns whether a buffer that [`Self::close`] gave up on has yet to come back.
    pub fn has_given_up_loans(&self) -> bool {
        self.lent.iter().any(|loan| loan.since.is_none())
    }

    /// Returns the time of the oldest loan that is still expected back.
    pub fn oldest_loan(&self) -> Option<Nanos> {
        self.lent.iter().filter_map(|loan| loan.since).min()
    }

    /// Returns where the buffers lie that are still expected back.
    pub fn outstanding_addresses(&self) -> Vec<Range<usize>> {
        let addresses = |loan: &Loan| {
            let start = loan.memory.as_ptr().expose_provenance();
            start..start + loan.bytes()
        };
        self.lent.iter().filter(|loan| loan.since.is_some()).map(addresses).collect()
    }

    /// Frees the unused buffers, gives up on the lent ones, and returns how many those were. They
    /// stay allocated until they come back, because whoever has them may still write to them.
    pub fn close(&mut self) -> usize {
        self.free = Vec::new();
        self.lent.iter_mut().filter_map(|loan| loan.since.take()).count()
    }

    /// Returns the total size of the loans that are expected back.
    fn expected_bytes(&self) -> usize {
        self.lent.iter().filter(|loan| loan.since.is_some()).map(Loan::bytes).sum()
    }

    fn position(&self, address: *mut u8) -> Option<usize> {
        self.lent.iter().position(|loan| loan.memory.addr().get() == address.addr())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_return_rules_out_large_buffers_for_a_while() {
        let mut pool = BufferPool::default();
        let mut gets_large = |lent_at: Nanos, returned_at: Nanos| {
            let buffer = pool.lend(lent_at * SECOND, BufferSize::Large);
            // SAFETY: no vendor has the buffer.
            unsafe { pool.take_back(returned_at * SECOND, buffer.cast()) };
            buffer.len() == BufferSize::Large as usize
        };
        assert!(gets_large(0, 1) && gets_large(1, 3));
        assert!(!gets_large(3, 3) && !gets_large(12, 12));
        assert!(gets_large(13, 13));
    }

    #[test]
    fn loans_that_were_given_up_stay_writable_and_spend_the_pool_until_they_return() {
        let mut pool = BufferPool::default();
        let mut buffers = Vec::new();
        for _session in 0..MAX_BYTES / BufferSize::Small as usize {
            assert!(!pool.is_spent());
            buffers.push(pool.lend(0, BufferSize::Small));
            assert_eq!(pool.close(), 1);
        }
        assert!(pool.is_spent());
        assert_eq!(pool.oldest_loan(), None);
        for buffer in buffers {
            assert_eq!(pool.size_of_loan(buffer.cast()), Some(buffer.len()));
            // SAFETY: the buffer is lent to this test, which does not use it again.
            unsafe {
                buffer.cast::<u8>().write_bytes(1, buffer.len());
                pool.take_back(0, buffer.cast());
            }
            assert!(!pool.is_spent());
        }
    }
}
