//! Activity in, packets out: the path that live records and converted files share.

use super::tally::Tally;
use crate::activity::{
    Activity, Arg, Count, Counts, Fact, Interval, Name, Nanos, Notice, Place, ThreadId,
};
use crate::correlate::{Anchor, Correlator, Horizon, Item, Timeline};
use crate::encode::{Encoder, Layout, Process};
use crate::os;
use crate::proto::collector::Summary;
use crate::sink::Sink;

/// The process's track for what gpufetto has to say.
const OWN_TRACK: &str = "gpufetto";
/// The instant that ends a recording, with all of its counts.
pub const END_MARK: &str = "Recording ended";

pub struct Pipeline<S> {
    id: u64,
    correlator: Correlator,
    output: Output<S>,
    /// What was counted before records reached the pipeline.
    upstream: Counts,
    /// Notices wait here while the sink is full.
    notices: Vec<Notice>,
    losses_marked: u64,
}

/// Draws what is inside the recording's bounds, and counts it.
struct Output<S> {
    encoder: Encoder<S>,
    tally: Tally,
    capture_range: Option<CaptureRange>,
}

/// Lets through only what happens while a range of this name is open on some thread.
struct CaptureRange {
    name: Name,
    open: u32,
    latest: Option<Interval>,
}

impl<S: Sink> Pipeline<S> {
    pub fn new(sink: S, layout: Layout, process: Process) -> Self {
        let id = os::random();
        let output = Output {
            encoder: Encoder::new(sink, layout, process, id),
            tally: Tally::default(),
            capture_range: None,
        };
        Self {
            id,
            correlator: Correlator::default(),
            output,
            upstream: Counts::default(),
            notices: Vec::new(),
            losses_marked: 0,
        }
    }

    pub fn capture_only(&mut self, name: Name) {
        self.output.capture_range = Some(CaptureRange { name, open: 0, latest: None });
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

    #[inline]
    pub fn push(&mut self, record: Activity) {
        match record {
            Activity::Work(work) => self.correlator.push_work(work),
            Activity::Host(event) => self.correlator.push_event(event),
            Activity::Dependency(call, dependency) => {
                self.correlator.push_dependency(call, dependency)
            }
            Activity::Fact(Fact::Notice(notice)) => self.notices.push(notice),
            Activity::Fact(fact) => self.output.encoder.learn(&fact),
        }
    }

    pub fn upstream_counts(&mut self) -> &mut Counts {
        &mut self.upstream
    }

    pub fn advance(&mut self, horizon: Horizon) {
        self.correlator.advance(horizon, &mut self.output);
    }

    pub fn end_at(&mut self, end: Nanos) {
        self.correlator.end_at(end);
    }

    /// Draws all that is still held.
    pub fn drain(&mut self, now: Nanos) {
        self.correlator.finish(now, &mut self.output);
    }

    /// Puts notices and new losses in the trace, and has the sink secure what it has.
    pub fn checkpoint(&mut self, now: Nanos) {
        self.write_notes(now);
        let summary = self.summary();
        self.sink().checkpoint(&summary);
    }

    pub fn close(&mut self, now: Nanos) {
        self.sink().make_room();
        self.write_notes(now);
        let counts = self.counts();
        self.mark(now, END_MARK, count_args(counts.iter()));
        let summary = self.summary();
        self.sink().close(&summary);
    }

    pub fn counts(&self) -> Counts {
        let mut counts = self.upstream.clone();
        counts += self.correlator.counts();
        counts += self.output.encoder.counts();
        counts += &self.output.tally.counts;
        counts
    }

    pub fn summary(&mut self) -> Summary {
        let counts = self.counts();
        self.output.tally.summary(self.id, &counts)
    }

    fn write_notes(&mut self, now: Nanos) {
        for notice in std::mem::take(&mut self.notices) {
            let (severity, text) = match &notice {
                Notice::Info(text) => ("info", text),
                Notice::Warning(text) => ("warning", text),
            };
            if !self.mark(now, text, vec![Arg::new("severity", severity)]) {
                self.notices.push(notice);
            }
        }
        let counts = self.counts();
        if counts.lost() > self.losses_marked {
            self.output.encoder.note_loss();
            if self.mark(now, "Records lost", count_args(counts.losses())) {
                self.losses_marked = counts.lost();
            }
        }
    }

    /// Puts an instant on gpufetto's own track. Returns whether the sink took it.
    pub fn mark(&mut self, time: Nanos, name: &str, args: Vec<Arg>) -> bool {
        self.output.encoder.annotate(Item::Mark {
            place: &Place::Process(OWN_TRACK.into()),
            time,
            name,
            category: Some(OWN_TRACK),
            args: &args.into(),
        })
    }
}

fn count_args(counts: impl Iterator<Item = (Count, u64)>) -> Vec<Arg> {
    counts.map(|(count, value)| Arg::new(count.name(), value)).collect()
}

impl<S: Sink> Timeline for Output<S> {
    #[inline]
    fn draw(&mut self, item: Item<'_>) -> Option<Anchor> {
        if self.capture_range.as_mut().is_some_and(|range| !range.admits(&item)) {
            return None;
        }
        match item {
            Item::Work(work, _) => self.tally.add(work),
            Item::Call(..) => self.tally.counts[Count::HostCalls] += 1,
            _ => {}
        }
        let anchor = self.encoder.draw(item);
        // The range has to be seen to end, even if the sink had no room for its beginning.
        anchor.or_else(|| self.capture_range.as_ref().map(|_| Anchor::default()))
    }
}

impl CaptureRange {
    fn admits(&mut self, item: &Item<'_>) -> bool {
        match *item {
            Item::RangeBegin { track, name, time, .. }
                if track.over.is_none() && *name == *self.name =>
            {
                self.open += 1;
                self.latest = Some(Interval::new(time, Nanos::MAX));
            }
            Item::RangeEnd { track, name, time } => {
                if track.over.is_none() && *name == *self.name {
                    self.open = self.open.saturating_sub(1);
                    self.latest = self.latest.map(|latest| Interval::new(latest.start, time));
                }
                return true;
            }
            // Such work comes out of order, so only its own time can tell.
            Item::Work(work, ref links) if !links.with_launch => {
                return self
                    .latest
                    .is_some_and(|open| (open.start..open.end).contains(&work.time.start));
            }
            _ => {}
        }
        self.open > 0
    }
}
