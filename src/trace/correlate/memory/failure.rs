//! Emits the parts of a failed allocation that need no table of live blocks.

use crate::trace::activity::memory::{
    Failure, MemoryChange, MemoryCounter, MemoryEvent, MemoryProfile, Moment, OUT_OF_MEMORY,
    REQUESTED_BYTES,
};
use crate::trace::activity::{Arg, Place, Stack, category};
use crate::trace::correlate::item::{Item, Timeline};

/// Emits all that the failing thread knows of `event`.
pub fn emit_failure_without_holders(event: &MemoryEvent, out: &mut impl Timeline) {
    let MemoryEvent { time, thread, ref stack, ref change } = *event;
    let MemoryChange::Failed { device, failure, totals } = *change else { return };
    if let Some(totals) = totals {
        for (counter, bytes) in [
            (MemoryCounter::PyTorchAllocated, totals.allocated),
            (MemoryCounter::PyTorchReserved, totals.reserved),
        ] {
            out.emit(Item::Memory { time, device, counter, bytes: bytes.cast_signed() });
        }
    }
    mark_failure(event, failure, stack.as_ref(), out);
    out.emit(Item::MemoryProfile(&MemoryProfile {
        time,
        device,
        thread,
        moment: Moment::Failure(failure, stack.clone()),
        cache: totals,
        holders: Vec::new(),
        rest_bytes: None,
        is_uncertain: true,
        lacks_holders: true,
    }));
}

/// Emits the instant that shows a failure on the timeline.
pub(super) fn mark_failure(
    event: &MemoryEvent,
    failure: Failure,
    stack: Option<&Stack>,
    out: &mut impl Timeline,
) {
    let Some(thread) = event.thread else { return };
    let sizes = [(REQUESTED_BYTES, failure.requested_bytes), ("free_bytes", failure.free_bytes)];
    let mut args =
        Vec::from_iter(sizes.into_iter().filter_map(|(name, bytes)| Some(Arg::new(name, bytes?))));
    if let Some(frame) = stack.map(|stack| stack.user_frame()).filter(|frame| frame.line > 0) {
        args.push(Arg::new("source", &*format!("{}:{}", frame.file, frame.line)));
    }
    out.emit(Item::Mark {
        place: &Place::Thread(thread),
        time: event.time,
        name: OUT_OF_MEMORY,
        category: Some(category::OUT_OF_MEMORY),
        args: &args.into(),
    });
}
