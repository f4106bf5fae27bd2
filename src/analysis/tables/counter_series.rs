//! The samples of one counter of one GPU.

use crate::trace::activity::{Interval, Nanos};

/// Times and values, in order of time. Each value holds until the next sample.
#[derive(Default)]
pub struct CounterSeries<T = f64>(pub Vec<(Nanos, T)>);

impl<T: Copy> CounterSeries<T> {
    /// Returns `None` before the first sample.
    pub fn value_at(&self, time: Nanos) -> Option<T> {
        let taken = self.0.partition_point(|&(sampled_at, _)| sampled_at <= time);
        Some(self.0[taken.checked_sub(1)?].1)
    }
}

impl CounterSeries {
    /// Returns each value with the interval for which it held. The last value is taken to hold for
    /// as long as the one before it did.
    pub fn intervals(&self) -> impl Iterator<Item = (Interval, f64)> {
        let last = self.0.last_chunk().map(|&[(before, _), (time, value)]| {
            (Interval::new(time, time.saturating_add(time - before)), value)
        });
        let pairs = self.0.windows(2);
        pairs.map(|pair| (Interval::new(pair[0].0, pair[1].0), pair[0].1)).chain(last)
    }
}
