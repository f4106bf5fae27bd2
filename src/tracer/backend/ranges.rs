//! Records the ranges, marks and counters of NVTX, ROCTx and our own API. Each function costs only
//! a few loads while nothing is being recorded.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::os::clock;
use crate::tracer::intake::{self, Domain, JournalEntry, LostRangeEvents, Payload};

/// Begins a range on the calling thread, inside any that the thread has open in `domain`.
#[inline]
pub fn push(name: &[u8], domain: Domain, payload: Payload) {
    write(name, |time| JournalEntry::RangeBegin { time, domain, number: None, payload });
}

/// Ends the innermost range that the calling thread has open in `domain`.
#[inline]
pub fn pop(domain: Domain, payload: Payload) {
    write(&[], |time| JournalEntry::RangeEnd { time, domain, number: None, payload });
}

/// Records that the beginning of a range was lost before it reached us, so that the matching
/// [`pop`] ends no other range.
pub fn push_lost() {
    write(&[], |time| JournalEntry::RangeGap(LostRangeEvents::of_beginning(time, None)));
}

/// Returns a new number for [`start`], for use where the vendor does not number its ranges.
pub fn next_number() -> u64 {
    static NUMBERS: AtomicU64 = AtomicU64::new(1);
    NUMBERS.fetch_add(1, Ordering::Relaxed)
}

/// Begins a range that any thread may end.
pub fn start(number: u64, name: &[u8], domain: Domain, payload: Payload) {
    write(name, |time| JournalEntry::RangeBegin { time, domain, number: Some(number), payload });
}

/// Ends the range that [`start`] began with this number.
pub fn end(number: u64, domain: Domain, payload: Payload) {
    write(&[], |time| JournalEntry::RangeEnd { time, domain, number: Some(number), payload });
}

#[inline]
pub fn mark(name: &[u8], domain: Domain, payload: Payload) {
    write(name, |time| JournalEntry::Mark { time, domain, payload });
}

#[inline]
pub fn counter(name: &[u8], value: f64) {
    write(name, |time| JournalEntry::Counter { time, value });
}

#[inline]
fn write(name: &[u8], entry: impl FnOnce(u64) -> JournalEntry) {
    if let Some(intake) = intake::recording() {
        intake.write(name, entry(clock::now()));
    }
}
