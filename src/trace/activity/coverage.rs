//! What "busy" means, for the summary of `record` and for `report` alike.

use super::{Interval, Nanos};

/// The union of intervals that are added in order of their start.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    /// For how long at least one of them ran.
    pub length: Nanos,
    until: Option<Nanos>,
}

impl Coverage {
    /// For which idle time counts from `time`, and not from the first interval.
    pub fn since(time: Option<Nanos>) -> Self {
        Self { length: 0, until: time }
    }

    /// Returns the gap before `time`, if there is one.
    #[inline]
    pub fn add(&mut self, time: Interval) -> Option<Interval> {
        let until = self.until.unwrap_or(time.start);
        self.length += time.end.saturating_sub(time.start.max(until));
        self.until = Some(until.max(time.end));
        (until < time.start).then_some(Interval::new(until, time.start))
    }
}
