//! Turns records into packets. Live recordings and converted files both take this path.

mod capture_range;
mod failure_copier;
mod notes;
mod segments;
mod tally;

pub use capture_range::PROFILER_API;
pub use failure_copier::FailureCopier;
pub use tally::WorkTotals;

use crate::os;
use crate::trace::activity::memory::{MemoryProfile, Moment};
use crate::trace::activity::{
    Activity, CorrelationId, Count, Counts, Fact, HostEvent, Name, Nanos, Notice, Process, ThreadId,
};
use crate::trace::correlate::{Anchor, Correlator, Horizon, Item, Timeline, WaitingLaunch};
use crate::trace::encode::{Encoder, Style};
use crate::trace::proto::collector::{FailureId, Summary};
use crate::trace::sink::Sink;
use capture_range::CaptureRange;
use notes::NoteState;
use segments::Segments;

/// One recording on its way to a sink: a correlator, an encoder, and the counts and notes of both.
pub struct Pipeline<S> {
    correlator: Correlator,
    output: CountingEncoder<S>,
    /// What was counted before records reached the pipeline.
    upstream: Counts,
    notes: NoteState,
    /// This is set if the recording is for a ring.
    segments: Option<Segments>,
    triggers: u64,
}

/// Encodes the items that the capture range admits, and counts them.
struct CountingEncoder<S> {
    /// The id of the recording.
    id: u64,
    encoder: Encoder<S>,
    tally: WorkTotals,
    capture_range: Option<CaptureRange>,
    /// The latest end of any record so far.
    records_end: Option<Nanos>,
    /// The latest failed allocation that was not written. `record` must not write its copy either.
    omitted_failure: Option<FailureId>,
}

impl<S: Sink> Pipeline<S> {
    /// Starts a recording on tracks of its own.
    pub fn new(sink: S, style: Style, process: Process) -> Self {
        Self::on_tracks(sink, style, process, None)
    }

    /// Starts a recording on the tracks of the `earlier` recording with that id, if one is given.
    /// Perfetto then shows both in one process, as is right for the windows of one profiled job.
    pub fn on_tracks(sink: S, style: Style, process: Process, earlier: Option<u64>) -> Self {
        let id = os::random();
        let output = CountingEncoder {
            id,
            encoder: Encoder::new(sink, style, process, id, earlier),
            tally: WorkTotals::default(),
            capture_range: None,
            records_end: None,
            omitted_failure: None,
        };
        Self {
            correlator: Correlator::live(),
            output,
            upstream: Counts::default(),
            notes: NoteState::default(),
            segments: None,
            triggers: 0,
        }
    }

    pub fn id(&self) -> u64 {
        self.output.id
    }

    pub fn pid(&self) -> u32 {
        self.output.encoder.process().pid
    }

    /// Leaves out all that happens while no range with this name is open.
    pub fn capture_only(&mut self, name: Name) {
        self.output.capture_range = Some(CaptureRange::new(name));
    }

    pub fn omit_memory_profiles(&mut self) {
        self.correlator.omit_memory_profiles();
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.output.encoder.sink
    }

    pub fn start_afresh(&mut self) {
        self.output.encoder.start_afresh();
    }

    pub fn knows_thread(&self, thread: ThreadId) -> bool {
        self.output.encoder.knows_thread(thread)
    }

    #[inline(always)]
    pub fn push(&mut self, record: Activity) {
        if let Activity::Host(HostEvent::Call(call)) = &record
            && call.role.launches()
        {
            self.output.encoder.note_launcher(call.thread);
        }
        if let Some(fact) = self.correlator.push(record) {
            self.learn(&fact);
        }
    }

    pub fn learn(&mut self, fact: &Fact) {
        if let Fact::Notice(notice) = fact {
            self.upstream[Count::Gaps] += u64::from(matches!(notice, Notice::Gap(_)));
            self.notes.add(notice);
        } else {
            self.output.encoder.learn(fact);
        }
    }

    /// Writes an item that is already correlated, as the items of files are.
    #[inline]
    pub fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        if item.is_note() {
            self.repeat_note(item);
            return None;
        }
        self.output.emit(item)
    }

    /// Writes an item that is no record of the program's. Returns whether the sink took it.
    pub fn annotate(&mut self, item: Item<'_>) -> bool {
        self.output.encoder.annotate(item)
    }

    /// Has the next summary tell `record` that a trigger has fired.
    pub fn note_trigger(&mut self) {
        self.triggers += 1;
    }

    pub fn upstream_counts(&mut self) -> &mut Counts {
        &mut self.upstream
    }

    pub fn advance(&mut self, horizon: Horizon) {
        self.tell_correlator_of_losses();
        self.correlator.advance(horizon, &mut self.output);
    }

    pub fn oldest_unfinished_launches(&mut self, finished: &[CorrelationId]) -> Vec<WaitingLaunch> {
        self.correlator.oldest_unfinished_launches(finished)
    }

    pub fn end_at(&mut self, end: Nanos) {
        self.correlator.end_at(end);
    }

    /// Writes all that the correlator still holds.
    pub fn drain(&mut self, now: Nanos) {
        self.tell_correlator_of_losses();
        self.correlator.finish(now, &mut self.output);
    }

    fn tell_correlator_of_losses(&mut self) {
        use Count::*;
        let counts = self.counts();
        let losses = [LostByVendor, LostInThreadBuffers, LostInQueue, LostMalformed, LostInSink];
        if losses.into_iter().any(|loss| counts[loss] > 0) {
            self.correlator.note_loss();
        }
        self.correlator.note_lost_events(counts[LostInThreadBuffers]);
    }

    /// Writes the heap profiles that have to wait until no more items can come.
    pub fn write_heap_profiles(&mut self) {
        self.output.encoder.write_last_heap_profiles();
    }

    /// Puts notices and new losses in the trace, and has the sink secure what it has.
    pub fn checkpoint(&mut self, now: Nanos) {
        self.write_due_notes(now);
        let summary = Summary { is_running: true, ..self.summary() };
        self.sink().checkpoint(&summary);
        self.begin_segment_if_due(now);
    }

    /// Writes the last notes and the final counts, and closes the sink.
    pub fn close(&mut self, now: Nanos) {
        self.sink().make_room();
        self.write_last_notes(now);
        self.write_heap_profiles();
        self.close_in_silence();
    }

    /// Closes the sink without writing any more notes.
    pub fn close_in_silence(&mut self) {
        let summary = self.summary();
        self.sink().close(&summary);
    }

    pub fn counts(&self) -> Counts {
        let mut counts = self.upstream.clone();
        counts += self.correlator.counts();
        counts[Count::LaunchesWithoutWork] += self.correlator.launches_in_flight();
        counts += self.output.encoder.counts();
        counts += &self.output.tally.counts;
        counts
    }

    pub fn summary(&mut self) -> Summary {
        let counts = self.counts();
        Summary {
            pid: self.pid(),
            has_dropped_warning: os::stderr::has_dropped_warning(),
            records_end: self.output.records_end,
            omitted_failure: self.output.omitted_failure,
            triggers: self.triggers,
            warnings: self.notes.first_warnings.clone(),
            counters_missing: self.notes.counters_missing.clone(),
            ..self.output.tally.summary(self.output.id, &counts)
        }
    }
}

impl<S> CountingEncoder<S> {
    #[inline]
    fn failure_in(&self, item: &Item<'_>) -> Option<FailureId> {
        match *item {
            Item::MemoryProfile(&MemoryProfile { time, moment: Moment::Failure(..), .. }) => {
                Some(FailureId { recording: self.id, time })
            }
            _ => None,
        }
    }
}

impl<S: Sink> Timeline for CountingEncoder<S> {
    #[inline]
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        if self.capture_range.as_mut().is_some_and(|range| !range.admits(&item)) {
            self.omitted_failure = self.failure_in(&item).or(self.omitted_failure);
            return None;
        }
        self.emit_admitted(item)
    }

    fn is_admitting(&self) -> bool {
        self.capture_range.as_ref().is_none_or(CaptureRange::is_open)
    }

    #[inline]
    fn emit_admitted(&mut self, item: Item<'_>) -> Option<Anchor> {
        if let Item::Work(work, _) = item {
            self.tally.add(work);
        } else if let Item::Call(..) = item {
            self.tally.counts[Count::HostCalls] += 1;
        }
        self.records_end = self.records_end.max(Some(item.time().end));
        let failure = self.failure_in(&item);
        let anchor = self.encoder.emit(item);
        match (failure, anchor) {
            (Some(failure), Some(_)) => self.encoder.sink.note_failure(failure),
            (Some(_), None) => self.omitted_failure = failure,
            (None, _) => {}
        }
        // The correlator ends only the ranges that got an anchor, and the capture range has to see
        // its own end even if the sink refused its beginning.
        if anchor.is_none() && self.capture_range.is_some() {
            return Some(Anchor::default());
        }
        anchor
    }
}
