//! Measures how long a GPU was busy, in the same way for the summary of `record` and for `report`.

use super::{Interval, Nanos};

/// The union of intervals that are added in order of their start.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    /// The time during which at least one of the intervals ran.
    pub length: Nanos,
    /// The latest end of any interval so far.
    until: Option<Nanos>,
}

impl Coverage {
    /// Returns an empty union whose first gap starts at `time`, and not after the first interval.
    pub fn since(time: Option<Nanos>) -> Self {
        Self { length: 0, until: time }
    }

    /// Adds an interval, and returns the gap before it if there is one.
    #[inline]
    pub fn add(&mut self, time: Interval) -> Option<Interval> {
        let until = self.until.unwrap_or(time.start);
        self.length += time.end.saturating_sub(time.start.max(until));
        self.until = Some(until.max(time.end));
        if until < time.start { Some(Interval::new(until, time.start)) } else { None }
    }
}
