//! Blames each moment in which a worker's GPU computed nothing on one thing.
//!
//! The hard part is a host that launches late. A healthy host runs ahead of its GPU, and that lead
//! hides its slow moments. A call that blocks for 10 ms takes that much of the lead away, so it is
//! blamed for up to 10 ms of the lateness that follows it.

use std::cmp::Reverse;
use std::mem;

use super::idle::{self, Gap, GapExplainer, IdleCause};
use super::overlap::Overlap;
use super::suspect::{Suspect, is_loading_range};
use super::view::View;
use super::waste::{Blame, MIN_STALL, Waste, WasteTotals};
use super::worker::Worker;
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::call_tree::StackId;
use crate::analysis::tables::kinds::SetupCall;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{CallRow, ProcessRow, Tables, UNKNOWN_BYTES, WorkRow};
use crate::trace::activity::{Direction, Interval, MILLISECOND, Nanos, ThreadId};

/// Work that waits for longer than this after its launch is not merely on its way to the GPU.
const MIN_HELD_BACK: Nanos = MILLISECOND / 2;
/// A copy costs only what the wait for it costs, unless it has this size. Where the trace gives no
/// size, the copy must last this long instead.
const LARGE_COPY_BYTES: u64 = 128 << 10;
const LARGE_COPY_TIME: Nanos = 20_000;

/// Returns all the wasted time in a worker's steps.
pub fn attribute_waste<'v>(view: &'v View<'v>, worker: &Worker<'v>) -> WasteTotals {
    let mut attributor = Attributor::new(view.tables, worker);
    let explainer = GapExplainer::new(view, worker.list);
    for span in worker.steps.unbroken_spans() {
        attributor.begin_window(worker.list.window_at(span.start));
        for gap in idle::gaps_in_span(view, worker.list, span) {
            attributor.attribute_gap(gap, &explainer);
        }
    }
    let mut totals = attributor.totals;
    let overlap = Overlap::of(view, view.works_in_scope(worker.list));
    for &(time, kernel) in overlap.communication.entries() {
        let blame = Blame::on_work(Waste::ExposedCommunication, kernel);
        overlap.for_each_exposed(time, |part| totals.add_to_steps(&worker.steps, part, blame));
    }
    totals
}

/// Goes through one worker's gaps in order of time.
struct Attributor<'a, 'v> {
    tables: &'a Tables,
    worker: &'a Worker<'v>,
    process: &'a ProcessRow,
    totals: WasteTotals,
    /// These calls are themselves to blame for any lateness while they last.
    slow_calls: IntervalMap<Blame>,
    /// These calls took the host's lead away and have not been reached yet. The earliest is last.
    blocking_calls: Vec<(Interval, Blame)>,
    /// How much lateness the blocking calls so far can still be blamed for, and the latest of them.
    lost_lead: Nanos,
    last_blocking_call: Option<Blame>,
    uploads: Vec<Upload>,
    /// In these parts of the current gap, the host had not launched the next kernel yet.
    late_parts: Vec<Interval>,
    /// These parts are short waits after the launch. They count against the host only if it was
    /// also late, because a host with a lead would have hidden them.
    queued_parts: Vec<Interval>,
}

/// A copy from the host to the GPU.
struct Upload {
    launched: Nanos,
    bytes: u64,
}

/// The longest time in a gap for which the launching thread slept, and the thread that woke it.
type LongestSleep = Option<(Nanos, ThreadId)>;

impl<'a, 'v> Attributor<'a, 'v> {
    fn new(tables: &'a Tables, worker: &'a Worker<'v>) -> Self {
        let process = &tables.processes[worker.process];
        let (mut slow_calls, mut uploads) = (Vec::new(), Vec::new());
        for call in &process.calls {
            let copy = tables.work_at(call.work).filter(|work| tables.type_of(work).is_transfer());
            if let Some(copy) = copy
                && tables.type_of(copy).copies(Direction::HostToDevice)
            {
                uploads.push(Upload { launched: call.time.start, bytes: copy.bytes });
            }
            if !tables.thread_of(call).launches_kernels {
                continue;
            }
            let blame = match (tables.call_type_of(call).setup, copy) {
                (Some(SetupCall::Allocation), _) => Blame::on_call(Waste::Allocation, call),
                (Some(SetupCall::ModuleLoad), _) => Blame::on_call(Waste::ModuleLoad, call),
                (None, Some(copy)) if is_large(copy) && tables.type_of(copy).is_pageable() => {
                    Blame::on_work(Waste::PageableCopy, copy)
                }
                (None, _) => continue,
            };
            slow_calls.push((call.time, blame));
        }
        let syncs = worker.syncs.iter().filter(|sync| sync.holds_launches);
        let syncs =
            syncs.map(|sync| (sync.time, Blame::on_call(Waste::Synchronization, sync.call)));
        let mut blocking_calls = Vec::from_iter(syncs.chain(slow_calls.iter().copied()));
        blocking_calls.sort_by_key(|&(time, blame)| Reverse((time.start, blame.waste)));
        Self {
            tables,
            worker,
            process,
            totals: WasteTotals::new(&worker.steps),
            slow_calls: IntervalMap::new(slow_calls),
            blocking_calls,
            lost_lead: 0,
            last_blocking_call: None,
            uploads,
            late_parts: Vec::new(),
            queued_parts: Vec::new(),
        }
    }

    /// A call before a pause in the recording cannot be blamed for what happens after it.
    fn begin_window(&mut self, window: Interval) {
        while self.blocking_calls.pop_if(|(time, _)| time.start < window.start).is_some() {}
        (self.lost_lead, self.last_blocking_call) = (0, None);
    }

    #[inline]
    fn attribute_gap(&mut self, gap: Gap<'v>, explainer: &GapExplainer<'v, '_>) {
        let tables = self.tables;
        let mut longest_sleep: LongestSleep = None;
        let on_next_kernel = |waste| match gap.next {
            Some(next) => Blame::on_work(waste, next),
            None => Blame { waste, suspect: Suspect::Range(RangeNode::ROOT), stack: StackId::ROOT },
        };
        explainer.explain(gap, |time, cause| match cause {
            IdleCause::HostLate(status) => {
                // Launching threads wake each other all the time, as autograd's and its caller do.
                if let Some(waker) = status.woken_by
                    && !tables.schedule.launches_kernels(waker)
                {
                    longest_sleep = longest_sleep.max(Some((time.duration(), waker)));
                }
                self.late_parts.push(time);
            }
            // A copy within the GPU, or a fill, is useful work like any kernel.
            IdleCause::Copy(Some(copy)) if !tables.type_of(copy).is_transfer() => {}
            IdleCause::Copy(Some(copy)) if is_large(copy) => {
                let is_pageable = tables.type_of(copy).is_pageable();
                let waste = if is_pageable { Waste::PageableCopy } else { Waste::ExposedCopy };
                self.attribute(time, Blame::on_work(waste, copy));
            }
            IdleCause::OtherProcess => self.attribute(time, on_next_kernel(Waste::OtherProcess)),
            IdleCause::NoLaunch => {}
            IdleCause::Copy(_)
            | IdleCause::OtherStream
            | IdleCause::UnknownEvent
            | IdleCause::Latency => {
                if time.duration() >= MIN_HELD_BACK {
                    self.attribute(time, on_next_kernel(Waste::HeldBack));
                } else {
                    self.queued_parts.push(time);
                }
            }
        });
        if !self.late_parts.is_empty() {
            self.attribute_lateness(gap, longest_sleep);
        }
        self.queued_parts.clear();
    }

    fn attribute_lateness(&mut self, gap: Gap<'_>, longest_sleep: LongestSleep) {
        let steps = &self.worker.steps;
        while let Some((time, blame)) =
            self.blocking_calls.pop_if(|(time, _)| time.start < gap.time.end)
        {
            self.lost_lead = self.lost_lead.saturating_add(time.duration()).min(steps.median);
            self.last_blocking_call = Some(blame);
        }
        // The parts in slow calls go to those calls, and the rest is the host's own lateness.
        let (mut parts, mut in_slow_calls) = (mem::take(&mut self.queued_parts), Vec::new());
        for time in self.late_parts.drain(..) {
            self.slow_calls.split(time, |time, call| match call {
                Some(blame) => in_slow_calls.push((time, blame)),
                None => parts.push(time),
            });
        }
        for (time, blame) in in_slow_calls {
            self.lost_lead = self.lost_lead.saturating_sub(time.duration());
            self.attribute(time, blame);
        }

        let lateness: Nanos = parts.iter().map(|part| part.duration()).sum();
        let next_launch = gap.next.and_then(|next| self.tables.launch_of(next));
        let (waste, suspect) = match longest_sleep {
            _ if lateness < MIN_STALL => {
                let range = gap.next.map_or(RangeNode::ROOT, |next| next.range);
                (Waste::LaunchBound, Suspect::Range(range))
            }
            Some((slept, waker)) if slept * 2 >= lateness => {
                (Waste::InputStall, Suspect::Thread(waker))
            }
            _ => self.classify_stall(gap.time, next_launch, lateness),
        };
        let stack = next_launch.map_or(StackId::ROOT, |launch| launch.stack);
        let blame = Blame { waste, suspect, stack };
        let mut stacks_around = [StackId::ROOT, stack];
        if lateness >= MIN_STALL
            && self.compares_ranks()
            && let Some(stacks) =
                next_launch.and_then(|launch| self.longest_silence(gap.time, launch))
        {
            stacks_around = stacks;
        }
        for &part in &parts {
            let [before, after] = stacks_around;
            self.add_for_rank_comparison(part, Blame { stack: after, ..blame }, before);
            // An earlier blocking call is not blamed for an input stall. That would have happened
            // anyway, because no lead lasts for long if input comes more slowly than it is used.
            let lead =
                if waste == Waste::InputStall { 0 } else { self.lost_lead.min(part.duration()) };
            let lead_end = part.start + lead;
            if lead > 0
                && let Some(call) = self.last_blocking_call
            {
                self.totals.add_to_steps(steps, Interval::new(part.start, lead_end), call);
            }
            self.totals.add_to_steps(steps, Interval::new(lead_end, part.end), blame);
            self.lost_lead = self.lost_lead.saturating_sub(part.duration());
        }
        // The allocation is kept for the next gap.
        self.queued_parts = parts;
    }

    /// Tells a stall for input from any other, where the scheduler's events do not.
    fn classify_stall(
        &self,
        gap: Interval,
        next_launch: Option<&CallRow>,
        lateness: Nanos,
    ) -> (Waste, Suspect) {
        let (tree, range) = (&self.tables.ranges, self.range_around(gap));
        if let Some(loader) = tree.ancestry(range).find(|&node| is_loading_range(tree.name(node))) {
            return (Waste::InputStall, Suspect::Range(loader));
        }
        // The stall ends with the launch. A shared GPU may start the kernel long after that.
        let stall_end = next_launch.map_or(gap.end, |launch| launch.time.end.min(gap.end));
        // With no other sign, a stall is taken to be for input if data goes to the GPU as it ends.
        let middle = gap.start + gap.duration() / 2;
        let (earlier, later) =
            self.uploads.split_at(self.uploads.partition_point(|upload| upload.launched < middle));
        let ends_in_upload = later.first().is_some_and(|upload| {
            // A small upload soon after a larger one is an operator's temporary, not the batch.
            let follows_batch = earlier.last().is_some_and(|batch| {
                gap.start.saturating_sub(batch.launched) < lateness / 4
                    && batch.bytes > upload.bytes
            });
            upload.launched <= stall_end
                || (upload.launched - stall_end < lateness / 4 && !follows_batch)
        });
        let is_input = ends_in_upload && self.lost_lead < lateness;
        (if is_input { Waste::InputStall } else { Waste::HostStall }, Suspect::Range(range))
    }

    /// Returns the innermost range in which a launching thread spent most of `gap`. A range around
    /// many steps would say nothing, so it does not count.
    fn range_around(&self, gap: Interval) -> RangeNode {
        const MAX_SEARCHED: usize = 4096;
        let ranges = &self.process.ranges;
        let begun = &ranges[..ranges.partition_point(|range| range.time.start < gap.end)];
        let found = begun.iter().rev().take(MAX_SEARCHED).find(|range| {
            range.time.intersection(gap).duration() > gap.duration() / 2
                && range.time.duration() / 2 <= self.worker.steps.median.max(gap.duration())
                && self.tables.threads[range.thread as usize].launches_kernels
        });
        found.map_or(RangeNode::ROOT, |range| range.node)
    }

    /// Finds the longest time in `gap`, up to `launch`, in which the host made no call. Returns the
    /// stacks of the calls before and after it.
    fn longest_silence(&self, gap: Interval, launch: &CallRow) -> Option<[StackId; 2]> {
        let calls = &self.process.calls;
        let begun = &calls[..calls.partition_point(|call| call.time.start <= launch.time.start)];
        let latest_first =
            || begun.iter().rev().filter(|call| self.tables.thread_of(call).launches_kernels);
        let (after, before) = latest_first()
            .zip(latest_first().skip(1))
            .take_while(|(after, _)| after.time.start > gap.start)
            .max_by_key(|(after, before)| after.time.start.saturating_sub(before.time.end))?;
        Some([before.stack, after.stack])
    }

    fn compares_ranks(&self) -> bool {
        !self.process.collectives.is_empty() || self.process.has_host_collectives
    }

    #[inline]
    fn attribute(&mut self, time: Interval, blame: Blame) {
        self.add_for_rank_comparison(time, blame, StackId::ROOT);
        self.totals.add_to_steps(&self.worker.steps, time, blame);
    }

    #[inline]
    fn add_for_rank_comparison(&mut self, time: Interval, blame: Blame, stack_before: StackId) {
        if self.compares_ranks() {
            let steady = time.intersection(self.worker.steps.steady_span());
            *self.totals.time_by_activity.entry((blame, stack_before)).or_default() +=
                steady.duration();
            if steady.duration() >= MIN_STALL / 2 {
                self.totals.stalls.push((steady, blame, stack_before));
            }
        }
    }
}

fn is_large(copy: &WorkRow) -> bool {
    if copy.bytes == UNKNOWN_BYTES {
        copy.time.duration() >= LARGE_COPY_TIME
    } else {
        copy.bytes >= LARGE_COPY_BYTES
    }
}
