//! Lends buffers to CUPTI or PTI, and decodes them as they come back.
//!
//! No vendor function is called under a lock of ours, because the vendor may
//! hold its own while it asks for a buffer.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr, slice};

use super::pool::{BUFFER_BYTES, Pool};
use super::record::Malformed;
use crate::activity::{Activity, Count, Nanos};
use crate::intake;
use crate::os::{self, clock, lock};

pub struct Lender<D> {
    /// None between sessions.
    pub decoder: Mutex<Option<D>>,
    pool: Mutex<Pool>,
    requests: AtomicU64,
    scratch: Mutex<(Vec<usize>, Vec<Activity>)>,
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
    pub fn lend(&self, may_refuse: bool) -> Option<*mut u8> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        lock(&self.pool).lend(clock::now(), may_refuse)
    }

    /// How often a buffer was asked for. While this grows, the vendor's callbacks are still ours.
    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }

    pub fn oldest_loan(&self) -> Option<Nanos> {
        lock(&self.pool).oldest_loan()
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
        (address, valid): (*mut u8, usize),
        find_records: impl FnOnce(&mut [u8], &mut Vec<usize>) -> bool,
        decode: impl Fn(&mut D, &[u8], &mut Vec<Activity>) -> Result<(), Malformed>,
    ) {
        let Some(intake) = intake::current().filter(|_| lock(&self.pool).has_lent(address)) else {
            return;
        };
        // SAFETY: the buffer is ours, this long, and unused until the pool has it back.
        let buffer = unsafe { slice::from_raw_parts_mut(address, valid.min(BUFFER_BYTES)) };
        let malformed = os::contain(1, || {
            let (mut offsets, mut records) = mem::take(&mut *lock(&self.scratch));
            let mut malformed =
                u64::from(!buffer.is_empty() && !find_records(buffer, &mut offsets));
            if let Some(decoder) = &mut *lock(&self.decoder) {
                let failed = offsets
                    .iter()
                    .filter(|&&at| decode(decoder, &buffer[at..], &mut records).is_err());
                malformed += failed.count() as u64;
            }
            intake.submit_all(&mut records);
            offsets.clear();
            *lock(&self.scratch) = (offsets, records);
            malformed
        });
        intake.count(Count::LostMalformed, malformed);
        // Only now, so that nobody takes its records for delivered before they are.
        lock(&self.pool).take_back(address);
    }
}

/// Answers a vendor's request for a buffer.
///
/// # Safety
/// `buffer` and `size` can be written to.
pub unsafe fn hand_over(lent: Option<*mut u8>, buffer: *mut *mut u8, size: *mut usize) {
    // SAFETY: the caller's promise.
    unsafe {
        buffer.write(lent.unwrap_or(ptr::null_mut()));
        size.write(if lent.is_some() { BUFFER_BYTES } else { 0 });
    }
}
