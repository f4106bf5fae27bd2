//! Takes the records of an imported trace through the same correlator as live records.

use std::mem;

use super::import::RecordReceiver;
use crate::trace::activity::{
    Activity, Counts, Fact, HostEvent, Nanos, Process, Role, ThreadId, operator,
};
use crate::trace::correlate::{
    Anchor, Correlator, Horizon, Item, RecordingId, Recordings, Timeline, WorkLinks,
};

/// Joins an importer to a consumer. Each process of the trace becomes one recording.
pub struct CorrelatingReceiver<'a> {
    correlator: Correlator,
    timeline: RecordingTimeline<'a>,
    last_launcher: Option<ThreadId>,
    /// The file as a whole lost these records. They are counted with its first process.
    lost_in_file: Counts,
    counts: Counts,
}

/// What became of the launches in a trace.
#[derive(Clone, Copy, Default)]
pub struct LaunchCounts {
    pub of_kernels: u64,
    pub of_graphs_without_work: u64,
}

/// Hands the correlator's items to the recording that is open.
struct RecordingTimeline<'a> {
    out: &'a mut dyn Recordings,
    recording: RecordingId,
    launches: LaunchCounts,
}

impl<'a> CorrelatingReceiver<'a> {
    pub fn new(lost_in_file: Counts, out: &'a mut dyn Recordings) -> Self {
        Self {
            correlator: Correlator::default(),
            timeline: RecordingTimeline {
                out,
                recording: RecordingId(0),
                launches: LaunchCounts::default(),
            },
            last_launcher: None,
            lost_in_file,
            counts: Counts::default(),
        }
    }

    /// Returns all that was counted in the trace.
    pub fn finish(self) -> (Counts, LaunchCounts) {
        (self.counts, self.timeline.launches)
    }
}

impl RecordReceiver for CorrelatingReceiver<'_> {
    fn open(&mut self, process: Process) {
        self.timeline.recording = self.timeline.out.open(process);
        self.correlator = Correlator::default();
        self.last_launcher = None;
    }

    #[inline]
    fn push(&mut self, record: Activity) {
        let RecordingTimeline { out, recording, .. } = &mut self.timeline;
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
        self.correlator.advance(Horizon::new(now, Some(Nanos::MAX)), &mut self.timeline);
    }

    fn close(&mut self, end: Nanos, lost: &Counts) {
        self.correlator.finish(end, &mut self.timeline);
        let mut counts = mem::take(&mut self.lost_in_file);
        counts += lost;
        counts += self.correlator.counts();
        self.timeline.out.close(self.timeline.recording, Some((end, &counts)));
        self.counts += &counts;
    }
}

impl Timeline for RecordingTimeline<'_> {
    #[inline]
    fn emit(&mut self, mut item: Item<'_>) -> Option<Anchor> {
        if let Item::Work(work, links) = item {
            let range = operator::own_range(&work.args).or(links.range);
            item = Item::Work(work, WorkLinks { range, ..links });
        }
        if let Item::Call(call, links) = &item
            && let Some(last_work) = links.launched
        {
            // A graph's work counts from 1, so a last index of 0 means that it has none.
            let has_no_work = last_work.index == 0 && links.untimed == 0;
            self.launches.of_kernels += u64::from(call.role == Role::LaunchKernel);
            self.launches.of_graphs_without_work +=
                u64::from(call.role == Role::LaunchGraph && has_no_work);
        }
        self.out.emit(self.recording, item)
    }
}
