//! Thins out a counter that changes too often to be written whole, and keeps its extremes.

use crate::trace::activity::{MILLISECOND, Nanos};

/// A bucket of values is closed when it has this many, or is this old.
const BUCKET_VALUES: u32 = 64;
const BUCKET_TIME: Nanos = 2 * MILLISECOND;

/// A time and a value.
type Point = (Nanos, u64);

/// Passes on the highest and the lowest value of each bucket. It adds the last one if a pause may
/// follow, since that value then holds for long.
#[derive(Default)]
pub struct ThinnedCounter(Option<Bucket>);

struct Bucket {
    start: Nanos,
    values: u32,
    high: Point,
    low: Point,
    last: Point,
}

impl ThinnedCounter {
    #[inline]
    pub fn push(&mut self, point: Point, write: impl FnMut(Point)) {
        if let Some(full) = self.0.take_if(|bucket| bucket.values == BUCKET_VALUES) {
            write_in_order(&mut [full.high, full.low], write);
        }
        let first = Bucket { start: point.0, values: 0, high: point, low: point, last: point };
        let bucket = self.0.get_or_insert(first);
        bucket.values += 1;
        bucket.last = point;
        if point.1 > bucket.high.1 {
            bucket.high = point;
        } else if point.1 < bucket.low.1 {
            bucket.low = point;
        }
    }

    /// Closes the bucket if it is too old to take a value at `now`.
    #[inline]
    pub fn close_if_due(&mut self, now: Nanos, write: impl FnMut(Point)) {
        if let Some(old) = self.0.take_if(|bucket| now.saturating_sub(bucket.start) > BUCKET_TIME) {
            write_in_order(&mut [old.high, old.low, old.last], write);
        }
    }
}

fn write_in_order(points: &mut [Point], write: impl FnMut(Point)) {
    points.sort_by_key(|&(time, _)| time);
    points.chunk_by(Point::eq).map(|same| same[0]).for_each(write);
}
