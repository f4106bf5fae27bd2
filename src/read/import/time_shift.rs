//! Moves a file's own times, which may be negative, to the clock of the trace.

use crate::trace::activity::Nanos;

/// The nanoseconds that are added to each time in a file.
#[derive(Clone, Copy, Default)]
pub struct TimeShift(pub i64);

impl TimeShift {
    /// Returns the shift by `wanted`, or by more if `first_time` would otherwise be negative.
    /// Perfetto has no negative times.
    pub fn keeping_positive(wanted: i64, first_time: i64) -> Self {
        Self(wanted.max(first_time.saturating_neg()))
    }

    /// Returns the shifted time, or 0 if that would be negative.
    #[inline]
    pub fn apply(self, time: i64) -> Nanos {
        time.saturating_add(self.0).max(0).cast_unsigned()
    }
}
