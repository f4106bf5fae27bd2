//! The clock that a sole client gives to CUPTI.
//!
//! A clock cannot be unregistered, so any later tool that brings no clock of its own gets ours too.
//! Such a tool expects CUPTI's default, which is the wall clock. Switching to the wall clock when
//! the tool arrives is too late: JAX's profiler then drops all its GPU events. So this clock is the
//! trace's clock plus a fixed lead, which is how far ahead the wall clock was at the first session.
//! It reads like the wall clock, but never jumps.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::cupti::{Cupti, CuptiError};
use crate::os::clock;
use crate::trace::activity::Nanos;

/// The lead is rounded to this unit, since two clocks cannot be compared more exactly.
const MICROSECOND: Nanos = 1_000;

static LEAD: AtomicU64 = AtomicU64::new(0);
static HAS_BEEN_READ: AtomicBool = AtomicBool::new(false);

/// Returns how far this clock is ahead of the trace's.
pub fn lead() -> Nanos {
    LEAD.load(Relaxed)
}

/// Gives CUPTI this clock, unless CUPTI is already using it.
pub fn register(cupti: &Cupti) -> Result<(), CuptiError> {
    if lead() == 0 {
        LEAD.store(clock::wall_lead() / MICROSECOND * MICROSECOND, Relaxed);
    }
    // Registering the clock twice has been seen to put records in another clock. But some versions
    // forget it when they are finalized, so we ask CUPTI and do not rely on a flag of ours.
    if is_in_use(cupti) { Ok(()) } else { cupti.register_clock(now) }
}

/// Returns whether CUPTI stamps its records with this clock. It asks CUPTI for the time, and sees
/// whether that calls [`now`].
pub fn is_in_use(cupti: &Cupti) -> bool {
    HAS_BEEN_READ.store(false, Relaxed);
    cupti.timestamp().is_ok() && HAS_BEEN_READ.load(Relaxed)
}

extern "C" fn now() -> u64 {
    // A plain store would bounce the cache line between launching threads.
    if !HAS_BEEN_READ.load(Relaxed) {
        HAS_BEEN_READ.store(true, Relaxed);
    }
    clock::now() + lead()
}
