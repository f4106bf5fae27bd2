//! Spreads a track's slices over lanes, because an END closes the innermost
//! open slice: two that overlap partly on one track would swap their ends.

use smallvec::SmallVec;

use crate::activity::{Interval, Nanos};

/// Keeps the search short when a broken source reports thousands at once.
const MAX_LANES: usize = 1024;
/// Perfetto discards slices nested deeper than 512.
const MAX_DEPTH: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    /// A slice inside another is its child, as on a thread.
    Allowed,
    /// Slices are independent, as kernels are.
    Never,
}

#[derive(Default)]
pub struct Lanes(SmallVec<[Lane; 1]>);

#[derive(Default)]
struct Lane {
    last_start: Nanos,
    /// The ends of the slices that are open at `last_start`, outermost first.
    ends: SmallVec<[Nanos; 2]>,
}

impl Lanes {
    /// The lowest lane that can hold a slice over `time`.
    pub fn place(&mut self, time: Interval, nesting: Nesting) -> u32 {
        let index = self.0.iter_mut().position(|lane| lane.take(time, nesting));
        let index = index.unwrap_or_else(|| {
            self.0.truncate(MAX_LANES - 1);
            self.0.push(Lane { last_start: time.start, ends: [time.end].into_iter().collect() });
            self.0.len() - 1
        });
        index as u32
    }
}

impl Lane {
    fn take(&mut self, time: Interval, nesting: Nesting) -> bool {
        let open = self.ends.iter().rposition(|&end| end > time.start).map_or(0, |top| top + 1);
        let fits = match self.ends[..open].last() {
            Some(&end) => nesting == Nesting::Allowed && time.end <= end && open < MAX_DEPTH,
            None => true,
        };
        if !fits || time.start < self.last_start {
            return false;
        }
        self.last_start = time.start;
        self.ends.truncate(open);
        self.ends.push(time.end);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lanes(slices: &[(Nanos, Nanos)], nesting: Nesting) -> Vec<u32> {
        let mut lanes = Lanes::default();
        slices.iter().map(|&(start, end)| lanes.place(Interval::new(start, end), nesting)).collect()
    }

    #[test]
    fn only_partial_overlap_leaves_a_thread() {
        let slices = [(0, 100), (10, 20), (20, 100), (90, 110), (100, 120)];
        assert_eq!(lanes(&slices, Nesting::Allowed), [0, 0, 0, 1, 0]);
    }

    #[test]
    fn kernels_never_share_a_lane_at_one_time() {
        let slices = [(0, 100), (60, 160), (150, 170), (155, 158), (5, 6)];
        assert_eq!(lanes(&slices, Nesting::Never), [0, 1, 0, 2, 3]);
    }
}
