//! Reads the clock that all times in a trace use, and relates it to the wall clock.

use rustix::time::{ClockId, clock_gettime};

use crate::trace::activity::{Nanos, SECOND};

/// Returns the time in the trace's clock, `CLOCK_BOOTTIME`. That clock never jumps, and it keeps
/// counting while the machine is suspended.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Boottime)
}

/// Returns the wall clock's time, in nanoseconds since 1970.
pub fn wall() -> Nanos {
    read(ClockId::Realtime)
}

/// Returns how far [`wall`] is ahead of [`now`]. That changes only when the wall clock is set.
pub fn wall_lead() -> Nanos {
    // Use the quickest of a few readings, since it is the least likely to have been interrupted.
    let readings = [(); 3].map(|()| (now(), wall(), now()));
    let quickest = readings.into_iter().min_by_key(|(before, _, after)| after - before);
    quickest.map_or(0, |(before, wall, after)| wall.saturating_sub(before.midpoint(after)))
}

/// Returns how long the machine has been suspended, which is how far [`now`] is ahead of
/// `CLOCK_MONOTONIC`.
pub fn time_suspended() -> Nanos {
    now().saturating_sub(read(ClockId::Monotonic))
}

/// Returns [`now`]. Vendors' libraries are given this function to stamp their records with.
pub extern "C" fn now_for_vendor() -> u64 {
    now()
}

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}
