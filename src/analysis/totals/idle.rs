//! Idle time added up by cause, for each GPU and each stream.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::findings::wasted_time::Moment;
use crate::analysis::short_names::ShortNames;
use crate::analysis::tables::schedule::Spell;
use crate::analysis::timeline::idle::{self, Cause, Explainer, Gap};
use crate::analysis::timeline::view::{Lane, View};
use crate::trace::activity::{Coverage, Nanos, ThreadId};

#[derive(Debug, Serialize)]
pub struct LaneIdle {
    pub gpu: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip)]
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<u64>,
    /// From its first kernel to its last.
    pub span_ns: Nanos,
    pub idle_ns: Nanos,
    pub idle: Vec<CauseTotal>,
}

#[derive(Debug, Serialize)]
pub struct CauseTotal {
    pub cause: &'static str,
    pub ns: Nanos,
}

/// For how long a GPU was idle while its launching thread slept until this thread woke it.
#[derive(Debug, Serialize)]
pub struct Waker {
    pub gpu: u32,
    pub tid: u32,
    pub name: String,
    pub ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct LongGap {
    pub gpu: u32,
    #[serde(flatten)]
    pub place: Moment,
    /// That of most of it.
    pub cause: &'static str,
    pub next_kernel: String,
}

#[derive(Default)]
pub struct IdleTotals {
    pub gpus: Vec<LaneIdle>,
    pub streams: Vec<LaneIdle>,
    pub wakers: Vec<Waker>,
    /// The `top` of each GPU.
    pub gaps: Vec<LongGap>,
}

#[derive(Default)]
struct Causes(Vec<CauseTotal>);

impl Causes {
    #[inline]
    fn add(&mut self, cause: &'static str, ns: Nanos) {
        match self.0.iter_mut().find(|total| total.cause == cause) {
            Some(total) => total.ns += ns,
            None => self.0.push(CauseTotal { cause, ns }),
        }
    }

    fn largest_first(mut self) -> Vec<CauseTotal> {
        self.0.sort_by_key(|total| (Reverse(total.ns), total.cause));
        self.0
    }
}

impl IdleTotals {
    pub fn new(view: &View<'_>, top: usize, names: &ShortNames) -> Self {
        let mut totals = Self::default();
        for lane in view.gpus.iter().chain(&view.streams) {
            let explainer = Explainer::new(view, lane);
            match (totals.add_up(view, lane, &explainer), lane.stream) {
                (Some(idle), Some(_)) => totals.streams.push(idle),
                (Some(idle), None) => {
                    totals.gpus.push(idle);
                    let gaps = longest_gaps(view, lane, top).into_iter();
                    totals
                        .gaps
                        .extend(gaps.map(|gap| describe(gap, lane.gpu, view, &explainer, names)));
                }
                (None, _) => {}
            }
        }
        totals
    }

    /// None for a lane with no kernel that is asked about.
    fn add_up<'a>(
        &mut self,
        view: &View<'a>,
        lane: &Lane,
        explainer: &Explainer<'a, '_>,
    ) -> Option<LaneIdle> {
        let tables = view.tables;
        let mut busy = None;
        for kernel in view.works_in(lane).filter(|work| tables.is_kernel(work)) {
            busy.get_or_insert_with(Coverage::default).add(kernel.time);
        }
        let busy = busy?.length;
        let (mut causes, mut wakers) = (Causes::default(), BTreeMap::<ThreadId, Nanos>::new());
        for gap in idle::gaps(view, lane, None) {
            explainer.explain(gap, |time, cause| {
                causes.add(cause.name(), time.duration());
                if let Cause::HostLate(Spell { woken_by: Some(thread), .. }) = cause {
                    *wakers.entry(thread).or_default() += time.duration();
                }
            });
        }
        let waker = |(thread, ns): (ThreadId, _)| Waker {
            gpu: lane.gpu,
            tid: thread.0,
            name: tables.schedule.name(thread).to_owned(),
            ns,
        };
        self.wakers.extend(wakers.into_iter().map(waker));
        let idle = causes.largest_first();
        let idle_ns = idle.iter().map(|total| total.ns).sum();
        let process = lane.process.map(|process| &tables.processes[process].identity);
        let (pid, rank) = (process.map(|it| it.pid), process.and_then(|it| it.rank));
        Some(LaneIdle {
            gpu: lane.gpu,
            pid,
            rank,
            stream: lane.stream,
            span_ns: busy + idle_ns,
            idle_ns,
            idle,
        })
    }
}

fn longest_gaps<'a>(view: &View<'a>, lane: &Lane, top: usize) -> Vec<Gap<'a>> {
    let mut longest: Vec<Gap<'a>> = Vec::new();
    let keep_longest = |gaps: &mut Vec<Gap<'_>>| {
        gaps.sort_by_key(|gap| Reverse(gap.time.duration()));
        gaps.truncate(top);
    };
    let mut least = 0;
    for gap in idle::gaps(view, lane, None) {
        if gap.time.duration() > least {
            longest.push(gap);
        }
        if longest.len() / 2 > top {
            keep_longest(&mut longest);
            least = longest.last().map_or(Nanos::MAX, |gap| gap.time.duration());
        }
    }
    keep_longest(&mut longest);
    longest
}

fn describe<'a>(
    gap: Gap<'a>,
    gpu: u32,
    view: &View<'a>,
    explainer: &Explainer<'a, '_>,
    names: &ShortNames,
) -> LongGap {
    let mut causes = Causes::default();
    explainer.explain(gap, |time, cause| causes.add(cause.name(), time.duration()));
    LongGap {
        gpu,
        place: Moment::new(gap.time),
        cause: causes.largest_first().first().map_or("", |total| total.cause),
        next_kernel: gap
            .next
            .map(|next| names.get(&view.tables.type_of(next).name))
            .unwrap_or_default(),
    }
}
