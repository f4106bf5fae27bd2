//! Finds out what waited for which work, by replaying streams and events in the order of the host's
//! calls.

use smallvec::SmallVec;

use super::item::{Anchor, CallLinks, EventRecord};
use super::recent::Recent;
use crate::trace::activity::{Api, Call, Dependency, EventId, Nanos, SECOND, StreamId, Work};

/// Work that ended longer ago than this held nobody up. An arrow from it would
/// also reach back past what a reader of a long trace still accepts.
pub const LONG_FINISHED: Nanos = 5 * SECOND;
const MAX_WAITS_PER_QUEUE: usize = 256;

/// The work on other streams that one piece of work waited for.
pub type Awaited = SmallVec<[Anchor; 2]>;

/// A wait whose other end is not known for certain.
pub struct Unresolved;

/// The last work on each stream and in each context, and the work that each event stands for.
#[derive(Default)]
pub struct Waits {
    streams: Recent<StreamId, QueueState, 4096>,
    /// A context's last work is the one that ends last.
    contexts: Recent<(Api, u32), QueueState, 256>,
    events: Recent<EventId, RecordedEvent, 8192>,
    /// When the latest launch was made whose work, and so whose stream, is not known yet.
    unplaced_launch: Option<Nanos>,
}

/// The state of a stream, or of all the streams of a context together.
#[derive(Default)]
struct QueueState {
    last: Option<Launched>,
    /// What the next work here waits for.
    awaited: Awaited,
}

impl QueueState {
    fn wait_for(&mut self, source: Option<Anchor>) -> Result<(), Unresolved> {
        if let Some(source) = source.filter(|source| !self.awaited.contains(source)) {
            if self.awaited.len() == MAX_WAITS_PER_QUEUE {
                return Err(Unresolved);
            }
            self.awaited.push(source);
        }
        Ok(())
    }
}

/// A piece of work, with the time of its launch.
#[derive(Clone, Copy)]
struct Launched {
    at: Nanos,
    /// This is `None` if the work did not make it into the trace.
    anchor: Option<Anchor>,
}

/// An event, with the state of its stream at the time that it was recorded.
#[derive(Clone, Copy)]
struct RecordedEvent {
    record: EventRecord,
    at: Nanos,
    after: Option<Launched>,
    unplaced_launch: Option<Nanos>,
}

impl Waits {
    /// Applies a call, and puts what it waits for in `links`.
    pub fn on_call(
        &mut self,
        call: &Call,
        dependency: Dependency,
        links: &mut CallLinks,
    ) -> Result<(), Unresolved> {
        let at = call.time.start;
        match dependency {
            Dependency::RecordEvent { event, stream } => {
                self.record(call, event, Some(stream), self.last_on(stream));
            }
            Dependency::RecordContextEvent { event, api, context } => {
                self.record(call, event, None, self.last_in(api, context));
            }
            Dependency::StreamWaitEvent { stream, event } => {
                let (recorded_on, source) = self.wait_for(event, at, links)?;
                // A stream that waits for its own event gets no arrow.
                let source = if recorded_on == Some(stream) { None } else { source };
                self.streams.get_or_default(stream).wait_for(source)?;
            }
            Dependency::ContextWaitEvent { api, context, event } => {
                let source = self.wait_for(event, at, links)?.1;
                self.contexts.get_or_default((api, context)).wait_for(source)?;
            }
            Dependency::SynchronizeEvent(event) => {
                links.awaited = self.wait_for(event, at, links)?.1;
            }
            Dependency::SynchronizeStream(stream) => {
                links.awaited = source(self.last_on(stream), at, self.unplaced_launch)?;
            }
            Dependency::SynchronizeContext { api, context } => {
                links.awaited = source(self.last_in(api, context), at, self.unplaced_launch)?;
            }
            Dependency::StreamMemoryOperation(_) | Dependency::LaunchGraph(_) => {}
        }
        links.awaited = links.awaited.filter(|source| still_matters(source, at));
        Ok(())
    }

    /// Returns what `work` waited for, and clears that. `work` must be the next on its stream.
    #[inline]
    pub fn awaited_by(&mut self, work: &Work) -> Awaited {
        let mut awaited = Awaited::new();
        let context = self.contexts.get_mut(&(work.stream.api, work.context));
        for queue in self.streams.get_mut(&work.stream).into_iter().chain(context) {
            if !queue.awaited.is_empty() {
                let sources = queue.awaited.drain(..);
                awaited.extend(sources.filter(|source| still_matters(source, work.time.start)));
            }
        }
        awaited
    }

    pub fn on_work(&mut self, work: &Work, launched_at: Nanos, anchor: Option<Anchor>) {
        let launched = Launched { at: launched_at, anchor };
        let ends_later = |other: &Launched| {
            other.anchor.is_some_and(|other| anchor.is_some() && other.time.end > work.time.end)
        };
        let last = &mut self.streams.get_or_default(work.stream).last;
        // Within one launch, as of a graph, the last work is the one that ends last.
        if !last.is_some_and(|last| last.at == launched_at && ends_later(&last)) {
            *last = Some(launched);
        }
        let last = &mut self.contexts.get_or_default((work.stream.api, work.context)).last;
        if !last.as_ref().is_some_and(ends_later) {
            *last = Some(launched);
        }
    }

    /// Returns the latest record of `event`, and when it was made.
    pub fn latest_record(&self, event: EventId) -> Option<(EventRecord, Nanos)> {
        self.events.get(&event).map(|event| (event.record, event.at))
    }

    /// Returns the end of the work that was last emitted on `stream`.
    pub fn busy_until(&self, stream: StreamId) -> Nanos {
        self.last_on(stream).and_then(|last| last.anchor).map_or(0, |anchor| anchor.time.end)
    }

    /// Notes a launch that was written before its work arrived. That work may be the last on any
    /// stream.
    pub fn on_launch_to_unknown_stream(&mut self, at: Nanos) {
        self.unplaced_launch = Some(at);
    }

    fn last_on(&self, stream: StreamId) -> Option<Launched> {
        self.streams.get(&stream)?.last
    }

    fn last_in(&self, api: Api, context: u32) -> Option<Launched> {
        self.contexts.get(&(api, context))?.last
    }

    fn record(
        &mut self,
        call: &Call,
        event: EventId,
        stream: Option<StreamId>,
        after: Option<Launched>,
    ) {
        let record = EventRecord { stream, correlation: call.correlation };
        let (at, unplaced_launch) = (call.time.start, self.unplaced_launch);
        self.events.insert(event, RecordedEvent { record, at, after, unplaced_launch });
    }

    fn wait_for(
        &self,
        event: EventId,
        at: Nanos,
        links: &mut CallLinks,
    ) -> Result<(Option<StreamId>, Option<Anchor>), Unresolved> {
        let event = self.events.get(&event).filter(|event| event.at <= at).ok_or(Unresolved)?;
        links.waits_on = Some(event.record);
        Ok((event.record.stream, source(event.after, event.at, event.unplaced_launch)?))
    }
}

/// Returns where the arrow for a wait at the time `at` starts, given the `last` work known by then.
fn source(
    last: Option<Launched>,
    at: Nanos,
    unplaced_launch: Option<Nanos>,
) -> Result<Option<Anchor>, Unresolved> {
    match last {
        _ if unplaced_launch > last.map(|last| last.at) => Err(Unresolved),
        None => Ok(None),
        // The waiting call blocked for so long that later launches overtook it.
        Some(last) if last.at > at => Err(Unresolved),
        Some(last) => last.anchor.map(Some).ok_or(Unresolved),
    }
}

fn still_matters(source: &Anchor, at: Nanos) -> bool {
    at.saturating_sub(source.time.end) < LONG_FINISHED
}
