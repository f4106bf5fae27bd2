//! What takes whole traces as they are read from files: a new trace, or an analysis.

use super::item::{Anchor, Item};
use crate::trace::activity::{Counts, Fact, Nanos, Process, Scheduling};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordingId(pub usize);

/// A timeline for each process. Several may be open at once.
///
/// Each gets its host events in order of start, and its work in the order of the launches. Work
/// comes right after its launch, unless it was late: then later host events come in between.
pub trait Recordings {
    fn open(&mut self, process: Process) -> RecordingId;

    fn learn(&mut self, _: RecordingId, _: &Fact) {}

    /// Returns nothing if the item was left out.
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor>;

    /// `ending` is set for a recording that has no note of its own on when it ended, and with
    /// what counts.
    fn close(&mut self, _: RecordingId, _ending: Option<(Nanos, &Counts)>) {}

    fn schedule(&mut self, _: Scheduling<'_>) {}
}
