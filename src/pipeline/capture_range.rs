//! Lets through only what happens while a range of one name is open on some thread.

use crate::activity::{Interval, Name, Nanos};
use crate::correlate::Item;

pub struct CaptureRange {
    name: Name,
    open: u32,
    latest: Option<Interval>,
}

impl CaptureRange {
    pub fn new(name: Name) -> Self {
        Self { name, open: 0, latest: None }
    }

    pub fn admits(&mut self, item: &Item<'_>) -> bool {
        match *item {
            Item::RangeBegin { track, name, time, .. }
                if track.over.is_none() && *name == *self.name =>
            {
                self.open += 1;
                self.latest = Some(Interval::new(time, Nanos::MAX));
            }
            Item::RangeEnd { track, name, time } => {
                if track.over.is_none() && *name == *self.name {
                    self.open = self.open.saturating_sub(1);
                    self.latest = self.latest.map(|latest| Interval::new(latest.start, time));
                }
                return true;
            }
            // Work with no launch is drawn late, when `open` no longer describes its time.
            Item::Work(work, ref links) if !links.with_launch => {
                return self
                    .latest
                    .is_some_and(|open| (open.start..open.end).contains(&work.time.start));
            }
            _ => {}
        }
        self.open > 0
    }
}
