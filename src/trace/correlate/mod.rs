//! Ties together launches, work, waits and ranges that arrive in any order, in bounded memory.
//!
//! Host events wait here until the work that they launched has arrived too.
//! They then leave in time order, each launch directly followed by its work.
//! In that order the rest is a replay of what the program did: an event stands
//! for the last work on its stream, and work belongs to the ranges then open.
//!
//! A live recording may be killed while work is stuck. So once its host events have waited for
//! `MAX_HOST_HOLD`, a `preview` emits them, and the replay adds their work when that has arrived.

mod annotations;
mod backlog;
mod callers;
mod captures;
mod collectives;
mod forward_stacks;
mod graph_nodes;
mod graph_parts;
mod item;
#[cfg(test)]
mod link_tests;
mod memory;
mod memory_operations;
mod open_ranges;
mod overdue;
mod preview;
#[cfg(test)]
pub mod programs;
mod python_calls;
mod ranges;
mod recent;
mod recordings;
mod remainder;
mod replay;
mod source_lines;
#[cfg(test)]
mod tests;
mod waiting_launch;
mod waits;

use std::cmp::Reverse;
use std::mem;

pub use item::{
    Anchor, CallLinks, EventRecord, FIRST_OF_SEVERAL, Item, RangeTrack, Timeline, WorkId, WorkLinks,
};
pub use memory::emit_failure_without_holders;
#[cfg(feature = "cli")]
pub use python_calls::parse_python_call;
pub use recent::Recent;
#[cfg(all(test, feature = "cli"))]
pub use recordings::OneRecording;
pub use recordings::{Discard, RecordingId, Recordings};
pub use waiting_launch::WaitingLaunch;
pub use waits::LONG_FINISHED;

use crate::trace::activity::memory::{MemoryChange, MemoryEvent};
use crate::trace::activity::{
    Activity, Call, CorrelationId, Counts, Dependency, Fact, HostEvent, MILLISECOND, Nanos, Role,
    SECOND, Work,
};
use backlog::WorkBacklog;
use preview::{ArrivedRecords, Preview, PreviewOutcome, Previewed};
use remainder::Remainder;
use replay::{Arrival, Replay};

/// Unfinished work holds back the work that was launched after it for no longer than this. Readers
/// of long traces discard what arrives much later.
pub const MAX_HOLD: Nanos = 5 * SECOND;
/// Unfinished work holds back a live recording's host events for no longer than this. With the
/// worker's tick and the way to the sink added, they are safe within a second.
pub const MAX_HOST_HOLD: Nanos = 600 * MILLISECOND;
/// Once more than this many events or works are waiting, all are emitted without further waiting.
const MAX_HELD: usize = 40 << 10;
/// A program has two or three events of memory for each launch, so this many of them count as one.
const MEMORY_EVENTS_AS_ONE: usize = 4;
/// A blocking call is reported a little after the work that it launched.
const CALL_GRACE: Nanos = 20 * MILLISECOND;
/// This is for sources that cannot say what is in flight. After this long with no new work, a graph
/// is taken to have finished, and a copy or a fill to have needed no GPU work.
const SETTLE: Nanos = 400 * MILLISECOND;

/// How far the records received so far can be relied on to be complete.
#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    /// All host events that ended before this have arrived.
    pub now: Nanos,
    /// The work of all launches that ended before this has arrived. It is `None` if the source
    /// cannot tell.
    pub delivered: Option<Nanos>,
    /// Whether later host events come next, because a worker that fell behind takes them in parts.
    /// Their work has arrived already, and has to wait for them however much of it there is.
    pub is_catching_up: bool,
}

impl Horizon {
    pub const fn new(now: Nanos, delivered: Option<Nanos>) -> Self {
        Self { now, delivered, is_catching_up: false }
    }
}

/// Takes records in any order, and emits them to a [`Timeline`] with the links between them.
#[derive(Default)]
pub struct Correlator {
    /// The host events in order of arrival, since they are too large to sort. An entry is `None`
    /// once it has been emitted.
    events: Vec<Option<HostEvent>>,
    /// When each event starts, and its place in `events`.
    starts: Vec<(Nanos, usize)>,
    backlog: WorkBacklog,
    dependencies: Recent<CorrelationId, Dependency, { 16 << 10 }>,
    replay: Replay,
    /// The work of the launch that is being emitted. It is a field so that its memory is used
    /// again.
    works: Vec<Work>,
    is_live: bool,
    /// The time of PyTorch's latest failed allocation. The job may be about to die of it, so the
    /// host events up to then do not wait for their work.
    failed_at: Nanos,
    /// All the host events that have arrived, and that start before this, have been emitted.
    emitted_until: Nanos,
    /// This is set while some host events have been emitted that the replay has not reached.
    preview: Option<Box<Preview>>,
}

impl Correlator {
    /// Returns a correlator for a running program, whose host events must not wait for long.
    pub fn live() -> Self {
        Self { is_live: true, ..Self::default() }
    }

    /// Takes a record. A fact is given back at once, since it needs no correlation.
    #[inline(always)]
    pub fn push(&mut self, record: Activity) -> Option<Fact> {
        match record {
            Activity::Work(work) => self.backlog.push(work),
            Activity::Host(HostEvent::Collectives { thread, time, batch }) => {
                self.replay.collectives.calls.on_batch(thread, time, batch);
            }
            Activity::Host(event) => {
                if let HostEvent::Memory(MemoryEvent { time, ref change, .. }) = event
                    && matches!(change, MemoryChange::Failed { totals: Some(_), .. })
                {
                    self.failed_at = self.failed_at.max(time);
                }
                self.starts.push((event.time().start, self.events.len()));
                self.events.push(Some(event));
            }
            Activity::Dependency(call, dependency) => self.dependencies.insert(call, dependency),
            Activity::Fact(fact) => {
                if let Fact::JoinedMidRun(api) = fact {
                    self.replay.memory.note_joined_mid_run(api);
                }
                return Some(fact);
            }
        }
        None
    }

    /// Emits no profiles of memory, and none of PyTorch's counters.
    pub fn omit_memory_profiles(&mut self) {
        self.replay.memory.omit_profiles();
    }

    /// Takes note that records were lost, among which there may have been allocations.
    pub fn note_loss(&mut self) {
        self.replay.memory.note_loss();
    }

    /// Takes the number of events that the program's threads have lost so far.
    pub fn note_lost_events(&mut self, total: u64) {
        self.replay.collectives.calls.note_lost_events(total);
    }

    pub fn counts(&self) -> &Counts {
        &self.replay.counts
    }

    /// Returns how many launches have been emitted without their work, although it may still come.
    /// They are not in `counts`, and there are none after `finish`.
    pub fn launches_in_flight(&self) -> u64 {
        let previewed = self.preview.as_ref().map_or(0, |preview| preview.launches_without_work());
        previewed + self.replay.overdue_launches()
    }

    /// Returns each thread's oldest launch of a kernel or a graph that has been emitted without its
    /// work. The launches in `finished` are left out.
    pub fn oldest_unfinished_launches(&mut self, finished: &[CorrelationId]) -> Vec<WaitingLaunch> {
        self.backlog.sort();
        let previewed = self.preview.iter().flat_map(|preview| preview.waiting_launches());
        let waiting = self.replay.waiting_launches().chain(previewed);
        let lacking = waiting.filter(|&(launch, _)| self.backlog.last_end(launch).is_none());
        waiting_launch::oldest_of_each_thread(lacking, finished)
    }

    /// Emits everything that no later record can change.
    pub fn advance(&mut self, horizon: Horizon, out: &mut impl Timeline) {
        self.release(horizon, true, out);
        let previewed = self.preview.as_ref().map_or(0, |preview| preview.len());
        let of_memory =
            self.events.iter().filter(|event| matches!(event, Some(HostEvent::Memory(_)))).count();
        let events = self.events.len() - of_memory + of_memory / MEMORY_EVENTS_AS_ONE;
        let works = if horizon.is_catching_up { 0 } else { self.backlog.len() };
        if (events + previewed).max(works) > MAX_HELD {
            self.release(horizon, false, out);
        }
    }

    /// Leaves out any work that starts after `end` from now on, unless its launch is in the
    /// recording.
    pub fn end_at(&mut self, end: Nanos) {
        self.replay.end_at(end);
    }

    /// Emits everything. Unfinished work is shown as lasting until `end`.
    pub fn finish(&mut self, end: Nanos, out: &mut impl Timeline) {
        self.replay.stop_at(end);
        self.release(Horizon::new(Nanos::MAX, Some(Nanos::MAX)), false, out);
        self.replay.finish(out);
    }

    /// Emits host events in order of time, each with its work. If `may_wait` is set, it stops at
    /// the first event whose records may be incomplete.
    fn release(&mut self, horizon: Horizon, may_wait: bool, out: &mut impl Timeline) {
        self.backlog.sort();
        let (mut events, mut starts) = (mem::take(&mut self.events), mem::take(&mut self.starts));
        // The order of arrival breaks ties between one thread's ranges.
        let tie = |place: usize| (events[place].as_ref().map(nesting), place);
        starts.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| tie(a.1).cmp(&tie(b.1))));

        let previewed = self.preview.iter().flat_map(|preview| preview.events());
        let held = previewed.chain(starts.iter().filter_map(|&(_, place)| events[place].as_ref()));
        let until = if may_wait { horizon.now } else { Nanos::MAX };
        self.replay.collectives.calls.survey(held, until, &self.backlog, horizon);

        let starting_before = |time| &starts[..starts.partition_point(|&(start, _)| start < time)];

        // A long call arrives after events that began later, and the replay must meet it first.
        if let Some(last_turn) = self.preview.as_ref().map(|preview| preview.last_turn()) {
            self.emit_preview(&mut events, starting_before(last_turn), horizon, out);
        }
        let mut held_from = self.catch_up(horizon, may_wait, out);
        if held_from.is_none() {
            held_from = self.replay_events(&mut events, &starts, horizon, may_wait, out);
        }
        if self.is_live && held_from.is_some() {
            let overdue = horizon.now.saturating_sub(MAX_HOST_HOLD);
            let due = overdue.max(self.failed_at.saturating_add(1)).min(horizon.now);
            self.emit_preview(&mut events, starting_before(due), horizon, out);
        }
        starts.clear();
        events.retain(Option::is_some);
        starts.extend(events.iter().flatten().map(|event| event.time().start).zip(0..));
        let first_held = starts.iter().map(|&(start, _)| start).min();
        self.emitted_until = first_held.unwrap_or(Nanos::MAX).min(horizon.now);
        self.replay.memory.advance(self.emitted_until, out);
        (self.events, self.starts) = (events, starts);

        let complete_until = held_from.map_or(horizon.now, |start| start.min(horizon.now));
        // Where launches come in the vendor's records, they are as late as their work.
        let delivered = horizon.delivered.unwrap_or(Nanos::MAX);
        let passed = delivered.clamp(complete_until.saturating_sub(MAX_HOLD), complete_until);
        self.replay.collectives.calls.forget_before(passed);
        let expects_launches = may_wait || horizon.is_catching_up;
        let limit =
            if expects_launches { complete_until.saturating_sub(CALL_GRACE) } else { Nanos::MAX };
        self.backlog.take_ended_by(limit, &mut self.works);
        self.works.drain(..).for_each(|work| self.replay.work_without_launch(work, out));
        if let Some(delivered) = horizon.delivered
            && self.replay.overdue_launches() > 0
        {
            self.backlog.sort();
            self.replay.settle_overdue(delivered, &self.backlog);
        }
    }

    /// Emits events with their work. Returns the start of the first one that has to wait.
    #[inline]
    fn replay_events(
        &mut self,
        events: &mut [Option<HostEvent>],
        starts: &[(Nanos, usize)],
        horizon: Horizon,
        may_wait: bool,
        out: &mut impl Timeline,
    ) -> Option<Nanos> {
        for &(start, place) in starts {
            let Some(event) = &mut events[place] else { continue };
            let (arrival, must_wait) = self.readiness(event, start, horizon);
            if may_wait && must_wait {
                return Some(start);
            }
            match event {
                HostEvent::Call(call) => {
                    self.replay.complete_stack(call);
                    self.release_call(call, arrival, None, out);
                }
                other => self.replay.event(other, out),
            }
            events[place] = None;
        }
        None
    }

    /// Emits events without their work.
    #[cold]
    fn emit_preview(
        &mut self,
        events: &mut [Option<HostEvent>],
        starts: &[(Nanos, usize)],
        horizon: Horizon,
        out: &mut impl Timeline,
    ) {
        for event in starts.iter().filter_map(|&(_, place)| events[place].take()) {
            let mut arrived = ArrivedRecords::default();
            if let HostEvent::Call(call) = &event {
                arrived = self.arrived_for(call, horizon);
            } else if lacks_allocations(&event, horizon) {
                self.note_loss();
            }
            let preview = self.preview.get_or_insert_with(|| self.replay.start_preview().into());
            preview.emit(event, arrived, &mut self.replay, out);
        }
    }

    /// Emits the work of previewed events. Returns the start of the first one that has to wait.
    fn catch_up(
        &mut self,
        horizon: Horizon,
        may_wait: bool,
        out: &mut impl Timeline,
    ) -> Option<Nanos> {
        let mut preview = self.preview.take()?;
        while let Some(&Previewed { turn, ref event, .. }) = preview.peek() {
            let (arrival, must_wait) = self.readiness(event, turn, horizon);
            if may_wait && must_wait {
                self.preview = Some(preview);
                return Some(turn);
            }
            let Some(Previewed { event, outcome, .. }) = preview.pop() else { break };
            let out = &mut Remainder { out: &mut *out, outcome };
            match event {
                HostEvent::Call(mut call) => {
                    self.release_call(&mut call, arrival, Some(outcome), out)
                }
                HostEvent::GraphNode { thread, node, original, stack, .. } => {
                    self.replay.graph_node(thread, node, original, stack);
                }
                other => self.replay.event(&other, out),
            }
        }
        self.replay.end_preview(&preview);
        None
    }

    /// Returns whether an event's work has arrived, and whether the replay should wait before it
    /// goes on.
    #[inline]
    fn readiness(&self, event: &HostEvent, start: Nanos, horizon: Horizon) -> (Arrival, bool) {
        // Only a call can have work to wait for.
        let HostEvent::Call(call) = event else {
            return (Arrival::Certain, start >= horizon.now || lacks_allocations(event, horizon));
        };
        let arrival = self.arrival(call, horizon);
        let is_undecided = self.replay.collectives.calls.is_undecided(call);
        let waited = horizon.now.saturating_sub(start);
        let in_flight = (arrival == Arrival::InFlight || is_undecided) && waited < MAX_HOLD;
        (arrival, start >= horizon.now || in_flight)
    }

    #[inline]
    fn release_call(
        &mut self,
        call: &mut Call,
        arrival: Arrival,
        previewed: Option<PreviewOutcome>,
        out: &mut impl Timeline,
    ) {
        let mut dependency = call.dependency;
        if let Some(correlation) = call.correlation {
            self.backlog.take(correlation, &mut self.works);
            if !self.dependencies.is_empty() {
                dependency = self.dependencies.remove(&correlation).or(dependency);
            }
        }
        self.replay.call(call, dependency, &mut self.works, arrival, previewed, out);
        self.works.clear();
    }

    fn arrived_for(&self, call: &Call, horizon: Horizon) -> ArrivedRecords {
        let reported = call.correlation.and_then(|id| self.dependencies.get(&id).copied());
        ArrivedRecords {
            dependency: reported.or(call.dependency),
            has_work: call.correlation.is_some_and(|id| self.backlog.last_end(id).is_some()),
            is_complete: horizon.delivered.is_some_and(|delivered| call.time.end < delivered),
        }
    }

    fn arrival(&self, call: &Call, horizon: Horizon) -> Arrival {
        let Some(correlation) = call.correlation else { return Arrival::Likely };
        if !self.replay.expects_work(call) {
            return Arrival::Likely;
        }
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

/// Returns whether `event` is a failure whose holders are known only from the vendor's records,
/// some of which may be still to come.
#[inline]
fn lacks_allocations(event: &HostEvent, horizon: Horizon) -> bool {
    let HostEvent::Memory(MemoryEvent { time, change, .. }) = event else { return false };
    matches!(change, MemoryChange::Failed { totals: None, .. })
        && horizon.delivered.is_some_and(|delivered| delivered < *time)
}

/// Returns a key that sorts events which start together, so that one comes before those that it
/// encloses.
fn nesting(event: &HostEvent) -> impl Ord + use<> {
    match event {
        HostEvent::Call(call) => (Reverse(call.time.end), call.correlation),
        HostEvent::Slice(_) | HostEvent::HostSample(_) | HostEvent::Mark { .. } => {
            (Reverse(event.time().end), None)
        }
        HostEvent::RangeBegin { .. }
        | HostEvent::RangeEnd { .. }
        | HostEvent::RangeGap { .. }
        | HostEvent::NumberedRangeGap { .. }
        | HostEvent::Counter { .. }
        | HostEvent::Memory(_)
        | HostEvent::CounterSample(_)
        | HostEvent::GraphNode { .. }
        | HostEvent::Forward { .. }
        | HostEvent::Backward { .. }
        | HostEvent::Collectives { .. } => (Reverse(Nanos::MAX), None),
    }
}
