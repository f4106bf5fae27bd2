//! A map from intervals of time to values, for asking what covered a given interval.

use crate::trace::activity::Interval;

/// Intervals that do not overlap, in order of time, each with a value.
#[derive(Clone)]
pub struct IntervalMap<T>(Vec<(Interval, T)>);

impl<T: Copy> IntervalMap<T> {
    /// Takes intervals in order of their starts. Where two overlap, the earlier one keeps the time.
    pub fn new(intervals: impl IntoIterator<Item = (Interval, T)>) -> Self {
        let mut disjoint = Vec::new();
        let mut covered_until = 0;
        for (time, value) in intervals {
            let start = time.start.max(covered_until);
            if start < time.end {
                disjoint.push((Interval::new(start, time.end), value));
                covered_until = time.end;
            }
        }
        Self(disjoint)
    }

    pub fn entries(&self) -> &[(Interval, T)] {
        &self.0
    }

    pub fn overlaps(&self, time: Interval) -> bool {
        let first = self.0.partition_point(|(interval, _)| interval.end <= time.start);
        self.0.get(first).is_some_and(|(interval, _)| interval.start < time.end)
    }

    /// Calls `visit` with each part of `time` in order, and with its value if it has one.
    #[inline]
    pub fn split(&self, time: Interval, mut visit: impl FnMut(Interval, Option<T>)) {
        let first = self.0.partition_point(|(interval, _)| interval.end <= time.start);
        let mut start = time.start;
        for &(interval, value) in &self.0[first..] {
            if interval.start >= time.end {
                break;
            }
            let covered = interval.intersection(time);
            if start < covered.start {
                visit(Interval::new(start, covered.start), None);
            }
            if covered.duration() > 0 {
                visit(covered, Some(value));
            }
            start = covered.end;
        }
        if start < time.end {
            visit(Interval::new(start, time.end), None);
        }
    }
}
