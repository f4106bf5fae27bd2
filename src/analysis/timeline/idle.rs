//! The gaps between a lane's kernels, and why each part of them passed with no kernel running.
//!
//! A gap is cut where the next kernel's launch returned. Until then the host was late. After it,
//! the kernel was waiting for something. A running copy explains either part better.

use crate::analysis::interval_map::Cover;
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::tables::schedule::Spell;
use crate::analysis::timeline::view::{Lane, View};
use crate::trace::activity::{Coverage, Interval, Nanos, ThreadState};

#[derive(Clone, Copy)]
pub struct Gap<'a> {
    pub time: Interval,
    /// None after the last kernel.
    pub next: Option<&'a WorkRow>,
}

#[derive(Clone, Copy)]
pub enum Cause<'a> {
    HostLate(Spell),
    /// With the copy or fill, if it was running then.
    Copy(Option<&'a WorkRow>),
    OtherStream,
    UnknownEvent,
    OtherProcess,
    Latency,
    NoLaunch,
}

impl Cause<'_> {
    /// sql/gpufetto.sql has the same names, and programs rely on them.
    pub fn name(self) -> &'static str {
        match self {
            Self::HostLate(spell) => match spell.state {
                None => "host late",
                Some(ThreadState::Running) => "host late: running",
                Some(ThreadState::Runnable) => "host late: runnable but off CPU",
                Some(ThreadState::Sleeping) => "host late: sleeping",
                Some(ThreadState::InIo) => "host late: in I/O",
            },
            Self::Copy(_) => "waiting for a copy",
            Self::OtherStream => "waiting for another stream",
            Self::UnknownEvent => "waiting for an event, source unknown",
            Self::OtherProcess => "another process had the GPU",
            Self::Latency => "launch latency",
            Self::NoLaunch => "launch not in the trace",
        }
    }
}

/// The gaps before the kernels that are asked about. With `span`, also those at its two ends.
pub fn gaps<'a>(
    view: &View<'a>,
    lane: &Lane,
    span: Option<Interval>,
) -> impl Iterator<Item = Gap<'a>> {
    let mut busy = Coverage::since(span.map(|span| span.start));
    let kernels = view.all_in(lane).filter(|work| view.tables.is_kernel(work));
    let end = span.map(|span| (Interval::new(span.end, span.end), None));
    kernels.map(|kernel| (kernel.time, Some(kernel))).chain(end).filter_map(move |(time, next)| {
        let gap = busy.add(time)?;
        let start = next.map_or(Some(0), |next| view.covers_since(next))?.max(gap.start);
        (start < gap.end).then_some(Gap { time: Interval::new(start, gap.end), next })
    })
}

pub struct Explainer<'a, 'v> {
    view: &'v View<'a>,
    copies: Cover<&'a WorkRow>,
    other_processes: Cover<()>,
    /// A stream is idle for most of its thread's life, so that thread's states would say little.
    follows_threads: bool,
}

impl<'a, 'v> Explainer<'a, 'v> {
    pub fn new(view: &'v View<'a>, lane: &Lane) -> Self {
        let tables = view.tables;
        let copies = view.all_in(lane).filter(|work| tables.type_of(work).is_copy_or_fill());
        let is_shared = lane.process.is_some()
            && view
                .workers
                .iter()
                .any(|other| other.gpu == lane.gpu && other.process != lane.process);
        let on_gpu = view.gpus.iter().filter(|gpu| is_shared && gpu.gpu == lane.gpu);
        let others = on_gpu.flat_map(|gpu| view.all_in(gpu));
        let others = others.filter(|work| Some(tables.stream_of(work).process) != lane.process);
        Self {
            view,
            copies: Cover::new(copies.map(|copy| (copy.time, copy))),
            other_processes: Cover::new(others.map(|work| (work.time, ()))),
            follows_threads: lane.stream.is_none(),
        }
    }

    /// Calls `visit` with each part of `gap`, in order.
    #[inline]
    pub fn explain(&self, gap: Gap<'a>, mut visit: impl FnMut(Interval, Cause<'a>)) {
        self.copies.split(gap.time, |time, copy| match (copy, gap.next) {
            (Some(_), _) => visit(time, Cause::Copy(copy)),
            (None, Some(next)) => self.explain_without_copies(time, next, &mut visit),
            (None, None) => visit(time, Cause::HostLate(Spell::default())),
        });
    }

    #[inline]
    fn explain_without_copies(
        &self,
        mut rest: Interval,
        next: &WorkRow,
        visit: &mut impl FnMut(Interval, Cause<'a>),
    ) {
        let tables = self.view.tables;
        let mut take_until = |end: Nanos| {
            let part = rest.intersection(Interval::new(0, end));
            rest.start = part.end;
            Some(part).filter(|part| part.duration() > 0)
        };
        let Some(launch) = tables.launch_of(next) else { return visit(rest, Cause::NoLaunch) };
        match take_until(launch.time.end) {
            Some(late) if self.follows_threads => {
                tables
                    .schedule
                    .split(launch.thread, late, |time, spell| visit(time, Cause::HostLate(spell)));
            }
            Some(late) => visit(late, Cause::HostLate(Spell::default())),
            None => {}
        }

        let wait = tables.wait_of(next);
        let [kernel_end, copy_end] =
            [wait.kernel, wait.copy].map(|it| Some(tables.work_at(it)?.time.end));
        let cause = if copy_end > kernel_end {
            take_until(kernel_end.unwrap_or(0))
                .into_iter()
                .for_each(|time| visit(time, Cause::OtherStream));
            Cause::Copy(None)
        } else if kernel_end.is_some() {
            Cause::OtherStream
        } else if wait.has_unknown_source {
            Cause::UnknownEvent
        } else {
            Cause::Latency
        };
        match (take_until(Nanos::MAX), cause) {
            (Some(time), Cause::Latency) => self.other_processes.split(time, |time, other| {
                visit(time, if other.is_some() { Cause::OtherProcess } else { Cause::Latency });
            }),
            (Some(time), _) => visit(time, cause),
            (None, _) => {}
        }
    }
}
