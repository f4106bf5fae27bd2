//! Lends buffers to CUPTI or PTI, and decodes them as they come back.
//!
//! No vendor function is called under a lock of ours, because the vendor may hold its own while it
//! asks for a buffer.
//!
//! [`BufferPool`] owns the memory. This module adds the locking, and decides what happens when the
//! pool is spent.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr, slice};

use super::pool::{BufferPool, BufferSize, OutstandingBuffers};
use super::record::Malformed;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Activity, Count, Nanos};
use crate::tracer::intake;

const POOL_IS_SPENT: &str = "the vendor's library holds all of our buffers, as it may while work \
    is stuck, and this version cannot be refused more";

/// Serves one vendor's buffer callbacks, on whichever threads they come. `D` is the decoder of that
/// vendor's records.
pub struct BufferLender<D> {
    /// The decoder is `None` between sessions, and the records that come back then are discarded.
    pub decoder: Mutex<Option<D>>,
    pool: Mutex<BufferPool>,
    requests: AtomicU64,
    scratch: Mutex<Scratch>,
}

/// Lists that are reused from one buffer to the next, so that decoding does not allocate them
/// again.
#[derive(Default)]
struct Scratch {
    offsets: Vec<usize>,
    records: Vec<Activity>,
}

impl<D> Default for BufferLender<D> {
    fn default() -> Self {
        Self {
            decoder: Mutex::new(None),
            pool: Mutex::default(),
            requests: 0.into(),
            scratch: Mutex::default(),
        }
    }
}

impl<D> BufferLender<D> {
    /// Returns a buffer for the vendor, or `None` to refuse it.
    ///
    /// Once the pool is spent, a vendor that can be refused drops its records and counts them. Any
    /// other vendor would crash, so it still gets buffers, and the worker is told to end the
    /// recordings.
    pub fn lend(&self, size: BufferSize, may_refuse: bool) -> Option<*mut [u8]> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        let mut pool = lock(&self.pool);
        let is_spent = pool.is_spent();
        if is_spent && may_refuse {
            return None;
        }
        let buffer = pool.lend(clock::now(), size);
        drop(pool);
        if is_spent && let Some(intake) = intake::current() {
            intake.end_recordings(POOL_IS_SPENT);
        }
        Some(buffer)
    }

    /// Returns how many buffers the vendor has asked for. While this number grows, the vendor is
    /// still using our callbacks and not another tool's.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    pub fn has_lent(&self, address: *mut u8) -> bool {
        lock(&self.pool).size_of_loan(address).is_some()
    }

    pub fn has_given_up_loans(&self) -> bool {
        lock(&self.pool).has_given_up_loans()
    }

    pub fn oldest_loan(&self) -> Option<Nanos> {
        lock(&self.pool).oldest_loan()
    }

    pub fn outstanding_addresses(&self) -> Vec<Range<usize>> {
        lock(&self.pool).outstanding_addresses()
    }

    pub fn outstanding(&self, due: Nanos) -> OutstandingBuffers {
        lock(&self.pool).outstanding(due)
    }

    /// Ends a session, and returns how many buffers have not come back. The caller counts the loss.
    pub fn close(&self) -> usize {
        *lock(&self.decoder) = None;
        lock(&self.pool).close()
    }

    /// Decodes a buffer that the vendor has returned, and submits its records. This happens at
    /// once, since the names that they point to may not outlive the vendor's callback. A buffer
    /// that we did not lend is left alone.
    ///
    /// The first `valid` bytes hold records. `find_records` lists their offsets, and returns false
    /// if the buffer is damaged.
    ///
    /// # Safety
    /// The vendor neither reads nor writes the buffer from now on.
    pub unsafe fn take_back(
        &self,
        address: *mut u8,
        valid: usize,
        find_records: impl FnOnce(&mut [u8], &mut Vec<usize>) -> bool,
        decode: impl Fn(&mut D, &[u8], &mut Vec<Activity>) -> Result<(), Malformed>,
    ) {
        let size = lock(&self.pool).size_of_loan(address);
        let (Some(intake), Some(size)) = (intake::current(), size) else { return };
        // SAFETY: we lent this buffer, it has `size` bytes, and nothing else uses it until its loan
        // ends below.
        let buffer = unsafe { slice::from_raw_parts_mut(address, valid.min(size)) };
        let Scratch { mut offsets, mut records } = mem::take(&mut *lock(&self.scratch));
        let is_whole =
            buffer.is_empty() || os::catch_panic(false, || find_records(buffer, &mut offsets));
        let mut malformed = u64::from(!is_whole);
        if let Some(decoder) = &mut *lock(&self.decoder) {
            // Every record counts as malformed until it is decoded, so those after a panic stay
            // counted.
            malformed += offsets.len() as u64;
            os::catch_panic((), || {
                for &at in &offsets {
                    malformed -= u64::from(decode(decoder, &buffer[at..], &mut records).is_ok());
                }
            });
        }
        os::catch_panic((), || intake.submit_all(&mut records));
        intake.count(Count::LostMalformed, malformed);
        offsets.clear();
        *lock(&self.scratch) = Scratch { offsets, records };
        // The loan ends last, so that no flush takes its records for delivered before they are.
        // SAFETY: the vendor is done with the buffer, and `buffer` is not used again.
        unsafe { lock(&self.pool).take_back(clock::now(), address) };
    }
}

/// Answers a vendor's request for a buffer, by writing to its two output parameters. A refusal is a
/// null pointer with a size of 0.
///
/// # Safety
/// `buffer` and `size` are valid for writes.
pub unsafe fn hand_over(lent: Option<*mut [u8]>, buffer: *mut *mut u8, size: *mut usize) {
    // SAFETY: both pointers are valid for writes.
    unsafe {
        buffer.write(lent.map_or(ptr::null_mut(), |lent| lent.cast()));
        size.write(lent.map_or(0, |lent| lent.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::{Api, Fact};

    #[test]
    fn a_panic_in_the_decoder_loses_the_rest_of_one_buffer_and_counts_it() {
        let mut outlet = intake::install(|| {}).outlet().unwrap();
        let lender = BufferLender { decoder: Mutex::new(Some(0)), ..BufferLender::default() };
        let find_five = |_: &mut [u8], offsets: &mut Vec<usize>| {
            offsets.extend(0..5);
            true
        };
        let fail_at_third = |seen: &mut u32, _: &[u8], records: &mut Vec<Activity>| {
            *seen += 1;
            assert_ne!(*seen, 3, "a bug of ours");
            records.push(Activity::Fact(Fact::JoinedMidRun(Api::Cuda)));
            Ok(())
        };
        for _ in 0..2 {
            let buffer = lender.lend(BufferSize::Small, true).unwrap().cast();
            // SAFETY: no vendor has the buffer.
            unsafe { lender.take_back(buffer, 5, find_five, fail_at_third) };
        }
        let mut delivered = 0;
        let counts = outlet.drain(Nanos::MAX, |_| delivered += 1);
        assert_eq!((delivered, counts[Count::LostMalformed], lender.close()), (7, 3, 0));
    }
}
