//! Chooses the size of buffer that a launching thread needs.
//!
//! Each full buffer wakes CUPTI's own thread, which gets in the way of the launch that filled it.
//! So a thread that fills a small buffer between two flushes is given large ones.

use std::cell::Cell;

use crate::trace::activity::{MILLISECOND, Nanos, SECOND};
use crate::tracer::backend::pool::BufferSize;

/// The worker's flushes are 100 ms apart, so a buffer that lasted for less than this was filled.
const QUICK_SUCCESSION: Nanos = 50 * MILLISECOND;
/// A thread tries a small buffer again after this long. A large one lasts from one flush to the
/// next whether the thread is busy or not, so it cannot show that the thread has slowed down.
const LARGE_FOR: Nanos = SECOND;

thread_local! {
    static LAST_REQUEST: Cell<Nanos> = const { Cell::new(0) };
    static LARGE_UNTIL: Cell<Nanos> = const { Cell::new(0) };
}

/// Notes that the calling thread is asking for a buffer, and returns the size that suits it.
pub fn for_this_thread(now: Nanos) -> BufferSize {
    if now - LAST_REQUEST.replace(now) < QUICK_SUCCESSION {
        LARGE_UNTIL.set(now + LARGE_FOR);
    }
    if now < LARGE_UNTIL.get() { BufferSize::Large } else { BufferSize::Small }
}

#[cfg(test)]
mod tests {
    use super::*;
    use BufferSize::{Large, Small};

    fn sizes_at<const N: usize>(millis: [Nanos; N]) -> [BufferSize; N] {
        millis.map(|millis| for_this_thread(SECOND + millis * MILLISECOND))
    }

    #[test]
    fn a_thread_that_asks_only_after_flushes_gets_small_buffers() {
        assert_eq!(sizes_at([0, 100, 200, 900]), [Small; 4]);
    }

    #[test]
    fn a_thread_that_fills_a_buffer_gets_large_ones_for_a_second() {
        let sizes = sizes_at([0, 30, 100, 1000, 1100, 1130]);
        assert_eq!(sizes, [Small, Large, Large, Large, Small, Large]);
    }
}
