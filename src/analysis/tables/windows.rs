//! The intervals in which something was being recorded.
//!
//! `torch.profiler.schedule` records a process in short windows with long pauses between them.
//! Nothing is known about the pauses, so they are neither idle time nor part of any step.

use crate::trace::activity::{Interval, Nanos};

/// Recorded intervals that do not overlap, in order of time.
#[derive(Clone, Default)]
pub struct Windows(Vec<Interval>);

impl Windows {
    /// Takes intervals in any order, and joins those that overlap.
    pub fn new(intervals: impl IntoIterator<Item = Interval>) -> Self {
        let mut windows = Vec::from_iter(intervals);
        windows.sort();
        windows.dedup_by(|later, earlier| {
            let overlaps = later.start <= earlier.end;
            if overlaps {
                *earlier = earlier.union(*later);
            }
            overlaps
        });
        Self(windows)
    }

    pub fn intervals(&self) -> &[Interval] {
        &self.0
    }

    pub fn has_pauses(&self) -> bool {
        self.0.len() > 1
    }

    /// Returns the index of the window that holds `time`. A pause counts with the window before it.
    #[inline]
    pub fn index_at(&self, time: Nanos) -> usize {
        self.0.partition_point(|window| window.start <= time).saturating_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recordings_that_overlap_are_one_window() {
        let recordings = [(50, 60), (0, 10), (5, 20), (6, 7)];
        let windows = Windows::new(recordings.map(|(start, end)| Interval::new(start, end)));
        assert_eq!(windows.intervals(), [Interval::new(0, 20), Interval::new(50, 60)]);
        assert_eq!([0, 20, 49, 50, 99].map(|time| windows.index_at(time)), [0, 0, 0, 1, 1]);
    }
}
