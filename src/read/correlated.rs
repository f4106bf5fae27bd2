//! Takes an imported file's records through the correlator that live records take.

use std::mem;

use crate::read::import::Receiver;
use crate::trace::activity::{
    Activity, Counts, Fact, HostEvent, Nanos, Process, Role, ThreadId, operator,
};
use crate::trace::correlate::{
    Anchor, Correlator, Horizon, Item, RecordingId, Recordings, Timeline, WorkLinks,
};

pub struct Correlated<'a> {
    correlator: Correlator,
    out: Drawing<'a>,
    last_launcher: Option<ThreadId>,
    /// What the file lost as a whole, which its first process accounts for.
    lost: Counts,
    counts: Counts,
}

/// What became of a file's launches.
#[derive(Clone, Copy, Default)]
pub struct Launches {
    pub of_kernels: u64,
    pub of_graphs_without_work: u64,
}

struct Drawing<'a> {
    out: &'a mut dyn Recordings,
    /// That of the process that is open.
    recording: RecordingId,
    launches: Launches,
}

impl<'a> Correlated<'a> {
    pub fn new(lost: Counts, out: &'a mut dyn Recordings) -> Self {
        let out = Drawing { out, recording: RecordingId(0), launches: Launches::default() };
        let (correlator, last_launcher, counts) = Default::default();
        Self { correlator, out, last_launcher, lost, counts }
    }

    /// All that was counted.
    pub fn finish(self) -> (Counts, Launches) {
        (self.counts, self.out.launches)
    }
}

impl Receiver for Correlated<'_> {
    fn open(&mut self, process: Process) {
        self.out.recording = self.out.out.open(process);
        (self.correlator, self.last_launcher) = Default::default();
    }

    #[inline]
    fn push(&mut self, record: Activity) {
        let Drawing { out, recording, .. } = &mut self.out;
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

    fn close(&mut self, end: Nanos, lost: &Counts) {
        self.correlator.finish(end, &mut self.out);
        let mut counts = mem::take(&mut self.lost);
        counts += lost;
        counts += self.correlator.counts();
        self.out.out.close(self.out.recording, Some((end, &counts)));
        self.counts += &counts;
    }
}

impl Timeline for Drawing<'_> {
    #[inline]
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        let item = match item {
            Item::Work(work, links) => {
                let range = operator::xla_scope(&work.args).or(links.range);
                Item::Work(work, WorkLinks { range, ..links })
            }
            Item::Call(call, links) => {
                match (call.role, links.launched) {
                    (Role::LaunchKernel, Some(_)) => self.launches.of_kernels += 1,
                    // A graph's work counts from 1.
                    (Role::LaunchGraph, Some(last)) if last.index == 0 && links.untimed == 0 => {
                        self.launches.of_graphs_without_work += 1;
                    }
                    _ => {}
                }
                item
            }
            _ => item,
        };
        self.out.emit(self.recording, item)
    }
}
