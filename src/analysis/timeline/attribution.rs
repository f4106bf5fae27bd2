//! Charges each moment in which a worker's GPU computed nothing to the one thing to blame.
//!
//! Idle causes say what the GPU waited for. This says what a user would have to change. The
//! difference is mostly in the host's lateness. A call that blocked for 10 ms took that much of
//! the host's lead away, so it is charged with up to 10 ms of the lateness that follows.

use rustc_hash::FxHashMap;

use crate::analysis::interval_map::Cover;
use crate::analysis::tables::call_tree::Site;
use crate::analysis::tables::kinds::Chore;
use crate::analysis::tables::range_tree::Node;
use crate::analysis::tables::rows::{CallRow, Tables, UNKNOWN_BYTES, WorkRow};
use crate::analysis::timeline::idle::{self, Cause, Explainer, Gap};
use crate::analysis::timeline::view::View;
use crate::analysis::timeline::worker::Worker;
use crate::trace::activity::{Direction, Interval, MILLISECOND, Nanos, ThreadId};

/// A host that is later than this was not merely preparing the next launch.
pub const STALL: Nanos = MILLISECOND;
/// Launched work that waits longer than this is not merely on its way to the GPU.
const LONG_WAIT: Nanos = MILLISECOND / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Waste {
    InputStall,
    HostStall,
    LaunchBound,
    Synchronization,
    PageableCopy,
    ExposedCopy,
    Allocation,
    ModuleLoad,
    ExposedCommunication,
    OtherProcess,
    HeldBack,
}

impl Waste {
    pub const ALL: [Self; 11] = [
        Self::InputStall,
        Self::HostStall,
        Self::LaunchBound,
        Self::Synchronization,
        Self::PageableCopy,
        Self::ExposedCopy,
        Self::Allocation,
        Self::ModuleLoad,
        Self::ExposedCommunication,
        Self::OtherProcess,
        Self::HeldBack,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Suspect {
    Thread(ThreadId),
    Call {
        call_type: u32,
        range: Node,
    },
    /// Where the host was. The root if that is not known.
    Range(Node),
    Work {
        work_type: u32,
        range: Node,
    },
}

/// One kind of waste in the steps that are counted.
#[derive(Default)]
pub struct Account {
    pub by_suspect: FxHashMap<Suspect, Nanos>,
    pub by_stack: FxHashMap<Site, Nanos>,
    pub longest: Interval,
}

pub struct Ledger {
    /// For every step, by `Waste`.
    pub by_step: Vec<[Nanos; Waste::ALL.len()]>,
    pub accounts: [Account; Waste::ALL.len()],
    /// For comparing ranks, so only in a trace with collectives: what was going on in all steady
    /// steps, with no lateness moved to the calls that took the lead away. The stack is that of
    /// the call before a stall.
    pub doings: FxHashMap<(Charge, Site), Nanos>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Charge {
    pub waste: Waste,
    pub suspect: Suspect,
    /// The suspect's, or for the host's own lateness that of the call that ends it.
    pub stack: Site,
}

struct Auditor<'a, 'v> {
    tables: &'a Tables,
    worker: &'a Worker<'v>,
    ledger: Ledger,
    /// Calls that are to blame for as long as they last.
    slow_calls: Cover<Charge>,
    /// Calls that took the host's lead away, the next one last.
    blocking_calls: Vec<(Interval, Charge)>,
    /// How much lateness they have yet to answer for, and the latest of them.
    lost_lead: (Nanos, Option<Charge>),
    /// When copies to the GPU were launched, and their bytes.
    uploads: Vec<(Nanos, u64)>,
    /// The parts of the current gap that are the host's doing, and those that are if any is.
    late: Vec<Interval>,
    queued: Vec<Interval>,
}

pub fn audit<'v>(view: &'v View<'v>, worker: &Worker<'v>) -> Ledger {
    let mut auditor = Auditor::new(view, worker);
    let explainer = Explainer::new(view, worker.lane);
    for gap in idle::gaps(view, worker.lane, Some(worker.steps.span())) {
        auditor.audit_gap(gap, &explainer);
    }
    let (talking, computing) = communication_and_compute(view, view.works_in(worker.lane));
    for &(time, work) in talking.stretches() {
        computing.split(time, |time, beside| {
            if beside.is_none() {
                auditor.book(time, Charge::to_work(Waste::ExposedCommunication, work));
            }
        });
    }
    auditor.ledger
}

/// When kernels that communicate ran, and when others did. The second is empty if the first is.
pub fn communication_and_compute<'a>(
    view: &View<'a>,
    works: impl Iterator<Item = &'a WorkRow>,
) -> (Cover<&'a WorkRow>, Cover<()>) {
    let tables = view.tables;
    let has_any = tables.work_types.iter().any(|it| it.is_communication);
    let mut talking = Vec::new();
    let kernels = works.take_while(|_| has_any).filter(|work| tables.is_kernel(work));
    let computing = Cover::new(kernels.filter_map(|work| {
        if tables.type_of(work).is_communication {
            talking.push((work.time, work));
            return None;
        }
        Some((work.time, ()))
    }));
    (Cover::new(talking), computing)
}

impl<'a, 'v> Auditor<'a, 'v> {
    fn new(view: &'a View<'v>, worker: &'a Worker<'v>) -> Self {
        let tables = view.tables;
        let syncs = worker.syncs.iter().filter(|sync| sync.holds_launches);
        let mut blocking_calls = Vec::from_iter(
            syncs.map(|sync| (sync.time, Charge::to_call(Waste::Synchronization, sync.call))),
        );
        let (mut slow_calls, mut uploads) = (Vec::new(), Vec::new());
        for call in &tables.processes[worker.process].calls {
            let copy = tables.work_at(call.work).filter(|work| tables.type_of(work).is_transfer());
            let upload = copy.filter(|copy| tables.type_of(copy).copies(Direction::HostToDevice));
            uploads.extend(upload.map(|copy| (call.time.start, copy.bytes)));
            let charge = match (tables.call_type_of(call).chore, copy) {
                _ if !tables.threads[call.thread as usize].launches_kernels => continue,
                (Some(Chore::Allocation), _) => Charge::to_call(Waste::Allocation, call),
                (Some(Chore::ModuleLoad), _) => Charge::to_call(Waste::ModuleLoad, call),
                (None, Some(copy)) if is_large(copy) && tables.type_of(copy).is_pageable() => {
                    Charge::to_work(Waste::PageableCopy, copy)
                }
                _ => continue,
            };
            slow_calls.push((call.time, charge));
        }
        blocking_calls.extend(&slow_calls);
        blocking_calls.sort_by_key(|&(time, charge)| std::cmp::Reverse((time.start, charge.waste)));
        let by_step = vec![Default::default(); worker.steps.all.len()];
        Self {
            tables,
            worker,
            ledger: Ledger { by_step, accounts: Default::default(), doings: FxHashMap::default() },
            slow_calls: Cover::new(slow_calls),
            blocking_calls,
            lost_lead: (0, None),
            uploads,
            late: Vec::new(),
            queued: Vec::new(),
        }
    }

    #[inline]
    fn audit_gap(&mut self, gap: Gap<'v>, explainer: &Explainer<'v, '_>) {
        let tables = self.tables;
        let mut longest_sleep = (0, None);
        let held_up = |waste| match gap.next {
            Some(next) => Charge::to_work(waste, next),
            None => Charge { waste, suspect: Suspect::Range(Node::ROOT), stack: Site::ROOT },
        };
        explainer.explain(gap, |time, cause| match cause {
            Cause::HostLate(spell) => {
                let waker =
                    spell.woken_by.filter(|&thread| !tables.schedule.launches_kernels(thread));
                if waker.is_some() {
                    longest_sleep = longest_sleep.max((time.duration(), waker));
                }
                self.late.push(time);
            }
            // Within the GPU, a copy or a fill is work like any other.
            Cause::Copy(Some(copy)) if !tables.type_of(copy).is_transfer() => {}
            Cause::Copy(Some(copy)) if is_large(copy) => {
                let is_pageable = tables.type_of(copy).is_pageable();
                let waste = if is_pageable { Waste::PageableCopy } else { Waste::ExposedCopy };
                self.charge(time, Charge::to_work(waste, copy));
            }
            Cause::OtherProcess => self.charge(time, held_up(Waste::OtherProcess)),
            Cause::NoLaunch => {}
            _ if time.duration() >= LONG_WAIT => self.charge(time, held_up(Waste::HeldBack)),
            _ => self.queued.push(time),
        });
        if !self.late.is_empty() {
            self.audit_lateness(gap, longest_sleep);
        }
        self.queued.clear();
    }

    fn audit_lateness(&mut self, gap: Gap<'_>, (slept, waker): (Nanos, Option<ThreadId>)) {
        while let Some((time, charge)) = self.blocking_calls.pop_if(|it| it.0.start < gap.time.end)
        {
            let lead = self.lost_lead.0.saturating_add(time.duration());
            self.lost_lead = (lead.min(self.worker.steps.median), Some(charge));
        }
        let (mut parts, mut in_slow_calls) = (std::mem::take(&mut self.queued), Vec::new());
        for time in self.late.drain(..) {
            self.slow_calls.split(time, |time, call| match call {
                Some(charge) => in_slow_calls.push((time, charge)),
                None => parts.push(time),
            });
        }
        for (time, charge) in in_slow_calls {
            self.lost_lead.0 = self.lost_lead.0.saturating_sub(time.duration());
            self.charge(time, charge);
        }

        let length: Nanos = parts.iter().map(|part| part.duration()).sum();
        let launched_in = gap.next.map_or(Node::ROOT, |next| next.range);
        let next_launch = gap.next.and_then(|next| self.tables.launch_of(next));
        let (waste, suspect) = match waker {
            _ if length < STALL => (Waste::LaunchBound, Suspect::Range(launched_in)),
            Some(thread) if slept * 2 >= length => (Waste::InputStall, Suspect::Thread(thread)),
            _ => self.blame_stall(gap.time, next_launch, length),
        };
        let charge =
            Charge { waste, suspect, stack: next_launch.map_or(Site::ROOT, |it| it.stack) };
        let silence = next_launch.filter(|_| length >= STALL && self.compares_ranks());
        let [before, stack] = silence
            .and_then(|it| self.longest_silence(gap.time, it))
            .unwrap_or([Site::ROOT, charge.stack]);
        for &part in &parts {
            self.note(part, Charge { stack, ..charge }, before);
            // No lead lasts for long if input comes more slowly than it is used.
            let lead =
                if waste == Waste::InputStall { 0 } else { self.lost_lead.0.min(part.duration()) };
            if let Some(call) = self.lost_lead.1.filter(|_| lead > 0) {
                self.book(Interval::new(part.start, part.start + lead), call);
            }
            self.book(Interval::new(part.start + lead, part.end), charge);
            self.lost_lead.0 = self.lost_lead.0.saturating_sub(part.duration());
        }
        self.queued = parts;
    }

    fn blame_stall(
        &self,
        gap: Interval,
        next_launch: Option<&CallRow>,
        length: Nanos,
    ) -> (Waste, Suspect) {
        let range = self.range_around(gap);
        let tree = &self.tables.ranges;
        if let Some(loader) = tree.ancestry(range).find(|&node| names_loading(tree.name(node))) {
            return (Waste::InputStall, Suspect::Range(loader));
        }
        // A GPU that is shared may start the launched kernel long after the host has gone on.
        let end = next_launch.map_or(gap.end, |launch| launch.time.end.min(gap.end));
        // With no other sign, a stall is taken to be for input if data goes to the GPU as it ends.
        let next = self.uploads.partition_point(|it| it.0 < gap.start + gap.duration() / 2);
        let ends_in_upload = self.uploads.get(next).is_some_and(|&(time, bytes)| {
            // If the batch went just before, less that follows other work is an operator's own.
            let last = self.uploads[..next].last();
            let has_batch =
                last.is_some_and(|it| gap.start.saturating_sub(it.0) < length / 4 && it.1 > bytes);
            time <= end || (time - end < length / 4 && !has_batch)
        });
        let is_input = ends_in_upload && self.lost_lead.0 < length;
        (if is_input { Waste::InputStall } else { Waste::HostStall }, Suspect::Range(range))
    }

    /// The innermost range in which a launching thread spent most of `gap`. One around many
    /// steps would say nothing.
    fn range_around(&self, gap: Interval) -> Node {
        const SEARCHED: usize = 4096;
        let ranges = &self.tables.processes[self.worker.process].ranges;
        let begun = &ranges[..ranges.partition_point(|range| range.time.start < gap.end)];
        let found = begun.iter().rev().take(SEARCHED).find(|range| {
            range.time.intersection(gap).duration() > gap.duration() / 2
                && range.time.duration() / 2 <= self.worker.steps.median.max(gap.duration())
                && self.tables.threads[range.thread as usize].launches_kernels
        });
        found.map_or(Node::ROOT, |range| range.node)
    }

    /// The stacks of the two calls between which the host was longest silent, on its way to `launch`.
    fn longest_silence(&self, gap: Interval, launch: &CallRow) -> Option<[Site; 2]> {
        let calls = &self.tables.processes[self.worker.process].calls;
        let begun = &calls[..calls.partition_point(|call| call.time.start <= launch.time.start)];
        let launchers = || {
            let is_launchers =
                |call: &&CallRow| self.tables.threads[call.thread as usize].launches_kernels;
            begun.iter().rev().filter(is_launchers)
        };
        let pairs = launchers().zip(launchers().skip(1));
        let (after, before) = pairs
            .take_while(|(after, _)| after.time.start > gap.start)
            .max_by_key(|(after, before)| after.time.start.saturating_sub(before.time.end))?;
        Some([before.stack, after.stack])
    }

    fn compares_ranks(&self) -> bool {
        !self.tables.collectives.is_empty()
    }

    #[inline]
    fn charge(&mut self, time: Interval, charge: Charge) {
        self.note(time, charge, Site::ROOT);
        self.book(time, charge);
    }

    #[inline]
    fn note(&mut self, time: Interval, charge: Charge, before: Site) {
        let steps = &self.worker.steps;
        if self.compares_ranks() {
            let steady = time.intersection(steps.steady_span());
            *self.ledger.doings.entry((charge, before)).or_default() += steady.duration();
        }
    }

    #[inline]
    fn book(&mut self, time: Interval, Charge { waste, suspect, stack }: Charge) {
        let (steps, ledger) = (&self.worker.steps, &mut self.ledger);
        steps.split(time, |step, part| {
            ledger.by_step[step][waste as usize] += part.duration();
            if steps.is_counted(step) {
                let account = &mut ledger.accounts[waste as usize];
                *account.by_suspect.entry(suspect).or_default() += part.duration();
                *account.by_stack.entry(stack).or_default() += part.duration();
                if part.duration() > account.longest.duration() {
                    account.longest = part;
                }
            }
        });
    }
}

/// A smaller copy costs what the wait for it costs, and no more.
fn is_large(copy: &WorkRow) -> bool {
    if copy.bytes == UNKNOWN_BYTES {
        copy.time.duration() >= 20_000
    } else {
        copy.bytes >= 128 << 10
    }
}

/// Whether a range of this name is for loading input.
pub fn names_loading(name: &str) -> bool {
    let letters: String = name.to_ascii_lowercase().matches(char::is_alphabetic).collect();
    matches!(&*letters, "data" | "load" | "input")
        || ["dataload", "loaddata", "loadbatch", "getbatch", "nextbatch"]
            .iter()
            .any(|it| letters.contains(it))
}

impl Charge {
    fn to_call(waste: Waste, &CallRow { call_type, range, stack, .. }: &CallRow) -> Self {
        Self { waste, suspect: Suspect::Call { call_type, range }, stack }
    }

    fn to_work(waste: Waste, &WorkRow { work_type, range, stack, .. }: &WorkRow) -> Self {
        Self { waste, suspect: Suspect::Work { work_type, range }, stack }
    }
}
