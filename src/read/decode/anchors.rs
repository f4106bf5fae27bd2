//! Remembers where the consumer put recent work, for the arrows that start there.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::trace::activity::{Nanos, SECOND};
use crate::trace::correlate::{Anchor, LONG_FINISHED};

/// This many of the latest entries are searched first. Most waits are for the very last work, and a
/// search this short needs no index.
const SEARCHED_FIRST: usize = 64;
/// An anchor is kept for as long as an arrow may start at it, and a second more, since work may be
/// stamped up to a second before its launch.
const KEPT_FOR: Nanos = LONG_FINISHED + SECOND;

/// The anchors of recent work. A key is the work's id in the `gpu` layout, and a hash of its track
/// and start in the `track-event` layout.
#[derive(Default)]
pub struct Anchors {
    recent: VecDeque<(u64, Anchor)>,
    /// How many entries have left the front of `recent`.
    forgotten: usize,
    /// The position of each key among the first `indexed` entries ever pushed. This is filled only
    /// when the short search fails.
    index: FxHashMap<u64, usize>,
    indexed: usize,
}

impl Anchors {
    #[inline]
    pub fn push(&mut self, key: u64, anchor: Anchor) {
        self.recent.push_back((key, anchor));
    }

    /// Forgets the work that ended too long before `now` for an arrow to start at it.
    #[inline]
    pub fn forget_before(&mut self, now: Nanos) {
        while let Some(&(key, anchor)) = self.recent.front()
            && now.saturating_sub(anchor.time.end) > KEPT_FOR
        {
            if self.forgotten < self.indexed && self.index.get(&key) == Some(&self.forgotten) {
                self.index.remove(&key);
            }
            self.recent.pop_front();
            self.forgotten += 1;
        }
    }

    pub fn get(&mut self, key: u64) -> Option<Anchor> {
        let mut latest = self.recent.iter().rev().take(SEARCHED_FIRST);
        if let Some(&(_, anchor)) = latest.find(|entry| entry.0 == key) {
            return Some(anchor);
        }
        let first = self.indexed.max(self.forgotten);
        let unindexed = self.recent.range(first - self.forgotten..);
        self.index.extend(unindexed.map(|entry| entry.0).zip(first..));
        self.indexed = self.forgotten + self.recent.len();
        Some(self.recent[self.index.get(&key)? - self.forgotten].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::Interval;

    #[test]
    fn work_is_found_however_much_came_since_until_no_arrow_can_reach_it() {
        let at =
            |id| Anchor { id, track: 0, time: Interval::new(id * SECOND / 100, id * SECOND / 100) };
        let mut anchors = Anchors::default();
        for id in 0..2000 {
            anchors.forget_before(at(id).time.start);
            anchors.push(id, at(id));
            if id % 7 == 0 && id >= 700 {
                assert_eq!(
                    [anchors.get(id - 500), anchors.get(id - 700)],
                    [Some(at(id - 500)), None]
                );
            }
        }
        assert!(anchors.index.len() <= 601);
    }
}
