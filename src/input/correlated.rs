//! Takes an imported file's records through the correlator that live records take.

use crate::activity::{Activity, Count, Counts, Fact, HostEvent, Nanos, Process, ThreadId};
use crate::correlate::{Anchor, Correlator, Horizon, Item, RecordingId, Recordings, Timeline};
use crate::import::Receiver;

/// One process of an imported file.
pub struct Correlated<'a> {
    correlator: Correlator,
    out: OneRecording<'a>,
    last_launcher: Option<ThreadId>,
}

struct OneRecording<'a>(&'a mut dyn Recordings, RecordingId);

impl<'a> Correlated<'a> {
    pub fn open(process: Process, out: &'a mut dyn Recordings) -> Self {
        let recording = out.open(process);
        let out = OneRecording(out, recording);
        Self { correlator: Correlator::default(), out, last_launcher: None }
    }

    /// `untimed` is how many events the importer had to leave out. Returns all that was counted.
    pub fn close(mut self, end: Nanos, untimed: u64) -> Counts {
        self.correlator.finish(end, &mut self.out);
        let mut counts = self.correlator.counts().clone();
        counts[Count::LostUntimed] += untimed;
        self.out.0.close(self.out.1, Some((end, &counts)));
        counts
    }
}

impl Receiver for Correlated<'_> {
    #[inline]
    fn push(&mut self, record: Activity) {
        let OneRecording(out, recording) = &mut self.out;
        if let Activity::Host(HostEvent::Call(call)) = &record
            && call.role.launches()
            && self.last_launcher.replace(call.thread) != Some(call.thread)
        {
            out.learn(*recording, &Fact::Launcher(call.thread));
        }
        if let Some(fact) = self.correlator.push(record) {
            out.learn(*recording, &fact);
        }
    }

    fn advance(&mut self, now: Nanos) {
        self.correlator.advance(Horizon { now, delivered: Some(Nanos::MAX) }, &mut self.out);
    }
}

impl Timeline for OneRecording<'_> {
    #[inline]
    fn draw(&mut self, item: Item<'_>) -> Option<Anchor> {
        self.0.draw(self.1, item)
    }
}
