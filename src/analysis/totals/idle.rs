//! Idle time added up by cause, for each GPU and each stream. The names of the fields are keys of
//! `--json`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::analysis::short_names::ShortNames;
use crate::analysis::time_span::TimeSpan;
use crate::analysis::timeline::idle::{self, Gap, GapExplainer, IdleCause};
use crate::analysis::timeline::view::{View, WorkList};
use crate::trace::activity::{Coverage, Nanos, ThreadId};

/// For how long one GPU or one stream ran no kernel, and why.
#[derive(Clone, Debug, Serialize)]
pub struct IdleTotal {
    pub gpu: u32,
    /// Only a stream has a pid, a rank and a number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip)]
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<u64>,
    /// The time from the first kernel to the last, added up over the recorded windows.
    pub span_ns: Nanos,
    pub idle_ns: Nanos,
    /// This is the part of the idle time in which the host was late, whatever its state.
    #[serde(skip)]
    pub late_ns: Nanos,
    pub idle: Vec<CauseTotal>,
}

/// The idle time that has one cause.
#[derive(Clone, Debug, Serialize)]
pub struct CauseTotal {
    pub cause: &'static str,
    pub ns: Nanos,
}

/// For how long a GPU was idle while its launching thread slept until this other thread woke it.
#[derive(Clone, Debug, Serialize)]
pub struct WakerTotal {
    pub gpu: u32,
    pub tid: u32,
    pub name: String,
    pub ns: Nanos,
}

/// One of the longest gaps between a GPU's kernels.
#[derive(Clone, Debug, Serialize)]
pub struct LongGap {
    pub gpu: u32,
    #[serde(flatten)]
    pub span: TimeSpan,
    /// The cause of the largest part of the gap.
    pub cause: &'static str,
    pub next_kernel: String,
}

/// All that is said about idle time in one set of tables.
#[derive(Clone, Default)]
pub struct IdleFigures {
    pub gpus: Vec<IdleTotal>,
    pub streams: Vec<IdleTotal>,
    pub wakers: Vec<WakerTotal>,
    pub gaps: Vec<LongGap>,
}

impl IdleFigures {
    /// Keeps the `top` longest gaps of each GPU.
    pub fn of(view: &View<'_>, top: usize, names: &ShortNames) -> Self {
        let mut figures = Self::default();
        for gpu in view.gpus.iter() {
            let explainer = GapExplainer::new(view, gpu);
            let Some(total) = figures.add_up(view, gpu, &explainer) else { continue };
            figures.gpus.push(total);
            for gap in longest_gaps(view, gpu, top) {
                let mut causes = TimeByCause::default();
                explainer.explain(gap, |time, cause| causes.add(cause, time.duration()));
                let next_kernel = gap.next.map(|next| names.get(&view.tables.type_of(next).name));
                figures.gaps.push(LongGap {
                    gpu: gpu.gpu,
                    span: TimeSpan::new(gap.time),
                    cause: causes.largest_first().first().map_or("", |total| total.cause),
                    next_kernel: next_kernel.unwrap_or_default(),
                });
            }
        }
        for stream in view.streams.iter() {
            if let Some(total) = figures.add_up(view, stream, &GapExplainer::new(view, stream)) {
                figures.streams.push(total);
            }
        }
        figures
    }

    pub fn append(&mut self, Self { gpus, streams, wakers, gaps }: Self) {
        self.gpus.extend(gpus);
        self.streams.extend(streams);
        self.wakers.extend(wakers);
        self.gaps.extend(gaps);
    }

    /// Puts the rows in order, and keeps the `top` wakers and gaps.
    pub fn sort(&mut self, top: usize) {
        self.gpus.sort_by_key(|total| total.gpu);
        self.streams.sort_by_key(|total| (Reverse(total.span_ns - total.idle_ns), total.gpu));
        self.wakers.sort_by_key(|waker| (Reverse(waker.ns), waker.gpu));
        self.wakers.truncate(top);
        self.gaps.sort_by_key(|gap| (Reverse(gap.span.duration_ns), gap.gpu));
        self.gaps.truncate(top);
    }

    /// Also adds the list's wakers. Returns `None` if none of its kernels is in scope.
    fn add_up<'a>(
        &mut self,
        view: &View<'a>,
        list: &WorkList,
        explainer: &GapExplainer<'a, '_>,
    ) -> Option<IdleTotal> {
        let tables = view.tables;
        let mut kernels =
            view.works_in_scope(list).filter(|work| tables.is_kernel(work)).peekable();
        kernels.peek()?;
        let mut busy = Coverage::default();
        for kernel in kernels {
            busy.add(kernel.time);
        }
        let (mut causes, mut wakers) = (TimeByCause::default(), BTreeMap::<ThreadId, Nanos>::new());
        let mut late_ns = 0;
        for gap in idle::gaps_between_kernels(view, list) {
            explainer.explain(gap, |time, cause| {
                causes.add(cause, time.duration());
                let IdleCause::HostLate(status) = cause else { return };
                late_ns += time.duration();
                if let Some(thread) = status.woken_by {
                    *wakers.entry(thread).or_default() += time.duration();
                }
            });
        }
        for (thread, ns) in wakers {
            let name = tables.schedule.name(thread).to_owned();
            self.wakers.push(WakerTotal { gpu: list.gpu, tid: thread.0, name, ns });
        }
        let idle = causes.largest_first();
        let idle_ns = idle.iter().map(|total| total.ns).sum();
        let process = list.process.map(|process| &tables.processes[process].identity);
        Some(IdleTotal {
            gpu: list.gpu,
            pid: process.map(|process| process.pid),
            rank: process.and_then(|process| process.rank),
            stream: list.stream,
            span_ns: busy.length + idle_ns,
            idle_ns,
            late_ns,
            idle,
        })
    }
}

/// There are only a dozen causes, so a list is faster than a map.
#[derive(Default)]
struct TimeByCause(Vec<CauseTotal>);

impl TimeByCause {
    #[inline]
    fn add(&mut self, cause: IdleCause<'_>, ns: Nanos) {
        let cause = cause.name();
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

/// Returns the `top` longest gaps, without ever holding many more than twice that number.
fn longest_gaps<'a>(view: &View<'a>, list: &WorkList, top: usize) -> Vec<Gap<'a>> {
    let keep_longest = |gaps: &mut Vec<Gap<'_>>| {
        gaps.sort_by_key(|gap| Reverse(gap.time.duration()));
        gaps.truncate(top);
    };
    let (mut longest, mut shortest_kept) = (Vec::new(), 0);
    for gap in idle::gaps_between_kernels(view, list) {
        if gap.time.duration() > shortest_kept {
            longest.push(gap);
        }
        if longest.len() / 2 > top {
            keep_longest(&mut longest);
            shortest_kept = longest.last().map_or(Nanos::MAX, |gap| gap.time.duration());
        }
    }
    keep_longest(&mut longest);
    longest
}
