//! The trace's clock.

use rustix::time::{ClockId, clock_gettime};

use crate::trace::activity::{Nanos, SECOND};

/// `CLOCK_BOOTTIME`: it never steps, and it counts through a suspend.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Boottime)
}

/// Nanoseconds since 1970.
pub fn wall() -> Nanos {
    read(ClockId::Realtime)
}

/// How far [`wall`] is ahead of [`now`]. That changes only when the wall clock is set.
pub fn wall_lead() -> Nanos {
    // The quickest of a few readings is one that was not interrupted.
    let readings = [(); 3].map(|()| (now(), wall(), now()));
    let quickest = readings.into_iter().min_by_key(|(before, _, after)| after - before);
    quickest.map_or(0, |(before, wall, after)| wall.saturating_sub(before.midpoint(after)))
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
