//! Notices when an allocator has to give memory back before it can meet a request.
//!
//! PyTorch makes the same calls for `empty_cache`. What tells the two apart is whether the calls
//! and the block that follows them have the same native stack outside the allocator.

use std::cell::Cell;
use std::ptr;

use crate::os::clock;
use crate::trace::activity::memory::is_pytorchs_allocator;
use crate::trace::activity::{Callsite, Interval, Nanos, SECOND};
use crate::tracer::annotate;
use crate::tracer::intake::{Intake, JournalEntry};

/// A program that takes longer than this to ask again has done more than empty a cache.
const LONGEST_DIRECT_RETRY: Nanos = SECOND;

/// What a thread has done so far that may turn out to be a retry.
#[derive(Clone, Copy)]
enum Attempt {
    None,
    /// PyTorch's allocator has failed to get a segment, or has freed one, in this request.
    PyTorch {
        request: usize,
        start: Nanos,
    },
    /// Some other code has failed to get this many bytes from the driver.
    Direct {
        bytes: u64,
        start: Nanos,
        has_freed: bool,
    },
}

thread_local! {
    static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::None) };
}

/// Returns a number that identifies the call into PyTorch's allocator that `native` runs through,
/// or `None` if there is no such call. A thread's equal stacks have one address.
pub fn request_of(native: &Callsite) -> Option<usize> {
    let is_in_allocator = |site: &&Callsite| {
        site.address.as_ref().is_some_and(|code| is_pytorchs_allocator(code.module.file_name()))
    };
    let outermost = native.callsites().filter(is_in_allocator).last()?;
    Some(outermost.caller.as_deref().map_or(0, |caller| ptr::from_ref(caller).addr()))
}

/// Notes that PyTorch's allocator began a call at `start` that failed, or that frees a segment.
pub fn on_room_needed(request: usize, start: Nanos) {
    if !matches!(ATTEMPT.get(), Attempt::PyTorch { request: known, .. } if known == request) {
        ATTEMPT.set(Attempt::PyTorch { request, start });
    }
}

/// Notes that PyTorch's allocator has handed out a block at `time`.
#[inline]
pub fn on_block(bytes: u64, time: Nanos, intake: &'static Intake) {
    if let Attempt::PyTorch { request, start } = ATTEMPT.get() {
        end_attempt(request, Interval::new(start, time), bytes, intake);
    }
}

#[cold]
fn end_attempt(request: usize, time: Interval, bytes: u64, intake: &'static Intake) {
    give_up();
    if annotate::native_stack().as_deref().and_then(request_of) == Some(request) {
        intake.write(&[], JournalEntry::Retry { time, bytes });
    }
}

pub fn give_up() {
    ATTEMPT.set(Attempt::None);
}

pub fn on_direct_failure(bytes: Option<u64>, start: Nanos) {
    match (ATTEMPT.get(), bytes) {
        (Attempt::Direct { bytes: known, start: first, .. }, Some(bytes))
            if known == bytes && start - first < LONGEST_DIRECT_RETRY => {}
        (_, Some(bytes)) => ATTEMPT.set(Attempt::Direct { bytes, start, has_freed: false }),
        (_, None) => give_up(),
    }
}

pub fn on_direct_free() {
    if let Attempt::Direct { bytes, start, .. } = ATTEMPT.get() {
        ATTEMPT.set(Attempt::Direct { bytes, start, has_freed: true });
    }
}

pub fn on_direct_success(bytes: u64, intake: &'static Intake) {
    let Attempt::Direct { bytes: wanted, start, has_freed } = ATTEMPT.get() else { return };
    give_up();
    let time = Interval::new(start, clock::now());
    if has_freed && wanted == bytes && time.duration() < LONGEST_DIRECT_RETRY {
        intake.write(&[], JournalEntry::Retry { time, bytes });
    }
}
