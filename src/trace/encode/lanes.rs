//! Spreads a track's slices over lanes, because an END closes the innermost
//! open slice: two that overlap partly on one track would swap their ends.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::trace::activity::{Interval, Nanos};

/// This limit keeps the search short when a broken source reports thousands of slices at one time.
const MAX_LANES: usize = 1024;
/// Perfetto discards slices nested deeper than 512.
const MAX_DEPTH: usize = 500;
/// A lane remembers this many slices, so a slice may come this far out of order and still find its
/// gap.
const REMEMBERED: usize = 16;

/// Whether a slice that lies inside another may share its lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nesting {
    /// A slice inside another is its child, as on a thread.
    Allowed,
    /// Slices are independent, as kernels are.
    Never,
}

/// The lanes of one track. A track uses only one of the two kinds.
#[derive(Default)]
pub struct Lanes {
    nested: SmallVec<[NestedLane; 1]>,
    flat: SmallVec<[FlatLane; 1]>,
}

impl Lanes {
    /// Puts a slice over `time` in the lowest lane that can hold it, and returns that lane.
    #[inline]
    pub fn place(&mut self, time: Interval, nesting: Nesting) -> u32 {
        match nesting {
            Nesting::Allowed => lowest(&mut self.nested, |lane| lane.take(time)),
            Nesting::Never => lowest(&mut self.flat, |lane| lane.take(time)),
        }
    }
}

#[inline]
fn lowest<L: Default>(lanes: &mut SmallVec<[L; 1]>, take: impl Fn(&mut L) -> bool) -> u32 {
    let index = lanes.iter_mut().position(&take).unwrap_or_else(|| {
        let mut lane = L::default();
        take(&mut lane);
        lanes.truncate(MAX_LANES - 1);
        lanes.push(lane);
        lanes.len() - 1
    });
    index as u32
}

/// A lane in which slices may nest.
#[derive(Default)]
struct NestedLane {
    last_start: Nanos,
    /// The ends of the slices that are open at `last_start`, outermost first.
    ends: SmallVec<[Nanos; 2]>,
}

impl NestedLane {
    fn take(&mut self, time: Interval) -> bool {
        let open = self.ends.iter().rposition(|&end| end > time.start).map_or(0, |top| top + 1);
        let fits = self.ends[..open].last().is_none_or(|&end| time.end <= end && open < MAX_DEPTH);
        if !fits || time.start < self.last_start {
            return false;
        }
        self.last_start = time.start;
        self.ends.truncate(open);
        self.ends.push(time.end);
        true
    }
}

/// A lane in which slices may not overlap at all. It accepts slices out of order, because work is
/// written in the order of its launches, and runs in another order if two threads feed one stream.
#[derive(Default)]
struct FlatLane {
    /// The latest slices, in order of time.
    slices: VecDeque<Interval>,
}

impl FlatLane {
    #[inline]
    fn take(&mut self, time: Interval) -> bool {
        let is_latest =
            self.slices.back().is_none_or(|last| last.start.max(last.end) <= time.start);
        if is_latest {
            self.slices.push_back(time);
        } else if !self.fill_gap(time) {
            return false;
        }
        if self.slices.len() > REMEMBERED {
            self.slices.pop_front();
        }
        true
    }

    fn fill_gap(&mut self, time: Interval) -> bool {
        let slices = &mut self.slices;
        let previous = slices.iter().rposition(|slice| slice.start <= time.start);
        let index = previous.map_or(0, |previous| previous + 1);
        let is_free_before = match previous {
            Some(previous) => slices[previous].end <= time.start,
            None => slices.len() < REMEMBERED,
        };
        // The gap must end after the slice does. At equal times, Perfetto would read the next
        // slice's BEGIN before this END.
        let is_free_after = slices.get(index).is_none_or(|next| time.end < next.start);
        if !is_free_before || !is_free_after {
            return false;
        }
        slices.insert(index, time);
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
        assert_eq!(lanes(&slices, Nesting::Never), [0, 1, 0, 2, 1]);
    }

    #[test]
    fn work_that_ran_late_leaves_the_lane_free_until_then() {
        let mut slices = vec![(1000, 1010)];
        slices.extend((0..100).map(|index| (index * 10, index * 10 + 5)));
        assert_eq!(lanes(&slices, Nesting::Never), [0; 101]);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn slices_in_any_order_never_overlap_in_a_lane(
            slices in proptest::collection::vec((0..400_u64, 0..12_u64), 0..120)
        ) {
            let slices = Vec::from_iter(slices.iter().map(|&(start, length)| (start, start + length)));
            let mut placed = Vec::from_iter(lanes(&slices, Nesting::Never).into_iter().zip(slices));
            // This sorts as Perfetto does: slices that start together stay in the order of writing.
            placed.sort_by_key(|&(lane, (start, _))| (lane, start));
            for pair in placed.windows(2).filter(|pair| pair[0].0 == pair[1].0) {
                proptest::prop_assert!(pair[0].1.1 <= pair[1].1.0, "{pair:?}");
            }
        }
    }
}
