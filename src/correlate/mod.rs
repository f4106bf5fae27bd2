//! Ties together launches, work, waits and ranges that arrive in any order, in bounded memory.
//!
//! Host events wait here until the work that they launched has arrived too.
//! They then leave in time order, each launch directly followed by its work.
//! In that order the rest is a replay of what the program did: an event stands
//! for the last work on its stream, and work belongs to the ranges then open.

mod annotations;
mod backlog;
mod captures;
mod collectives;
mod graph_parts;
mod item;
mod origins;
mod python_calls;
mod ranges;
mod recent;
mod recordings;
mod replay;
mod waits;

use std::cmp::Reverse;
use std::mem;

pub use item::{Anchor, CallLinks, EventRecord, Item, RangeTrack, Timeline, WorkId, WorkLinks};
pub use recent::Recent;
pub use recordings::{RecordingId, Recordings};
pub use waits::LONG_FINISHED;

use crate::activity::{
    Activity, Call, CorrelationId, Counts, Dependency, Fact, HostEvent, MILLISECOND, Nanos, Role,
    SECOND, ThreadId, Work,
};
use backlog::Backlog;
use replay::{Arrival, Replay};

/// The longest that unfinished work holds back what came after it. Readers of
/// long traces discard what arrives much later than this.
pub const MAX_HOLD: Nanos = 5 * SECOND;
/// Beyond this many waiting events or works, none waits any longer.
const MAX_HELD: usize = 40 << 10;
/// A blocking call is reported a little after the work that it launched.
const CALL_GRACE: Nanos = 20 * MILLISECOND;
/// Where it is not known what is in flight: a graph is taken to be finished
/// after this much silence, and a copy or fill to have needed no GPU work.
const SETTLE: Nanos = 400 * MILLISECOND;

/// How far the records received so far can be relied on to be complete.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    /// All host events that ended before this have arrived.
    pub now: Nanos,
    /// So has the work of all launches that ended before this. None if a source cannot tell.
    pub delivered: Option<Nanos>,
}

#[derive(Default)]
pub struct Correlator {
    /// As they came, since they are too large to sort. None once drawn.
    events: Vec<Option<HostEvent>>,
    /// When each one starts, and its place among them.
    starts: Vec<(Nanos, usize)>,
    backlog: Backlog,
    dependencies: Recent<CorrelationId, Dependency, { 16 << 10 }>,
    /// Each thread's latest word on collectives, and whether it left it inside such a call.
    collective_calls: Recent<ThreadId, (Nanos, bool), 256>,
    replay: Replay,
    works: Vec<Work>,
}

impl Correlator {
    /// Gives facts back, since they need no correlation.
    #[inline(always)]
    pub fn push(&mut self, record: Activity) -> Option<Fact> {
        match record {
            Activity::Work(work) => self.backlog.push(work),
            Activity::Host(event) => {
                if let HostEvent::Collectives { thread, time, ref batch } = event {
                    let latest = self.collective_calls.get_or_default(thread);
                    *latest = (time, !batch.is_empty()).max(*latest);
                }
                self.starts.push((event.time().start, self.events.len()));
                self.events.push(Some(event));
            }
            Activity::Dependency(call, dependency) => self.dependencies.insert(call, dependency),
            Activity::Fact(fact) => return Some(fact),
        }
        None
    }

    pub fn counts(&self) -> &Counts {
        &self.replay.counts
    }

    /// Draws all that no record still to come can change.
    pub fn advance(&mut self, horizon: Horizon, out: &mut impl Timeline) {
        self.release(horizon, true, out);
        if self.events.len().max(self.backlog.len()) > MAX_HELD {
            self.release(horizon, false, out);
        }
    }

    /// From here on, work that starts after `end` is left out unless its launch is in.
    pub fn end_at(&mut self, end: Nanos) {
        self.replay.end_at(end);
    }

    /// Draws everything. Unfinished work is shown as lasting until `end`.
    pub fn finish(&mut self, end: Nanos, out: &mut impl Timeline) {
        self.replay.stop_at(end);
        self.release(Horizon { now: Nanos::MAX, delivered: Some(Nanos::MAX) }, false, out);
        self.replay.finish(out);
    }

    fn release(&mut self, horizon: Horizon, patient: bool, out: &mut impl Timeline) {
        self.backlog.sort();
        let (mut events, mut starts) = (mem::take(&mut self.events), mem::take(&mut self.starts));
        // The order of arrival breaks ties between one thread's ranges.
        let tie = |place: usize| (events[place].as_ref().map(nesting), place);
        starts.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| tie(a.1).cmp(&tie(b.1))));

        let mut complete_until = horizon.now;
        for (start, place) in starts.drain(..) {
            let Some(event) = &mut events[place] else { continue };
            let (arrival, has_more_to_say) = match event {
                HostEvent::Call(call) => (self.arrival(call, horizon), self.is_in_open_call(call)),
                _ => (Arrival::Certain, false),
            };
            let waited = horizon.now.saturating_sub(start);
            let in_flight = (arrival == Arrival::InFlight || has_more_to_say) && waited < MAX_HOLD;
            if patient && (start >= horizon.now || in_flight) {
                complete_until = complete_until.min(start);
                break;
            }
            match event {
                HostEvent::Call(call) => self.release_call(call, arrival, out),
                other => self.replay.event(other, out),
            }
            events[place] = None;
        }
        events.retain(Option::is_some);
        starts.extend(events.iter().flatten().map(|event| event.time().start).zip(0..));
        (self.events, self.starts) = (events, starts);

        let limit = if patient { complete_until.saturating_sub(CALL_GRACE) } else { Nanos::MAX };
        self.backlog.take_ended_by(limit, &mut self.works);
        self.works.drain(..).for_each(|work| self.replay.work_without_launch(work, out));
    }

    fn release_call(&mut self, call: &mut Call, arrival: Arrival, out: &mut impl Timeline) {
        let mut dependency = call.dependency;
        if let Some(correlation) = call.correlation {
            self.backlog.take(correlation, &mut self.works);
            if !self.dependencies.is_empty() {
                dependency = self.dependencies.remove(&correlation).or(dependency);
            }
        }
        self.replay.call(call, dependency, &mut self.works, arrival, out);
        self.works.clear();
    }

    /// NCCL tells a kernel's algorithm between the launch and its own return.
    fn is_in_open_call(&self, call: &Call) -> bool {
        let latest = || self.collective_calls.get(&call.thread);
        call.role == Role::LaunchKernel
            && latest().is_some_and(|&(since, is_open)| is_open && since <= call.time.start)
    }

    fn arrival(&self, call: &Call, horizon: Horizon) -> Arrival {
        let Some(correlation) = call.correlation.filter(|_| self.replay.expects_work(call)) else {
            return Arrival::Likely;
        };
        let settled = |since: Nanos| horizon.now.saturating_sub(since) > SETTLE;
        let last_end = || self.backlog.last_end(correlation);
        let complete = match (horizon.delivered, call.role) {
            (Some(delivered), _) if call.time.end < delivered => return Arrival::Certain,
            (Some(_), Role::LaunchGraph) => false,
            (None, Role::LaunchGraph) => last_end().is_some_and(settled),
            (None, Role::Transfer) => last_end().is_some() || settled(call.time.end),
            _ => last_end().is_some(),
        };
        if complete { Arrival::Likely } else { Arrival::InFlight }
    }
}

/// Among events that start together, what encloses comes before what it encloses.
fn nesting(event: &HostEvent) -> impl Ord + use<> {
    match event {
        HostEvent::Call(call) => (Reverse(call.time.end), call.correlation),
        HostEvent::Slice(_) | HostEvent::Mark { .. } => (Reverse(event.time().end), None),
        _ => (Reverse(Nanos::MAX), None),
    }
}
