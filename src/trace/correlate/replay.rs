//! Follows the program's calls in order, and emits each with the work that it caused.

use super::annotations::Annotations;
use super::backlog::WorkBacklog;
use super::callers::Callers;
use super::collectives::Collectives;
use super::forward_stacks::ForwardStacks;
use super::graph_parts::GraphParts;
use super::item::{
    Anchor, CallLinks, EventRecord, FIRST_OF_SEVERAL, Item, Timeline, WorkId, WorkLinks,
};
use super::memory::MemoryLedger;
use super::memory_operations::MemoryOperations;
use super::overdue::Overdue;
use super::preview::{Preview, PreviewOutcome};
use super::python_calls::PythonCalls;
use super::ranges::Ranges;
use super::recent::Recent;
use super::source_lines::SourceLines;
use super::waiting_launch::WaitingLaunch;
use super::waits::Waits;
use crate::trace::activity::{
    Call, CorrelationId, Count, Counts, Dependency, EventId, HostEvent, Interval, Nanos, Role,
    SECOND, Stack, StreamId, ThreadId, Timing, Work, WorkKind,
};

/// Clocks disagree by microseconds. Work this far ahead of its launch has a wrong time.
const MAX_SKEW: Nanos = SECOND;

/// Whether all of a launch's work is here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// The source says that all of the work has been delivered.
    Certain,
    /// The work looks complete, but more may come.
    Likely,
    /// Some of the work is still to come.
    InFlight,
}

/// The state of the program as of the latest call that was followed: its streams, events and
/// ranges.
#[derive(Default)]
pub struct Replay {
    pub counts: Counts,
    pub memory: MemoryLedger,
    waits: Waits,
    pub ranges: Ranges,
    annotations: Annotations,
    forward_stacks: ForwardStacks,
    python_calls: PythonCalls,
    graph_parts: GraphParts,
    source_lines: SourceLines,
    pub collectives: Collectives,
    memory_operations: MemoryOperations,
    pub callers: Callers,
    overdue: Overdue,
    /// These kernels were emitted before their launch arrived, as happens when the launching thread
    /// is preempted in the call. Such a launch does not lack work.
    early_kernels: Recent<CorrelationId, (), 4096>,
    ids_made: u64,
    /// When the recording stopped, which is where unfinished work is made to end.
    stopped_at: Nanos,
    /// Work that starts later than this is left out, unless its launch is in the recording.
    ended_at: Option<Nanos>,
}

impl Replay {
    pub fn end_at(&mut self, end: Nanos) {
        self.ended_at = Some(end);
    }

    pub fn stop_at(&mut self, end: Nanos) {
        self.stopped_at = end;
    }

    pub fn finish(&mut self, out: &mut impl Timeline) {
        self.memory.finish(out);
        self.ranges.finish(out);
    }

    pub fn expects_work(&self, call: &Call) -> bool {
        self.callers.expects_work(call)
    }

    pub fn start_preview(&self) -> Preview {
        Preview::new(self.callers.clone(), self.ranges.for_preview())
    }

    /// Takes over from a preview, after following all its events.
    pub fn end_preview(&mut self, preview: &Preview) {
        self.ranges.take_over_from(&preview.ranges);
    }

    pub fn latest_record(&self, event: EventId) -> Option<(EventRecord, Nanos)> {
        self.waits.latest_record(event)
    }

    /// Returns how many launches have had no work, although it may still come. `counts` has the
    /// launches whose work can no longer come.
    pub fn overdue_launches(&self) -> u64 {
        self.overdue.launches_without_work()
    }

    /// Returns the launches that [`Self::overdue_launches`] counts.
    pub fn waiting_launches(&self) -> impl Iterator<Item = (CorrelationId, WaitingLaunch)> {
        self.overdue.waiting_launches()
    }

    /// Notes that a launch which returned before `delivered` can get only the work in `backlog`.
    pub fn settle_overdue(&mut self, delivered: Nanos, backlog: &WorkBacklog) {
        self.counts[Count::LaunchesWithoutWork] += self.overdue.settle(delivered, backlog);
    }

    /// Follows a host event that has no GPU work, and emits the item that it becomes, if any.
    pub fn event(&mut self, event: &HostEvent, out: &mut impl Timeline) {
        let item = match *event {
            HostEvent::Call(ref call) => Item::Call(call, CallLinks::default()),
            HostEvent::Slice(ref slice) => {
                self.annotations.follow(slice);
                self.python_calls.follow(slice, &mut self.forward_stacks);
                Item::Slice(slice)
            }
            HostEvent::Mark { ref place, time, ref name, ref category, ref args } => {
                Item::Mark { place, time, name, category: category.as_deref(), args }
            }
            HostEvent::Counter { time, ref name, value } => Item::Counter { time, name, value },
            HostEvent::CounterSample(sample) => {
                self.memory.on_counter_sample(sample);
                Item::CounterSample(sample)
            }
            HostEvent::HostSample(ref sample) => Item::HostSample(sample),
            HostEvent::Memory(ref event) => {
                let stack = match event.thread {
                    Some(thread) if event.change.has_stack() => {
                        self.full_stack(thread, event.time, event.stack.as_ref())
                    }
                    _ => None,
                };
                return self.memory.follow(event, stack, out);
            }
            HostEvent::RangeBegin { .. }
            | HostEvent::RangeEnd { .. }
            | HostEvent::RangeGap { .. }
            | HostEvent::NumberedRangeGap { .. } => {
                if let Err(count) = self.ranges.follow(event, out) {
                    self.counts[count] += 1;
                }
                return;
            }
            HostEvent::GraphNode { thread, time, node, original, ref stack } => {
                let stack = self.stack_of_node(thread, time, stack.as_ref());
                return self.graph_node(thread, node, original, stack);
            }
            HostEvent::Forward { thread, time, node, ref stack } => {
                return self.forward_stacks.on_forward(thread, time, node, stack);
            }
            HostEvent::Backward { thread, time, ref name, node } => {
                return self.forward_stacks.on_backward(thread, time, name, node);
            }
            // The correlator hands these on as they arrive, ahead of the replay.
            HostEvent::Collectives { .. } => return,
        };
        out.emit(item);
    }

    pub fn stack_of_node(
        &mut self,
        thread: ThreadId,
        time: Nanos,
        own: Option<&Stack>,
    ) -> Option<Stack> {
        self.forward_stacks.of_call(thread, time, own)
    }

    /// Follows the creation of a graph's node. `stack` is what `stack_of_node` returned for it.
    pub fn graph_node(
        &mut self,
        thread: ThreadId,
        node: u64,
        original: Option<u64>,
        stack: Option<Stack>,
    ) {
        self.graph_parts.on_graph_node(node, original, stack);
        self.collectives.on_graph_node(thread, node, original);
        self.ranges.on_graph_node(thread, node, original);
    }

    /// Gives `call` its full stack. This is done once, before the call is emitted.
    #[inline]
    pub fn complete_stack(&mut self, call: &mut Call) {
        call.stack = self.full_stack(call.thread, call.time.start, call.stack.as_ref());
    }

    /// Returns the stack of what `thread` did at `time`, given the frames that were recorded there.
    #[inline]
    fn full_stack(&mut self, thread: ThreadId, time: Nanos, own: Option<&Stack>) -> Option<Stack> {
        let in_file = self.python_calls.stack_at(thread, time);
        self.forward_stacks.of_call(thread, time, own.or(in_file))
    }

    /// Emits `call`, and then the `works` that it launched.
    pub fn call(
        &mut self,
        call: &mut Call,
        dependency: Option<Dependency>,
        works: &mut Vec<Work>,
        arrival: Arrival,
        previewed: Option<PreviewOutcome>,
        out: &mut impl Timeline,
    ) {
        let mut links = CallLinks::default();
        if works.is_empty() && self.callers.is_nested(call) {
            out.emit(Item::Call(call, links));
            return;
        }
        let expects_work = self.expects_work(call);
        self.callers.follow(call);
        if call.role == Role::ChangeContext && !call.name.contains("Create") {
            // The context's memory goes with it, and no record says so.
            self.memory.note_loss();
        }
        let is_resolved = self.follow(call, dependency, &mut links);
        let lacks_work = expects_work && works.is_empty() && !self.callers.captures.may_hold(call);
        if arrival == Arrival::InFlight {
            self.waits.on_launch_to_unknown_stream(call.time.start);
            self.overdue.add(call, self.ranges.innermost(call.thread));
        }

        self.collectives.on_launch(call, works, self.callers.captures.holds(call));
        for work in works.extract_if(.., |work| !has_plausible_time(work, call)) {
            self.waits.on_work(&work, call.time.start, None);
            self.counts[Count::LostUntimed] += 1;
            links.untimed += 1;
        }
        // Index 0 is kept for any of a graph's work that arrives after the wait for it is over.
        let first_index = match previewed {
            None => u32::from(works.len() > 1 || call.role == Role::LaunchGraph),
            Some(PreviewOutcome { has_arrow: true, .. }) => FIRST_OF_SEVERAL,
            // The launch was emitted with no arrow, so all of them start at the `LateWork`.
            Some(_) => FIRST_OF_SEVERAL + 1,
        };
        let last_index = (first_index + works.len() as u32).saturating_sub(1);
        let correlation = match (arrival, works.len()) {
            // Nothing will look for the vendor's id, and consecutive ones compress better.
            (Arrival::Certain, 1) if first_index == 0 => Some(self.make_id()),
            (_, 0) if !expects_work => None,
            _ => call.correlation,
        };
        links.launched = correlation.map(|correlation| WorkId { correlation, index: last_index });
        links.gpu_time = self.graph_parts.weigh(works);
        // Calls outside a capture range are followed too, but are not the trace's to count.
        if out.emit(Item::Call(call, links)).is_some() {
            self.counts[Count::UnresolvedWaits] += u64::from(!is_resolved);
            if lacks_work {
                self.count_without_work(call, arrival);
            }
        }
        self.graph_parts.emit(call, out);

        let Some(correlation) = correlation else { return };
        let graph_stream = graph_stream(dependency, works);
        for (index, work) in (first_index..).zip(&mut *works) {
            self.launched_work(call, work, WorkId { correlation, index }, graph_stream, out);
        }
        // A Level Zero launch names an event itself, which then stands for the launch's own work.
        if let Some(Dependency::RecordEvent { event, stream }) = dependency {
            let stream = works.last().map_or(stream, |work| work.stream);
            self.follow(call, Some(Dependency::RecordEvent { event, stream }), &mut links);
        }
    }

    /// Counts a launch that has no work. A copy or a fill is not counted, since it may need no work
    /// on the GPU. Nor is a graph whose work has all been delivered, since it may have had none.
    fn count_without_work(&mut self, call: &Call, arrival: Arrival) {
        if call.correlation.is_some_and(|id| self.early_kernels.remove(&id).is_some()) {
            return;
        }
        let is_missing = match (call.role, arrival) {
            (Role::LaunchKernel | Role::LaunchGraph, Arrival::InFlight) => {
                !self.overdue.count(call)
            }
            (role, _) => role == Role::LaunchKernel,
        };
        self.counts[Count::LaunchesWithoutWork] += u64::from(is_missing);
    }

    /// Applies what a call records or waits for. Returns false for a wait whose other end is not
    /// known.
    fn follow(
        &mut self,
        call: &Call,
        dependency: Option<Dependency>,
        links: &mut CallLinks,
    ) -> bool {
        match dependency {
            _ if call.status != 0 => true,
            Some(dependency) if !self.callers.captures.holds(call) => {
                if let Dependency::StreamMemoryOperation(stream) = dependency {
                    self.memory_operations.on_operation(stream);
                }
                self.waits.on_call(call, dependency, links).is_ok()
            }
            _ => !call.role.waits(),
        }
    }

    fn launched_work(
        &mut self,
        call: &Call,
        work: &mut Work,
        id: WorkId,
        graph_stream: Option<StreamId>,
        out: &mut impl Timeline,
    ) {
        self.memory_operations.on_work(work);
        let mut replay_stream = None;
        if let Some(shown_on) = graph_stream
            && work.graph.is_some()
        {
            replay_stream = Some(std::mem::replace(&mut work.stream, shown_on).number);
        }
        self.bound_unfinished(work, call.time.end);

        let awaited = &self.waits.awaited_by(work);
        let range = (self.ranges.owner(Some(call.thread), work))
            .or_else(|| self.annotations.innermost(call.thread, call.time.start));
        let (captured_at, captured_under) = self.graph_parts.part_of(work).unzip();
        let source_line = self.source_lines.of(captured_under.or(call.stack.as_ref()));
        let links = WorkLinks {
            id,
            with_launch: true,
            awaited,
            range,
            captured_at,
            source_line,
            replay_stream,
        };
        let anchor: Option<Anchor> = out.emit(Item::Work(work, links));
        let is_inverted = anchor.is_some() && work.time.start < call.time.start;
        self.counts[Count::Inversions] += u64::from(is_inverted);
        self.waits.on_work(work, call.time.start, anchor);
        self.ranges.cover(call.thread, work, out);
    }

    /// Emits work whose launch came before the recording, was left out, or is already written.
    pub fn work_without_launch(&mut self, mut work: Work, out: &mut impl Timeline) {
        self.collectives.on_work_without_launch(&mut work);
        let was_counted = work.correlation.is_some_and(|id| self.overdue.on_work(id));
        if work.timing == Timing::Untimed {
            self.counts[Count::LostUntimed] += 1;
            return;
        }
        let launch = work.correlation.and_then(|id| self.overdue.get(id).cloned());
        let launched = launch.as_ref().map_or(self.stopped_at, |launch| launch.returned_at);
        self.bound_unfinished(&mut work, launched);
        if launch.is_none() && self.ended_at.is_some_and(|end| work.time.start > end) {
            return;
        }
        // The kernel may belong to a launch that was counted as having no work, or to one yet to
        // come.
        if work.kind == WorkKind::Kernel && !was_counted {
            let missing = &mut self.counts[Count::LaunchesWithoutWork];
            if *missing > 0 {
                *missing -= 1;
            } else if let Some(correlation) = work.correlation {
                self.early_kernels.insert(correlation, ());
            }
        }
        let correlation = work.correlation.unwrap_or_else(|| self.make_id());
        let launch_range = launch.as_ref().and_then(|launch| launch.range.as_ref());
        let launch_stack = launch.as_ref().and_then(|launch| launch.stack.as_ref());
        let (captured_at, captured_under) = self.graph_parts.part_of(&work).unzip();
        let links = WorkLinks {
            id: WorkId { correlation, index: 0 },
            with_launch: false,
            awaited: &[],
            range: self.ranges.owner(None, &work).or(launch_range),
            captured_at,
            source_line: self.source_lines.of(captured_under.or(launch_stack)),
            replay_stream: None,
        };
        let anchor = out.emit(Item::Work(&work, links));
        if work.timing == Timing::Unfinished {
            self.waits.on_work(&work, self.stopped_at, anchor);
        }
    }

    fn make_id(&mut self) -> CorrelationId {
        self.ids_made += 1;
        CorrelationId::ours(self.ids_made)
    }

    /// Shows unfinished work from the earliest that it can have started until the stop.
    fn bound_unfinished(&mut self, work: &mut Work, launched: Nanos) {
        if work.timing == Timing::Unfinished {
            self.counts[Count::Unfinished] += 1;
            let earliest = launched.max(self.waits.busy_until(work.stream));
            let start = if work.time.start == 0 { earliest } else { work.time.start };
            work.time = Interval::new(start, self.stopped_at.max(start));
        }
    }
}

fn has_plausible_time(work: &Work, launch: &Call) -> bool {
    match work.timing {
        Timing::Measured => launch.time.start.saturating_sub(work.time.start) < MAX_SKEW,
        Timing::Unfinished => true,
        Timing::Untimed => false,
    }
}

/// Returns the one stream on which to show a replay that the driver spreads over many. That is the
/// launch's stream, which is also where the graph's first node runs.
fn graph_stream(dependency: Option<Dependency>, works: &[Work]) -> Option<StreamId> {
    if let Some(Dependency::LaunchGraph(stream)) = dependency {
        return Some(stream);
    }
    works.iter().filter_map(|work| Some((work.graph?, work.stream))).min().map(|(_, stream)| stream)
}
