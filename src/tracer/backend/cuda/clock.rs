//! The clock that a sole client gives to CUPTI.
//!
//! It cannot be unregistered, so any later tool that brings no clock of its own gets it too. Such a
//! tool expects CUPTI's default, which is the wall clock. Switching to that when the tool arrives
//! is too late: JAX's profiler then drops all its GPU events. So this clock is the trace's, plus the
//! lead that the wall clock had at first. It reads like the wall clock, and it never steps.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::cupti::{Cupti, Error};
use crate::os::clock;
use crate::trace::activity::Nanos;

/// Reading two clocks against each other is no more exact than this.
const MICROSECOND: Nanos = 1_000;

static LEAD: AtomicU64 = AtomicU64::new(0);
static HAS_BEEN_READ: AtomicBool = AtomicBool::new(false);

/// How far this clock is ahead of the trace's.
pub fn lead() -> Nanos {
    LEAD.load(Relaxed)
}

pub fn register(cupti: &Cupti) -> Result<(), Error> {
    if lead() == 0 {
        LEAD.store(clock::wall_lead() / MICROSECOND * MICROSECOND, Relaxed);
    }
    // Registering twice has put records in another clock. Some versions forget it at finalize.
    if is_in_use(cupti) { Ok(()) } else { cupti.register_clock(now) }
}

/// Whether CUPTI stamps its records with this clock.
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
