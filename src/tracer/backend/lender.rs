//! Lends buffers to CUPTI or PTI, and decodes them as they come back.
//!
//! No vendor function is called under a lock of ours, because the vendor may
//! hold its own while it asks for a buffer.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr, slice};

use super::pool::{Backlog, Pool, Size};
use super::record::Malformed;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Activity, Count, Nanos};
use crate::tracer::intake;

const POOL_IS_SPENT: &str = "the vendor's library holds all of our buffers, as it may while work \
    is stuck, and this version cannot be refused more";

pub struct Lender<D> {
    /// None between sessions.
    pub decoder: Mutex<Option<D>>,
    pool: Mutex<Pool>,
    requests: AtomicU64,
    scratch: Mutex<Scratch>,
}

#[derive(Default)]
struct Scratch {
    offsets: Vec<usize>,
    records: Vec<Activity>,
}

impl<D> Default for Lender<D> {
    fn default() -> Self {
        Self {
            decoder: Mutex::new(None),
            pool: Mutex::default(),
            requests: 0.into(),
            scratch: Mutex::default(),
        }
    }
}

impl<D> Lender<D> {
    /// With the pool spent, a vendor that can be refused drops records and counts them. Any other
    /// would crash, so it still gets buffers for the moment that it takes to end the recording.
    pub fn lend(&self, size: Size, may_refuse: bool) -> Option<*mut [u8]> {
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

    /// How often a buffer was asked for. While this grows, the vendor's callbacks are still ours.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    pub fn has_lent(&self, address: *mut u8) -> bool {
        lock(&self.pool).size_of_loan(address).is_some()
    }

    pub fn oldest_loan(&self) -> Option<Nanos> {
        lock(&self.pool).oldest_loan()
    }

    pub fn backlog(&self, due: Nanos) -> Backlog {
        lock(&self.pool).backlog(due)
    }

    /// Ends a session. Returns how many buffers never came back.
    pub fn close(&self) -> usize {
        *lock(&self.decoder) = None;
        lock(&self.pool).close()
    }

    /// Decodes a buffer at once, since its names may not outlive the vendor's
    /// callback. One that is not ours is left alone.
    ///
    /// # Safety
    /// The vendor is done with the buffer.
    pub unsafe fn take_back(
        &self,
        address: *mut u8,
        valid: usize,
        find_records: impl FnOnce(&mut [u8], &mut Vec<usize>) -> bool,
        decode: impl Fn(&mut D, &[u8], &mut Vec<Activity>) -> Result<(), Malformed>,
    ) {
        let size = lock(&self.pool).size_of_loan(address);
        let (Some(intake), Some(size)) = (intake::current(), size) else { return };
        // SAFETY: the buffer is ours, this long, and unused until the pool has it back.
        let buffer = unsafe { slice::from_raw_parts_mut(address, valid.min(size)) };
        let Scratch { mut offsets, mut records } = mem::take(&mut *lock(&self.scratch));
        let is_whole =
            buffer.is_empty() || os::contain(false, || find_records(buffer, &mut offsets));
        let mut malformed = u64::from(!is_whole);
        if let Some(decoder) = &mut *lock(&self.decoder) {
            // Counted down, so that the records after a panic stay counted as lost.
            malformed += offsets.len() as u64;
            os::contain((), || {
                for &at in &offsets {
                    malformed -= u64::from(decode(decoder, &buffer[at..], &mut records).is_ok());
                }
            });
        }
        os::contain((), || intake.submit_all(&mut records));
        intake.count(Count::LostMalformed, malformed);
        offsets.clear();
        *lock(&self.scratch) = Scratch { offsets, records };
        // The loan ends last, so that no flush takes its records for delivered before they are.
        // SAFETY: the vendor is done with the buffer, and `buffer` is not used again.
        unsafe { lock(&self.pool).take_back(clock::now(), address) };
    }
}

/// Answers a vendor's request for a buffer.
///
/// # Safety
/// `buffer` and `size` can be written to.
pub unsafe fn hand_over(lent: Option<*mut [u8]>, buffer: *mut *mut u8, size: *mut usize) {
    // SAFETY: the caller's promise.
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
        let lender = Lender { decoder: Mutex::new(Some(0)), ..Lender::default() };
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
            let buffer = lender.lend(Size::Small, true).unwrap().cast();
            // SAFETY: no vendor has the buffer.
            unsafe { lender.take_back(buffer, 5, find_five, fail_at_third) };
        }
        let mut delivered = 0;
        let counts = outlet.drain(|_| delivered += 1);
        assert_eq!((delivered, counts[Count::LostMalformed], lender.close()), (7, 3, 0));
    }
}
