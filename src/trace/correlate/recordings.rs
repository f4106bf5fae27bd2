//! The interface of whatever consumes whole traces as they are read, such as `convert` or an
//! analysis.

use super::item::{Anchor, Item};
use crate::trace::activity::{Counts, Fact, Nanos, Process, Scheduling, Symbols};

/// Identifies one of the recordings that a consumer has opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordingId(pub usize);

/// A consumer with one timeline for each recording of a process. Several may be open at once.
///
/// Each timeline gets its host events in order of start, and its work in the order of the launches.
/// Work comes right after its launch, unless it was late: then later host events come in between.
pub trait Recordings {
    /// Says that the next recordings come from the input with this index among all inputs.
    fn begin_input(&mut self, _index: usize) {}

    fn open(&mut self, process: Process) -> RecordingId;

    fn learn(&mut self, _: RecordingId, _: &Fact) {}

    /// Takes an item. Returns `None` if the item was left out.
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor>;

    /// Ends a recording. If it has no note of its own on how it ended, `ending` gives the time and
    /// the final counts.
    fn close(&mut self, _: RecordingId, _ending: Option<(Nanos, &Counts)>) {}

    /// Takes an event of the kernel's scheduler, which belongs to no recording.
    fn schedule(&mut self, _: Scheduling<'_>) {}

    /// Takes the names of the native addresses in an input's stacks, after all its recordings.
    fn name_addresses(&mut self, _: &Symbols) {}
}

/// Drops every record, for a pass that wants only what a trace says about itself.
pub struct Discard;

impl Recordings for Discard {
    fn open(&mut self, _: Process) -> RecordingId {
        RecordingId(0)
    }

    fn emit(&mut self, _: RecordingId, _: Item<'_>) -> Option<Anchor> {
        None
    }
}

/// Hands a correlator's items to one recording of a consumer, in the tests of the analysis.
#[cfg(all(test, feature = "cli"))]
pub struct OneRecording<'a>(pub &'a mut dyn Recordings, pub RecordingId);

#[cfg(all(test, feature = "cli"))]
impl super::Timeline for OneRecording<'_> {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        self.0.emit(self.1, item)
    }
}
