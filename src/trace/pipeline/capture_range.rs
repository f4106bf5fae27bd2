//! Lets through only what happens while a range of one name is open on some thread.

use std::collections::VecDeque;

use crate::trace::activity::{Interval, Name, Nanos, function_stem};
use crate::trace::correlate::{Item, RangeTrack};

/// A range of this name also lasts from `cudaProfilerStart` to `cudaProfilerStop`.
pub const PROFILER_API: &str = "cudaProfilerApi";
/// This many openings are remembered, which covers the seconds by which work may be emitted after
/// the host's events.
const MAX_STRETCHES: usize = 16 << 10;

/// Follows the range that the user has asked to capture, and decides which items lie inside it.
pub struct CaptureRange {
    name: Name,
    /// How many ranges of that name are open, on all threads together.
    open: u32,
    /// Whether `cudaProfilerStart` is in force. Unlike ranges, the profiler's calls do not nest.
    is_started: bool,
    /// The latest times during which the range was open. They are needed because work with no
    /// launch, and a periodic sample, can come after the host events of its time.
    stretches: VecDeque<Interval>,
}

impl CaptureRange {
    pub fn new(name: Name) -> Self {
        Self { name, open: 0, is_started: false, stretches: VecDeque::new() }
    }

    /// Follows `item`, and returns whether it belongs in the trace.
    pub fn admits(&mut self, item: &Item<'_>) -> bool {
        let was_open = self.is_open();
        self.follow(item);
        match (was_open, self.is_open(), self.stretches.back_mut()) {
            (false, true, _) => {
                self.stretches.drain(..self.stretches.len().saturating_sub(MAX_STRETCHES));
                self.stretches.push_back(Interval::new(item.time().start, Nanos::MAX));
            }
            (true, false, Some(latest)) => latest.end = item.time().end,
            _ => {}
        }
        match item {
            Item::RangeEnd { .. } => true,
            Item::Work(work, links) if !links.with_launch => self.was_open_at(work.time.start),
            _ if item.is_periodic_sample() => self.was_open_at(item.time().start),
            _ => was_open || self.is_open(),
        }
    }

    fn was_open_at(&self, time: Nanos) -> bool {
        let first_not_over = self.stretches.partition_point(|stretch| stretch.end <= time);
        self.stretches.get(first_not_over).is_some_and(|stretch| stretch.start <= time)
    }

    pub fn is_open(&self) -> bool {
        self.open > 0 || self.is_started
    }

    fn follow(&mut self, item: &Item<'_>) {
        let is_ours = |track: &RangeTrack, name: &str| track.over.is_none() && *name == *self.name;
        match *item {
            Item::RangeBegin { track, name, .. } if is_ours(track, name) => self.open += 1,
            Item::RangeEnd { track, name, .. } if is_ours(track, name) => {
                self.open = self.open.saturating_sub(1);
            }
            Item::Call(call, _) if *self.name == *PROFILER_API => match function_stem(&call.name) {
                "ProfilerStart" => self.is_started = true,
                "ProfilerStop" => self.is_started = false,
                _ => {}
            },
            _ => {}
        }
    }
}
