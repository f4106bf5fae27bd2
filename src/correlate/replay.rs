//! Follows the program's calls in order, and draws each with what it caused.

use rustc_hash::FxHashMap;

use super::annotations::Annotations;
use super::captures::Captures;
use super::collectives::Collectives;
use super::graph_parts::GraphParts;
use super::item::{Anchor, CallLinks, Item, Timeline, WorkId, WorkLinks};
use super::origins::Origins;
use super::python_calls::PythonCalls;
use super::ranges::Ranges;
use super::recent::Recent;
use super::waits::Waits;
use crate::activity::{
    Call, CorrelationId, Count, Counts, Dependency, DeviceId, HostEvent, Interval, Nanos, Role,
    SECOND, StreamId, ThreadId, Timing, Work, WorkKind,
};

/// Clocks disagree by microseconds. Work this far ahead of its launch has a wrong time.
const MAX_SKEW: Nanos = SECOND;

/// Whether all of a launch's work is here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// The source says so.
    Certain,
    /// It looks so, but more may come.
    Likely,
    InFlight,
}

#[derive(Default)]
pub struct Replay {
    pub counts: Counts,
    waits: Waits,
    ranges: Ranges,
    annotations: Annotations,
    origins: Origins,
    python_calls: PythonCalls,
    graph_parts: GraphParts,
    collectives: Collectives,
    /// Each thread's latest call, inside which a runtime may go on to call its driver.
    outer: Recent<ThreadId, Outer, 1024>,
    /// When the launches returned that were drawn before their work had arrived.
    overdue: Recent<CorrelationId, Nanos, 4096>,
    captures: Captures,
    allocated: FxHashMap<DeviceId, i64>,
    ids_made: u64,
    stopped_at: Nanos,
    /// Work that starts later than this is left out, unless its launch is in.
    ended_at: Option<Nanos>,
}

struct Outer {
    correlation: Option<CorrelationId>,
    end: Nanos,
    launches: bool,
}

impl Replay {
    pub fn end_at(&mut self, end: Nanos) {
        self.ended_at = Some(end);
    }

    pub fn stop_at(&mut self, end: Nanos) {
        self.stopped_at = end;
    }

    pub fn finish(&mut self, out: &mut impl Timeline) {
        self.ranges.finish(out);
    }

    pub fn expects_work(&self, call: &Call) -> bool {
        call.role.launches()
            && call.status == 0
            && !self.captures.holds(call)
            && !self.is_nested(call)
    }

    /// Whether `call` is the driver call that a runtime call, already seen, made to do its work.
    fn is_nested(&self, call: &Call) -> bool {
        call.correlation.is_some()
            && self.around(call).is_some_and(|outer| outer.correlation == call.correlation)
    }

    fn around(&self, call: &Call) -> Option<&Outer> {
        self.outer.get(&call.thread).filter(|outer| call.time.end <= outer.end)
    }

    pub fn event(&mut self, event: &HostEvent, out: &mut impl Timeline) {
        let item = match *event {
            HostEvent::Call(ref call) => Item::Call(call, CallLinks::default()),
            HostEvent::Slice(ref slice) => {
                self.annotations.follow(slice);
                self.python_calls.follow(slice, &mut self.origins);
                Item::Slice(slice)
            }
            HostEvent::Mark { ref place, time, ref name, ref category, ref args } => {
                Item::Mark { place, time, name, category: category.as_deref(), args }
            }
            HostEvent::Counter { time, ref name, value } => Item::Counter { time, name, value },
            HostEvent::Reading(reading) => Item::Reading(reading),
            HostEvent::Allocation { time, device, bytes } => {
                let total = self.allocated.entry(device).or_default();
                *total = total.saturating_add(bytes);
                Item::Memory { time, device, bytes: *total }
            }
            HostEvent::RangeBegin { thread, time, ref id, ref name, ref args } => {
                let begun = self.ranges.begin(thread, time, id, name, args, out);
                return self.count_failure(begun);
            }
            HostEvent::RangeEnd { thread, time, ref id, ref args } => {
                let ended = self.ranges.end(thread, time, id, args, out);
                return self.count_failure(ended);
            }
            HostEvent::RangeGap { thread, time, ref domain, ended, begun } => {
                return self.ranges.bridge_gap(thread, time, domain, [ended, begun], out);
            }
            HostEvent::NumberedRangeGap { time } => return self.ranges.end_all_numbered(time, out),
            HostEvent::GraphNode { thread, time, node, original, ref stack } => {
                let stack = self.origins.of_call(thread, time, stack.as_ref());
                self.graph_parts.on_node(node, original, stack);
                self.collectives.on_graph_node(thread, node, original);
                return self.ranges.on_graph_node(thread, node, original);
            }
            HostEvent::Forward { thread, time, node, ref stack } => {
                return self.origins.on_forward(thread, time, node, stack);
            }
            HostEvent::Backward { thread, time, ref name, node } => {
                return self.origins.on_backward(thread, time, name, node);
            }
            HostEvent::Collectives { thread, ref batch, .. } => {
                return self.collectives.on_batch(thread, batch);
            }
        };
        out.draw(item);
    }

    fn count_failure(&mut self, result: Result<(), Count>) {
        if let Err(count) = result {
            self.counts[count] += 1;
        }
    }

    /// Draws `call` and then `works`, which it launched.
    pub fn call(
        &mut self,
        call: &mut Call,
        dependency: Option<Dependency>,
        works: &mut Vec<Work>,
        arrival: Arrival,
        out: &mut impl Timeline,
    ) {
        let in_file = self.python_calls.stack_at(call.thread, call.time.start);
        call.stack =
            self.origins.of_call(call.thread, call.time.start, call.stack.as_ref().or(in_file));
        let mut links = CallLinks::default();
        if works.is_empty() && self.is_nested(call) {
            out.draw(Item::Call(call, links));
            return;
        }
        let expects_work = self.expects_work(call);
        let launches = call.role.launches();
        // A launch stays the outer call, since it may make other driver calls before it launches.
        if launches || !self.around(call).is_some_and(|outer| outer.launches) {
            let outer = Outer { correlation: call.correlation, end: call.time.end, launches };
            self.outer.insert(call.thread, outer);
        }
        let is_resolved = self.follow(call, dependency, &mut links);
        let lacks_work = call.role == Role::LaunchKernel
            && expects_work
            && works.is_empty()
            && !self.captures.may_hold(call);
        if arrival == Arrival::InFlight {
            self.waits.on_launch_to_unknown_stream(call.time.start);
            call.correlation.inspect(|&id| self.overdue.insert(id, call.time.end));
        }

        self.collectives.on_launch(call, works, self.captures.holds(call));
        for work in works.extract_if(.., |work| !is_drawable(work, call)) {
            self.waits.on_work(&work, call.time.start, None);
            self.counts[Count::LostUntimed] += 1;
            links.untimed += 1;
        }
        // Index 0 is kept for any of a graph's work that arrives after its launch is written.
        let first_index = u32::from(works.len() > 1 || call.role == Role::LaunchGraph);
        let last_index = (first_index + works.len() as u32).saturating_sub(1);
        let correlation = match (arrival, works.len()) {
            // Nothing will look for the vendor's id, and consecutive ones compress better.
            (Arrival::Certain, 1) if call.role != Role::LaunchGraph => Some(self.make_id()),
            (_, 0) if !expects_work => None,
            _ => call.correlation,
        };
        links.launched = correlation.map(|correlation| WorkId { correlation, index: last_index });
        links.gpu_time = self.graph_parts.weigh(works);
        // Calls outside a capture range are followed too, but are not the trace's to count.
        if out.draw(Item::Call(call, links)).is_some() {
            self.counts[Count::UnresolvedWaits] += u64::from(!is_resolved);
            self.counts[Count::LaunchesWithoutWork] += u64::from(lacks_work);
        }
        self.graph_parts.draw(call, out);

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

    /// Returns false for a wait whose other end is not known.
    fn follow(
        &mut self,
        call: &Call,
        dependency: Option<Dependency>,
        links: &mut CallLinks,
    ) -> bool {
        self.captures.follow(call);
        match dependency {
            _ if call.status != 0 => true,
            Some(dependency) if !self.captures.holds(call) => {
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
        let replay_stream = graph_stream.filter(|_| work.graph.is_some());
        let replay_stream = replay_stream.map(|to| std::mem::replace(&mut work.stream, to).number);
        self.bound_unfinished(work, call.time.end);

        let awaited = &self.waits.awaited_by(work);
        let range = (self.ranges.owner(Some(call.thread), work))
            .or_else(|| self.annotations.innermost(call.thread, call.time.start));
        let captured_at = self.graph_parts.name_of(work);
        let links = WorkLinks { id, with_launch: true, awaited, range, captured_at, replay_stream };
        let anchor: Option<Anchor> = out.draw(Item::Work(work, links));
        let is_inverted = anchor.is_some() && work.time.start < call.time.start;
        self.counts[Count::Inversions] += u64::from(is_inverted);
        self.waits.on_work(work, call.time.start, anchor);
        self.ranges.cover(call.thread, work, out);
    }

    /// Work whose launch came before the recording, was left out, or is already written.
    pub fn work_without_launch(&mut self, mut work: Work, out: &mut impl Timeline) {
        self.collectives.on_work_without_launch(&mut work);
        if work.timing == Timing::Untimed {
            self.counts[Count::LostUntimed] += 1;
            return;
        }
        let launched = work.correlation.and_then(|id| self.overdue.get(&id).copied());
        self.bound_unfinished(&mut work, launched.unwrap_or(self.stopped_at));
        if launched.is_none() && self.ended_at.is_some_and(|end| work.time.start > end) {
            return;
        }
        if work.kind == WorkKind::Kernel {
            let missing = &mut self.counts[Count::LaunchesWithoutWork];
            *missing = missing.saturating_sub(1);
        }
        let correlation = work.correlation.unwrap_or_else(|| self.make_id());
        let links = WorkLinks {
            id: WorkId { correlation, index: 0 },
            with_launch: false,
            awaited: &[],
            range: self.ranges.owner(None, &work),
            captured_at: self.graph_parts.name_of(&work),
            replay_stream: None,
        };
        let anchor = out.draw(Item::Work(&work, links));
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

fn is_drawable(work: &Work, launch: &Call) -> bool {
    match work.timing {
        Timing::Measured => launch.time.start.saturating_sub(work.time.start) < MAX_SKEW,
        Timing::Unfinished => true,
        Timing::Untimed => false,
    }
}

/// The one stream on which to show a replay that the driver spreads over many:
/// the launch's, which is also where the graph's first node runs.
fn graph_stream(dependency: Option<Dependency>, works: &[Work]) -> Option<StreamId> {
    if let Some(Dependency::LaunchGraph(stream)) = dependency {
        return Some(stream);
    }
    works.iter().filter_map(|work| Some((work.graph?, work.stream))).min().map(|(_, stream)| stream)
}
