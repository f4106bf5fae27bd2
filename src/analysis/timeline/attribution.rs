//! Blames each moment in which a worker's GPU computed nothing on one thing.
//!
//! The hard part is a host that launches late. That time goes to the first of these that has it:
//!
//! 1. What the trace shows holding the host up just then: see [`HostTime`].
//! 2. For a stall, the range or function that the host was in: see [`StallPlaces`]. Its samples
//!    add the line, and may show a compiler or a loader.
//! 3. The tracing of earlier launches, or an earlier blocking call, if the lead that it took would
//!    have hidden it: see [`LostLead`].
//! 4. The host's own code, as far as it was sampled, or the pace of its launches.

use std::mem;

use super::autotuning;
use super::host_time::HostTime;
use super::idle::{self, Gap, GapExplainer, IdleCause, MIN_HELD_BACK};
use super::lost_lead::LostLead;
use super::overlap::Overlap;
use super::replayed_waste::add_replayed_waste;
use super::stalls::StallPlaces;
use super::suspect::Suspect;
use super::tracing_cost::TracedLaunches;
use super::view::View;
use super::waste::{Blame, MIN_STALL, Waste, WasteTotals};
use super::worker::Worker;
use crate::analysis::tables::meanings::Meaning;
use crate::analysis::tables::range_tree::RangeNode;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::trace::activity::{Interval, Nanos, ThreadId};

/// Even a kernel that was queued in time starts about this long after the one before it has ended.
const USUAL_GAP: Nanos = 1000;

/// Returns all of a worker's wasted time. The parts of it in `watched` are also kept one by one.
pub fn attribute_waste<'v>(
    view: &'v View<'v>,
    worker: &Worker<'v>,
    watched: Option<Interval>,
) -> WasteTotals {
    let mut attributor = Attributor::new(view.tables, worker, watched);
    let explainer = GapExplainer::new(view, worker.list);
    let autotuning = autotuning::find(view, worker.list);
    let steps = &worker.steps;
    let mut first_steady = steps.first_after_start_up();
    for span in steps.recorded_spans(worker.list) {
        let window = worker.list.window_at(span.start);
        let mut works = view.works_in_window(worker.list, window);
        let first_kernel = works.find(|work| view.tables.is_kernel(work)).map(|work| work.time);
        attributor.lead.restart(window.start);
        for gap in idle::gaps_in_span(view, worker.list, span) {
            if let Some(step) = first_steady.take_if(|step| step.time.start <= gap.time.start) {
                attributor.lead.restart(step.on_host.start);
            }
            // The GPU waits before its first kernel only from its first work or step on, and after
            // its last kernel only until the end of a real step.
            attributor.judged = match gap.next {
                None if !steps.were_found() => Interval::default(),
                Some(next) if Some(next.time) != first_kernel => span,
                _ => steps.span(),
            };
            attributor.totals.add_idle_time(steps, gap.time);
            if !autotuning.overlaps(gap.time) {
                attributor.attribute_gap(gap, &explainer);
            }
        }
    }
    for &(time, ()) in autotuning.entries() {
        attributor.attribute(time, Blame::on_host(Waste::Compilation, Suspect::Autotuning));
    }
    let mut totals = attributor.totals;
    let overlap = Overlap::of(view, view.works_in_scope(worker.list));
    for &(time, kernel) in overlap.communication.entries() {
        let blame = Blame::on_work(Waste::ExposedCommunication, kernel);
        overlap.for_each_exposed(time, |part| totals.add(steps, part, blame));
    }
    add_replayed_waste(view, worker, &explainer, &mut totals);
    totals
}

/// Goes through one worker's gaps in order of time.
struct Attributor<'a, 'v> {
    tables: &'a Tables,
    worker: &'a Worker<'v>,
    totals: WasteTotals,
    host_time: HostTime<'a>,
    stalls: StallPlaces<'a>,
    lead: LostLead<'a>,
    compares_ranks: bool,
    /// In the current gap, only large copies count outside this time.
    judged: Interval,
    /// In these parts of the current gap, the host had not launched the next kernel yet.
    late_parts: Vec<Interval>,
    /// These parts are short waits after the launch. They count against the host only if it was
    /// also late, because a host with a lead would have hidden them.
    queued_parts: Vec<Interval>,
}

/// The longest time in a gap for which the launching thread slept, and the thread that woke it.
type LongestSleep = Option<(Nanos, ThreadId)>;

impl<'a, 'v> Attributor<'a, 'v> {
    fn new(tables: &'a Tables, worker: &'a Worker<'v>, watched: Option<Interval>) -> Self {
        let process = &tables.processes[worker.process];
        let mut host_time = HostTime::new(tables, process);
        let syncs = worker.syncs.iter().filter(|sync| sync.holds_launches).map(|sync| {
            let blame = Blame::on_call(Waste::Synchronization, sync.call);
            (sync.time_losing_lead(), Blame { stack: sync.stack, ..blame })
        });
        let others = mem::take(&mut host_time.blocking_calls).into_iter();
        let others = others.map(|(call, waste)| (call.time, Blame::on_call(waste, call)));
        let waits_in_jax = process.function_calls.iter().filter_map(|call| {
            let suspect = Suspect::Function(call.function);
            let is_wait = suspect.own_meanings(tables).has(Meaning::WaitingForResult);
            if is_wait {
                Some((call.time, Blame::on_host(Waste::Synchronization, suspect)))
            } else {
                None
            }
        });
        Self {
            tables,
            worker,
            totals: WasteTotals::new(watched),
            host_time,
            stalls: StallPlaces::new(tables, process, worker.steps.median),
            lead: LostLead::new(
                syncs.chain(others).chain(waits_in_jax).collect(),
                TracedLaunches::new(tables, process),
                worker.steps.median,
            ),
            compares_ranks: !process.collectives.is_empty() || process.has_host_collectives,
            judged: Interval::default(),
            late_parts: Vec::new(),
            queued_parts: Vec::new(),
        }
    }

    #[inline]
    fn attribute_gap(&mut self, gap: Gap<'v>, explainer: &GapExplainer<'v, '_>) {
        let tables = self.tables;
        let mut longest_sleep: LongestSleep = None;
        let on_next_kernel = |waste| match gap.next {
            Some(next) => Blame::on_work(waste, next),
            None => Blame::on_host(waste, Suspect::Range(RangeNode::ROOT)),
        };
        explainer.explain(gap, |whole, cause| {
            let time = whole.intersection(self.judged);
            match cause {
                // This time is counted afterwards, as exposed communication.
                IdleCause::Collective => {}
                // A copy within the GPU, or a fill, is useful work like any kernel.
                IdleCause::Copy(Some(copy)) if !tables.type_of(copy).is_transfer() => {}
                IdleCause::Copy(Some(copy)) if copy.is_large() => {
                    self.attribute(whole, Blame::on_large_copy(tables, copy));
                }
                _ if time.duration() == 0 => {}
                IdleCause::HostLate(status) => {
                    // Launching threads wake each other all the time, as autograd's and its caller
                    // do.
                    if let Some(waker) = status.woken_by
                        && !tables.schedule.launches_kernels(waker)
                    {
                        longest_sleep = longest_sleep.max(Some((time.duration(), waker)));
                    }
                    self.late_parts.push(time);
                }
                IdleCause::OtherProcess => {
                    self.attribute(time, on_next_kernel(Waste::OtherProcess))
                }
                IdleCause::NoLaunch => self.attribute(time, on_next_kernel(Waste::UnknownLaunch)),
                IdleCause::Copy(_)
                | IdleCause::OtherStream
                | IdleCause::UnknownEvent
                | IdleCause::MemoryOperation
                | IdleCause::Latency => {
                    if time.duration() >= MIN_HELD_BACK {
                        self.attribute(time, on_next_kernel(Waste::HeldBack));
                    } else {
                        self.queued_parts.push(time);
                    }
                }
            }
        });
        let mut parts = mem::take(&mut self.queued_parts);
        if self.late_parts.is_empty() {
            for &part in &parts {
                self.totals.add(&self.worker.steps, part, on_next_kernel(Waste::ShortGaps));
            }
        } else {
            self.attribute_lateness(gap, &mut parts, longest_sleep);
        }
        // The allocation is kept for the next gap.
        parts.clear();
        self.queued_parts = parts;
    }

    /// `parts` has the gap's short waits after the launch, which go with the host's own lateness.
    fn attribute_lateness(&mut self, gap: Gap<'_>, parts: &mut Vec<Interval>, sleep: LongestSleep) {
        let next_launch = gap.next.and_then(|next| self.tables.launch_of(next));
        let late = self.late_parts[0].union(self.late_parts[self.late_parts.len() - 1]);
        let waker = sleep.filter(|&(slept, _)| slept >= MIN_STALL.max(late.duration() / 2));
        let waker = waker.map(|(_, thread)| Suspect::Thread(thread));
        let (queued, mut explained) = (parts.len(), Vec::new());
        let launcher = next_launch.map(|launch| launch.thread);
        self.lead.advance(late.end, launcher);
        for time in self.late_parts.drain(..) {
            self.host_time.split(time, launcher, |time, blame| match blame {
                Some(blame) => explained.push((time, blame)),
                None => parts.push(time),
            });
        }
        for (time, mut blame) in explained {
            if let (Waste::InputStall, Some(waker)) = (blame.waste, waker) {
                blame.suspect = waker;
            }
            self.attribute_despite_lead(time, blame);
        }

        let own: Nanos = parts[queued..].iter().map(|part| part.duration()).sum();
        if own < MIN_STALL {
            let range = gap.next.map_or(RangeNode::ROOT, |next| next.range);
            let mut blame = Blame::on_host(Waste::LaunchBound, Suspect::Range(range));
            blame.stack = next_launch.map_or(blame.stack, |launch| launch.stack);
            if let Some(next) = gap.next {
                self.attribute_usual_gap(&mut parts[..queued], next);
            }
            parts.iter().for_each(|&part| self.attribute_short_lateness(part, blame));
        } else {
            self.attribute_stall(late, launcher, parts, waker);
        }
    }

    /// Keeps a blocking call from being blamed for the gap that would be there without it too.
    fn attribute_usual_gap(&mut self, queued_parts: &mut [Interval], next: &WorkRow) {
        if let Some(last) = queued_parts.last_mut()
            && self.lead.remaining() > 0
        {
            let usual = Interval::new(last.end - last.duration().min(USUAL_GAP), last.end);
            last.end = usual.start;
            self.totals.add(&self.worker.steps, usual, Blame::on_work(Waste::ShortGaps, next));
        }
    }

    /// Blames the tracer for as much of `time` as an untraced host would not have been late.
    #[inline]
    fn attribute_short_lateness(&mut self, mut time: Interval, blame: Blame) {
        if let Some((part, tracer)) = self.lead.spend_on_tracer(&mut time) {
            self.attribute(part, tracer);
        }
        self.attribute_behind_lead(time, blame);
    }

    fn attribute_stall(
        &mut self,
        stall: Interval,
        launcher: Option<u32>,
        parts: &mut Vec<Interval>,
        waker: Option<Suspect>,
    ) {
        let (tables, mut place) = (self.tables, self.stalls.of(stall));
        if let Some(waker) = waker {
            let is_input = waker.own_meanings(tables).has(Meaning::Loading);
            let waste = if is_input { Waste::InputStall } else { Waste::HostStall };
            place.named = vec![(stall, Blame { waste, suspect: waker, ..place.unnamed })];
        }
        for (span, blame) in place.named {
            for part in mem::take(parts) {
                let covered = part.intersection(span);
                if covered.duration() == 0 {
                    parts.push(part);
                    continue;
                }
                for (part, blame) in self.sampled_parts(&[covered], launcher, blame) {
                    self.attribute_despite_lead(part, blame);
                }
                let around = [
                    Interval::new(part.start, covered.start),
                    Interval::new(covered.end, part.end),
                ];
                parts.extend(around.into_iter().filter(|rest| rest.duration() > 0));
            }
        }
        // The GPU would have waited for a stall that outlasts the lead even with no blocking call.
        // A lead could hide it only behind the next step, and a server needs each token first.
        let rest: Nanos = parts.iter().map(|part| part.duration()).sum();
        let steps = &self.worker.steps;
        let would_be_hidden =
            rest <= self.lead.remaining() && steps.were_found() && !steps.is_serving;
        // A program reads a step's results in order to use them, so the code between two steps is
        // itself to blame if it is known. Within a step, it is the blocking call that is out of
        // place.
        let is_between_steps = steps.is_at_edge_of_step(stall);
        for (part, blame) in self.sampled_parts(parts, launcher, place.unnamed) {
            let is_to_blame = blame.waste != Waste::HostStall
                || is_between_steps && blame.sampled_stack().is_some();
            if would_be_hidden && !is_to_blame {
                self.attribute_behind_lead(part, blame);
            } else {
                self.attribute_despite_lead(part, blame);
            }
        }
    }

    /// Cuts the parts of a stall where their samples change.
    fn sampled_parts(
        &self,
        parts: &[Interval],
        launcher: Option<u32>,
        blame: Blame,
    ) -> Vec<(Interval, Blame)> {
        let mut sampled = Vec::new();
        for &part in parts {
            let keep = |part, blame| sampled.push((part, blame));
            self.host_time.code.split_by_code(part, launcher, blame, keep);
        }
        sampled
    }

    /// Blames the call that took the host's lead for as much of `time` as that lead would have
    /// hidden.
    #[inline]
    fn attribute_behind_lead(&mut self, time: Interval, blame: Blame) {
        self.add_for_rank_comparison(time, blame);
        let steps = &self.worker.steps;
        let rest = self.lead.spend(time, |hidden, call| self.totals.add(steps, hidden, call));
        self.totals.add(steps, rest, blame);
    }

    /// Blames no earlier call for `time`, although it too would have used up the lead.
    fn attribute_despite_lead(&mut self, time: Interval, blame: Blame) {
        let mut rest = time;
        self.lead.spend_on_tracer(&mut rest);
        self.lead.spend(rest, |_, _| {});
        self.attribute(time, blame);
    }

    #[inline]
    fn attribute(&mut self, time: Interval, blame: Blame) {
        self.add_for_rank_comparison(time, blame);
        self.totals.add(&self.worker.steps, time, blame);
    }

    #[inline]
    fn add_for_rank_comparison(&mut self, time: Interval, blame: Blame) {
        if self.compares_ranks {
            let steady = time.intersection(self.worker.steps.steady_span());
            *self.totals.time_by_activity.entry(blame).or_default() += steady.duration();
            if steady.duration() >= MIN_STALL / 2 {
                self.totals.stalls.push((steady, blame));
            }
        }
    }
}
