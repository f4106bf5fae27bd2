//! Cuts a recording into segments, so that a ring can drop the oldest and still be a whole trace.

use super::Pipeline;
use crate::trace::activity::{Args, Count, Nanos};
use crate::trace::correlate::Item;
use crate::trace::sink::Sink;

/// A segment also ends once it has this many records, which take about 1 MiB of a ring. A ring can
/// only give up whole segments to keep within its size.
const MAX_RECORDS: u64 = 100_000;

/// When the current segment is to end.
pub struct Segments {
    length: Nanos,
    /// Segments end at the multiples of their length, so that those of all processes end together.
    due: Nanos,
    records_before: u64,
}

impl Segments {
    fn starting(now: Nanos, length: Nanos, records_before: u64) -> Self {
        let length = length.max(1);
        Self { length, due: (now - now % length).saturating_add(length), records_before }
    }
}

impl<S: Sink> Pipeline<S> {
    /// Has the recording cut into segments of about `length`.
    pub fn cut_into_segments(&mut self, length: Nanos, now: Nanos) {
        self.segments = Some(Segments::starting(now, length, 0));
    }

    pub(super) fn begin_segment_if_due(&mut self, now: Nanos) {
        let Some(Segments { length, due, records_before }) = self.segments else { return };
        let records = self.output.encoder.counts()[Count::Written];
        if records == 0 || now < due && records - records_before < MAX_RECORDS {
            return;
        }
        self.correlator.end_idle_shadows(&mut self.output);
        if !self.output.encoder.begin_preface() {
            return;
        }
        let (encoder, args) = (&mut self.output.encoder, &Args::default());
        self.correlator.for_each_open_range(|track, time, name| {
            encoder.annotate(Item::RangeBegin { track, time, name, args });
        });
        self.restate_warnings(now);
        self.output.encoder.begin_segment();
        self.segments = Some(Segments::starting(now, length, records));
    }
}
