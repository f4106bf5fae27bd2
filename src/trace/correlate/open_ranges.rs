//! Says which ranges are open, for a segment of a ring that has to begin them again.

use super::Correlator;
use super::item::{RangeTrack, Timeline};
use crate::trace::activity::{Name, Nanos, SECOND};

/// A range is restated as beginning at most this long before its segment. Any earlier, and a file
/// that starts with the segment would open with an empty stretch.
const MAX_LEAD: Nanos = SECOND;

impl Correlator {
    /// Ends the shadows that are too old to be restated, because their streams have had no work.
    pub fn end_idle_shadows(&mut self, out: &mut impl Timeline) {
        self.replay.ranges.end_shadows_before(self.emitted_until.saturating_sub(MAX_LEAD), out);
    }

    /// Calls `visit` with each range and shadow that has been begun and not ended, and with a time
    /// at which it can be begun again without coming after any later item of its track.
    pub fn for_each_open_range(&self, mut visit: impl FnMut(&RangeTrack, Nanos, &Name)) {
        let (ranges, callers) = match &self.preview {
            Some(preview) => (&preview.ranges, &preview.callers),
            None => (&self.replay.ranges, &self.replay.callers),
        };
        let now = self.emitted_until;
        ranges.for_each_open(|track, name| {
            // The thread may be in a call that has yet to be reported, and that lies in the range.
            let last_call = callers.end_of_last_call(track.thread);
            let time = last_call.filter(|&end| now.saturating_sub(end) <= MAX_LEAD);
            visit(track, time.map_or(now, |end| end.min(now)), name);
        });
        self.replay.ranges.for_each_open_shadow(visit);
    }
}
