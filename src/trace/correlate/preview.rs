//! Emits host events ahead of the replay, while the replay waits for work that is late.
//!
//! A preview begins as a copy of the little that the replay knows about the host. It emits each
//! event with no links to the GPU, and keeps the events that the replay needs. The replay follows
//! those in the usual order and emits the rest. Once it has caught up, the preview is dropped.

use std::collections::VecDeque;

use super::callers::Callers;
use super::item::{CallLinks, EventRecord, FIRST_OF_SEVERAL, Item, Timeline, WorkId};
use super::ranges::Ranges;
use super::recent::Recent;
use super::replay::Replay;
use super::waiting_launch::WaitingLaunch;
use crate::trace::activity::{Call, CorrelationId, Dependency, EventId, HostEvent, Nanos, Role};

/// The state of the host as of the latest event that was emitted ahead of the replay.
pub struct Preview {
    pub callers: Callers,
    pub ranges: Ranges,
    /// The latest record of each event that was recorded since the preview began, and its time.
    records: Recent<EventId, (EventRecord, Nanos), 8192>,
    /// The events that the replay has yet to follow.
    queue: VecDeque<Previewed>,
    is_sorted: bool,
    /// The latest turn that was given to any event.
    last_turn: Nanos,
    launches_without_work: u64,
}

/// An event that the preview has emitted, and that the replay has yet to follow.
pub struct Previewed {
    /// The replay follows events in the order of this time, which is usually their start.
    pub turn: Nanos,
    pub event: HostEvent,
    pub outcome: PreviewOutcome,
}

/// What became of a call when the preview emitted it.
#[derive(Clone, Copy, Default)]
pub struct PreviewOutcome {
    /// Whether the call lay inside the capture range, if there is one.
    pub is_admitted: bool,
    /// Whether the sink took it, too.
    pub is_in_trace: bool,
    /// Whether it has an arrow for its first work.
    pub has_arrow: bool,
    /// Whether it counts as a launch without work until the replay reaches it.
    is_counted: bool,
}

/// What has arrived for a call, beside the call itself.
#[derive(Clone, Copy, Default)]
pub struct ArrivedRecords {
    pub dependency: Option<Dependency>,
    pub has_work: bool,
    /// Whether the source says that no more work will come.
    pub is_complete: bool,
}

impl Preview {
    pub fn new(callers: Callers, ranges: Ranges) -> Self {
        Self {
            callers,
            ranges,
            records: Recent::default(),
            queue: VecDeque::new(),
            is_sorted: true,
            last_turn: 0,
            launches_without_work: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn last_turn(&self) -> Nanos {
        self.last_turn
    }

    pub fn launches_without_work(&self) -> u64 {
        self.launches_without_work
    }

    /// Returns the launches that [`Self::launches_without_work`] counts.
    pub fn waiting_launches(&self) -> impl Iterator<Item = (CorrelationId, WaitingLaunch)> {
        self.queue.iter().filter_map(|previewed| match &previewed.event {
            HostEvent::Call(call) if previewed.outcome.is_counted => {
                Some((call.correlation?, WaitingLaunch::of(call)))
            }
            _ => None,
        })
    }

    /// Returns the events that the replay has yet to follow.
    pub fn events(&self) -> impl Iterator<Item = &HostEvent> {
        self.queue.iter().map(|previewed| &previewed.event)
    }

    /// Returns the event that the replay has to follow next.
    pub fn peek(&mut self) -> Option<&Previewed> {
        if !self.is_sorted {
            self.queue.make_contiguous().sort_by_key(|previewed| previewed.turn);
            self.is_sorted = true;
        }
        self.queue.front()
    }

    /// Takes the event that `peek` returned.
    pub fn pop(&mut self) -> Option<Previewed> {
        let previewed = self.queue.pop_front()?;
        self.launches_without_work -= u64::from(previewed.outcome.is_counted);
        Some(previewed)
    }

    pub fn emit(
        &mut self,
        mut event: HostEvent,
        arrived: ArrivedRecords,
        replay: &mut Replay,
        out: &mut impl Timeline,
    ) {
        let (mut turn, mut outcome) = (event.time().start, PreviewOutcome::default());
        match event {
            HostEvent::Call(ref mut call) => {
                replay.complete_stack(call);
                outcome = self.emit_call(call, arrived, replay, out);
                self.launches_without_work += u64::from(outcome.is_counted);
            }
            HostEvent::RangeBegin { .. }
            | HostEvent::RangeEnd { .. }
            | HostEvent::RangeGap { .. }
            | HostEvent::NumberedRangeGap { .. } => {
                // The replay meets the same failure, and counts it.
                let _ = self.ranges.follow(&event, out);
                // The replay has to pair beginnings and ends as they were emitted, even if one came
                // late.
                turn = turn.max(self.last_turn);
            }
            HostEvent::GraphNode { thread, time, ref mut stack, .. } => {
                *stack = replay.stack_of_node(thread, time, stack.as_ref());
            }
            // Nothing that these say depends on the GPU's work.
            HostEvent::Slice(_)
            | HostEvent::Mark { .. }
            | HostEvent::Counter { .. }
            | HostEvent::Memory(_)
            | HostEvent::CounterSample(_)
            | HostEvent::HostSample(_)
            | HostEvent::Collectives { .. }
            | HostEvent::Forward { .. }
            | HostEvent::Backward { .. } => return replay.event(&event, out),
        }
        self.is_sorted &= turn >= self.last_turn;
        self.last_turn = self.last_turn.max(turn);
        self.queue.push_back(Previewed { turn, event, outcome });
    }

    fn emit_call(
        &mut self,
        call: &mut Call,
        arrived: ArrivedRecords,
        replay: &mut Replay,
        out: &mut impl Timeline,
    ) -> PreviewOutcome {
        let mut links = CallLinks::default();
        let mut lacks_work = false;
        if !self.callers.is_nested(call) {
            let expects_work = self.callers.expects_work(call);
            self.callers.follow(call);
            let is_captured = self.callers.captures.holds(call);
            if call.status == 0 && !is_captured {
                replay.collectives.on_previewed_launch(call);
                links.waits_on = self.follow_events(call, arrived.dependency, replay);
            }
            let may_get_work = arrived.has_work || expects_work && !arrived.is_complete;
            if may_get_work || expects_work {
                let index = if may_get_work { FIRST_OF_SEVERAL } else { 0 };
                links.launched = call.correlation.map(|correlation| WorkId { correlation, index });
            }
            // A copy or a fill may need no work on the GPU.
            lacks_work = expects_work
                && !self.callers.captures.may_hold(call)
                && (call.role == Role::LaunchKernel
                    || call.role == Role::LaunchGraph && may_get_work);
        }
        let is_admitted = out.is_admitting();
        let is_in_trace = out.emit(Item::Call(call, links)).is_some();
        let has_arrow = links.launched.is_some_and(|last| last.index == FIRST_OF_SEVERAL);
        PreviewOutcome {
            is_admitted,
            is_in_trace,
            has_arrow,
            is_counted: lacks_work && is_in_trace,
        }
    }

    /// Returns the record of the event that `call` waits for, if it waits for one.
    fn follow_events(
        &mut self,
        call: &Call,
        dependency: Option<Dependency>,
        replay: &Replay,
    ) -> Option<EventRecord> {
        let (event, stream) = match dependency? {
            Dependency::RecordEvent { event, stream } => (event, Some(stream)),
            Dependency::RecordContextEvent { event, .. } => (event, None),
            Dependency::StreamWaitEvent { event, .. }
            | Dependency::ContextWaitEvent { event, .. }
            | Dependency::SynchronizeEvent(event) => {
                let (record, time) =
                    self.records.get(&event).copied().or_else(|| replay.latest_record(event))?;
                return if time <= call.time.start { Some(record) } else { None };
            }
            Dependency::SynchronizeStream(_)
            | Dependency::SynchronizeContext { .. }
            | Dependency::StreamMemoryOperation(_)
            | Dependency::LaunchGraph(_) => return None,
        };
        let record = EventRecord { stream, correlation: call.correlation };
        self.records.insert(event, (record, call.time.start));
        None
    }
}
