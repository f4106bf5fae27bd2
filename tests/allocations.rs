//! Once warm, a record costs no allocation on its way from a vendor's buffer to a sink, and
//! neither does a native stack. Only a profile of memory does, which sums up many records.
#![cfg(feature = "cli")]
#![allow(unsafe_code)]

mod support;

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;

use gpufetto::command_line::model::{Activity, HostEvent, Layout};
use gpufetto::command_line::vendors::SavedRecords;
use gpufetto::test_support::records::{Api, CacheTotals, DeviceId, MemoryChange, MemoryEvent};
use gpufetto::test_support::sessions::{Loader, OwnFrames, native_stack};
use gpufetto::test_support::sinks::{Full, Medium, Sink};
use gpufetto::test_support::stages::{Horizon, Pipeline, Style};
use support::{ALL_ARRIVED, CAPTURE, next_round, process};

/// Enough for a ring buffer's state to start over many times.
const BYTES: usize = 4 << 20;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// How many the calling thread has made.
fn allocations() -> u64 {
    ALLOCATIONS.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it only passes calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(allocations() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

struct Discard {
    medium: Medium,
    bytes: usize,
}

impl Sink for Discard {
    fn medium(&self) -> Medium {
        self.medium
    }

    fn write(&mut self, packets: &[u8], _: u64) -> Result<(), Full> {
        self.bytes += packets.len();
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}

fn allocations_when_warm(mut work: impl FnMut()) -> u64 {
    work();
    let before = allocations();
    work();
    allocations() - before
}

#[test]
fn decoding_allocates_nothing() {
    let mut capture = SavedRecords::parse(CAPTURE).unwrap();
    let mut records = Vec::new();
    let mut decode = || {
        records.clear();
        capture.decode(&mut records).unwrap();
    };
    decode();
    assert_eq!(allocations_when_warm(decode), 0);
    assert!(records.len() > 100);
}

#[test]
fn correlating_and_encoding_allocate_nothing() {
    let mut decoded = Vec::new();
    SavedRecords::parse(CAPTURE).unwrap().decode(&mut decoded).unwrap();
    let (facts, mut records): (Vec<_>, Vec<_>) =
        decoded.into_iter().partition(|record| matches!(record, Activity::Fact(_)));
    for layout in [Layout::Gpu, Layout::TrackEvent] {
        for medium in [Medium::File, Medium::Ring] {
            let style = Style { layout, ..Style::default() };
            let mut pipeline = Pipeline::new(Discard { medium, bytes: 0 }, style, process());
            pipeline.omit_memory_profiles();
            facts.iter().for_each(|fact| pipeline.push(fact.clone()));
            let made = allocations_when_warm(|| {
                pipeline.sink().bytes = 0;
                while pipeline.sink().bytes < BYTES {
                    next_round(&mut records).for_each(|record| pipeline.push(record));
                    pipeline.advance(ALL_ARRIVED);
                }
            });
            assert_eq!(made, 0, "in {layout:?}, to a {medium:?}");
        }
    }
}

#[test]
fn pytorchs_blocks_allocate_only_for_their_profiles() {
    const BLOCKS: u64 = 500_000;
    let sink = Discard { medium: Medium::File, bytes: 0 };
    let mut pipeline = Pipeline::new(sink, Style::default(), process());
    let (device, mut time) = (DeviceId { api: Api::Cuda, ordinal: 0 }, 0);
    let made = allocations_when_warm(|| {
        for address in 1..=BLOCKS {
            for (bytes, allocated) in [(512, 512), (-512, 0)] {
                time += 100;
                let totals = CacheTotals { allocated, reserved: 1 << 20 };
                let change = MemoryChange::Cached { device, address, bytes, totals };
                let event = MemoryEvent { time, thread: None, stack: None, change };
                pipeline.push(Activity::Host(HostEvent::Memory(event)));
            }
            pipeline.advance(Horizon::new(time, Some(time)));
        }
    });
    assert!(pipeline.sink().bytes > 0 && made < BLOCKS / 1000, "{made}");
}

#[test]
fn a_known_native_stack_allocates_nothing() {
    let loader = Loader::find();
    let mut counts = Vec::with_capacity(3);
    // The compiler must not unroll the loop, which would give each round a stack of its own.
    for _ in 0..std::hint::black_box(3) {
        let before = allocations();
        assert!(native_stack(&loader, OwnFrames::Below(0)).unwrap().depth > 3);
        counts.push(allocations() - before);
    }
    assert!(counts[0] > 0 && counts[1..] == [0, 0], "{counts:?}");
}
