//! How a report points at a place in the trace.

use serde::Serialize;

use crate::trace::activity::{Interval, Nanos};

/// An interval of the trace. The names of the fields are keys of `--json`.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TimeSpan {
    /// The start, counted from the first event of all inputs as `--from` is.
    pub at_ns: Nanos,
    /// The start as Perfetto's `ts` has it.
    pub ts: Nanos,
    pub duration_ns: Nanos,
}

impl TimeSpan {
    /// Leaves `at_ns` at 0, because the first event is known only once all inputs have been read.
    pub fn new(time: Interval) -> Self {
        Self { at_ns: 0, ts: time.start, duration_ns: time.duration() }
    }

    pub fn interval(self) -> Interval {
        Interval::new(self.ts, self.ts + self.duration_ns)
    }

    pub fn count_from(&mut self, first_event: Nanos) {
        self.at_ns = self.ts.saturating_sub(first_event);
    }
}
