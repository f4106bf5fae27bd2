//! The trace's clock.

use rustix::time::{ClockId, clock_gettime};

use crate::activity::{Nanos, SECOND};

/// `CLOCK_BOOTTIME`: it never steps, and it counts through a suspend.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Boottime)
}

/// Nanoseconds since 1970.
pub fn wall() -> Nanos {
    read(ClockId::Realtime)
}

/// [`now`], for vendor libraries that take a clock to stamp their records with.
pub extern "C" fn now_for_vendor() -> u64 {
    now()
}

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}
