//! Stretches of time that do not overlap, each with what it is due to.

use crate::trace::activity::Interval;

pub struct Cover<T>(Vec<(Interval, T)>);

impl<T: Copy> Cover<T> {
    /// From stretches in order of start. Where they overlap, the earlier one keeps the time.
    pub fn new(stretches: impl IntoIterator<Item = (Interval, T)>) -> Self {
        let mut until = 0;
        let disjoint = stretches.into_iter().filter_map(|(time, owner)| {
            let rest = Interval::new(time.start.max(until), time.end);
            until = until.max(time.end);
            (rest.start < rest.end).then_some((rest, owner))
        });
        Self(disjoint.collect())
    }

    pub fn stretches(&self) -> &[(Interval, T)] {
        &self.0
    }

    /// Calls `visit` with each part of `time`, and with its owner if it is covered.
    #[inline]
    pub fn split(&self, time: Interval, mut visit: impl FnMut(Interval, Option<T>)) {
        let first = self.0.partition_point(|(stretch, _)| stretch.end <= time.start);
        let mut start = time.start;
        for &(stretch, owner) in self.0[first..].iter().take_while(|it| it.0.start < time.end) {
            let covered = stretch.intersection(time);
            if start < covered.start {
                visit(Interval::new(start, covered.start), None);
            }
            if covered.duration() > 0 {
                visit(covered, Some(owner));
            }
            start = covered.end;
        }
        if start < time.end {
            visit(Interval::new(start, time.end), None);
        }
    }
}
