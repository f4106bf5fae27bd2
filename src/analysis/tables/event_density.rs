//! How a trace's events spread over time, for choosing a part that a browser can hold.

use crate::trace::activity::{Interval, Nanos};

/// The time of one event in this many is kept.
const EVENTS_PER_MILESTONE: u64 = 256;

/// Counts events, which may come in any order.
#[derive(Clone, Debug, Default)]
pub struct EventDensity {
    pub count: u64,
    milestones: Vec<Nanos>,
}

impl EventDensity {
    #[inline]
    pub fn add(&mut self, time: Nanos) {
        if self.count.is_multiple_of(EVENTS_PER_MILESTONE) {
            self.milestones.push(time);
        }
        self.count += 1;
    }

    pub fn extend(&mut self, other: &Self) {
        self.count += other.count;
        self.milestones.extend(&other.milestones);
    }

    /// Returns a time around the middle of `place` in which about `max_events` begin, or `None` if
    /// the whole trace has no more than that. It is open towards an end of the trace that it reaches.
    pub fn window_around(&self, place: Interval, max_events: u64) -> Option<Interval> {
        if self.count <= max_events {
            return None;
        }
        let mut times = self.milestones.clone();
        times.sort_unstable();
        let kept = ((max_events / EVENTS_PER_MILESTONE) as usize).clamp(2, times.len().max(2));
        let middle = times.partition_point(|&time| time < place.start.midpoint(place.end));
        let first = middle.saturating_sub(kept / 2).min(times.len().saturating_sub(kept));
        let start = if first == 0 { 0 } else { times[first] };
        Some(Interval::new(start, times.get(first + kept).copied().unwrap_or(Nanos::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_holds_the_place_and_as_many_events_as_it_may() {
        // The events pause for a long time in the middle.
        let times = (0..50_000).chain(900_000..950_000);
        let mut density = EventDensity::default();
        times.clone().rev().for_each(|time| density.add(time));
        for middle in [0, 20_000, 500_000, 949_999] {
            let place = Interval::new(middle, middle);
            let window = density.window_around(place, 10_000).unwrap();
            let held = times.clone().filter(|time| (window.start..window.end).contains(time));
            assert!(window.touches(place), "{window:?}");
            assert!((9_500..=10_500).contains(&held.count()), "{window:?}");
            assert_eq!(density.window_around(place, 100_000), None);
        }
    }
}
