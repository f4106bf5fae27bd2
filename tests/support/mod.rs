//! What the allocation test and the benchmarks share: real records, and a counting allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use gpufetto::internal::activity::{
    Activity, Call, HostEvent, Interval, Nanos, Process, SECOND, Slice, Work,
};
use gpufetto::internal::correlate::Horizon;

pub const CAPTURE: &[u8] = include_bytes!("../../src/bin/gpufetto/demo/h200.capture");
/// Lets the correlator hold nothing back.
pub const ALL_ARRIVED: Horizon = Horizon { now: Nanos::MAX / 2, delivered: Some(Nanos::MAX) };

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// How many the calling thread has made.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only passes calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(allocations() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn process() -> Process {
    Process { pid: 1, name: "bench".to_owned(), ..Process::default() }
}

/// The capture's records, later each time, so that they do not pile up on one moment.
pub fn next_round(records: &mut [Activity]) -> impl Iterator<Item = Activity> {
    records.iter_mut().map(|record| {
        if let Activity::Work(Work { time, .. })
        | Activity::Host(HostEvent::Call(Call { time, .. }))
        | Activity::Host(HostEvent::Slice(Slice { time, .. })) = record
        {
            *time = Interval::new(time.start + SECOND, time.end + SECOND);
        }
        record.clone()
    })
}
