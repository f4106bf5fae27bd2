//! Finds the gaps between kernels, and says why each part of a gap passed with no kernel running.
//!
//! A gap is cut where the launch of the next kernel returned. Until then the host was late. After
//! that, the kernel was waiting for something. A copy that was running explains either part better,
//! and a collective on the copy engines explains it best.

use super::shared_gpu::SharedGpu;
use super::view::{View, WorkList};
use crate::analysis::interval_map::IntervalMap;
use crate::analysis::tables::rows::{Tables, WorkRow};
use crate::analysis::tables::schedule::ThreadStatus;
use crate::trace::activity::{Coverage, Interval, MILLISECOND, Nanos, ThreadState};

/// Work that waits for this long after its launch is not merely on its way to the GPU. That takes
/// under 10 µs on an H100 and up to about 50 µs on an MI300, while another process's turn on a
/// shared H100 takes 100 µs or more.
pub const MIN_HELD_BACK: Nanos = MILLISECOND / 10;

/// A time in which no kernel ran.
#[derive(Clone, Copy)]
pub struct Gap<'a> {
    pub time: Interval,
    /// The kernel that ends the gap. The gap at the end of the last step has none.
    pub next: Option<&'a WorkRow>,
}

/// What a GPU was waiting for during part of a gap.
#[derive(Clone, Copy)]
pub enum IdleCause<'a> {
    /// The next kernel had not been launched. This has the status of the launching thread.
    HostLate(ThreadStatus),
    /// This has the copy or fill if it was running then, and not just awaited.
    Copy(Option<&'a WorkRow>),
    /// A collective was running on the copy engines, or waiting there for other ranks.
    Collective,
    OtherStream,
    UnknownEvent,
    MemoryOperation,
    OtherProcess,
    Latency,
    NoLaunch,
}

impl IdleCause<'_> {
    /// Programs rely on these names, and sql/gpufetto.sql has the same ones.
    pub fn name(self) -> &'static str {
        match self {
            Self::HostLate(status) => match status.state {
                None => "host late",
                Some(ThreadState::Running) => "host late: running",
                Some(ThreadState::Runnable) => "host late: runnable but off CPU",
                Some(ThreadState::Sleeping) => "host late: sleeping",
                Some(ThreadState::InIo) => "host late: in I/O",
            },
            Self::Copy(_) => "waiting for a copy",
            Self::Collective => "waiting for a collective",
            Self::OtherStream => "waiting for another stream",
            Self::UnknownEvent => "waiting for an event, source unknown",
            Self::MemoryOperation => "waiting for a stream memory operation",
            Self::OtherProcess => "another process had the GPU",
            Self::Latency => "launch latency",
            Self::NoLaunch => "launch not in the trace",
        }
    }

    /// Returns the cause as a trace without the scheduler's events would show it.
    pub fn without_scheduling(self) -> Self {
        match self {
            Self::HostLate(_) => Self::HostLate(ThreadStatus::default()),
            other => other,
        }
    }
}

/// Returns the gaps before the kernels in scope, between the first and last kernel of each window.
pub fn gaps_between_kernels<'a>(view: &View<'a>, list: &WorkList) -> impl Iterator<Item = Gap<'a>> {
    list.windows().flat_map(move |window| gaps(view, list, window, None))
}

/// Returns the gaps of the window that holds `span`, including those at the two ends of `span`.
pub fn gaps_in_span<'a>(
    view: &View<'a>,
    list: &WorkList,
    span: Interval,
) -> impl Iterator<Item = Gap<'a>> {
    gaps(view, list, list.window_at(span.start), Some(span))
}

fn gaps<'a>(
    view: &View<'a>,
    list: &WorkList,
    window: Interval,
    span: Option<Interval>,
) -> impl Iterator<Item = Gap<'a>> {
    let mut busy = Coverage::since(span.map(|span| span.start));
    let kernels = view.works_in_window(list, window).filter(|work| view.tables.is_kernel(work));
    let end = span.map(|span| (Interval::new(span.end, span.end), None));
    kernels.map(|kernel| (kernel.time, Some(kernel))).chain(end).filter_map(move |(time, next)| {
        let mut time = busy.add(time)?;
        if let Some(next) = next {
            time.start = time.start.max(view.in_scope_since(next)?);
        }
        if time.start < time.end { Some(Gap { time, next }) } else { None }
    })
}

/// Divides the gaps of one list of work among their causes.
pub struct GapExplainer<'a, 'v> {
    tables: &'a Tables,
    copies: IntervalMap<&'a WorkRow>,
    copy_collectives: IntervalMap<()>,
    /// If other processes use the GPU, this has their work and the index of the list's own process.
    sharing: Option<(&'v SharedGpu, usize)>,
    /// A stream is idle for most of its thread's life, so that thread's states would say little.
    uses_scheduling: bool,
}

impl<'a, 'v> GapExplainer<'a, 'v> {
    pub fn new(view: &'v View<'a>, list: &WorkList) -> Self {
        let tables = view.tables;
        let copies = || view.all_works(list).filter(|work| tables.type_of(work).is_copy_or_fill());
        let communicating = copies().filter(|copy| tables.type_of(copy).is_communication);
        Self {
            tables,
            copies: IntervalMap::new(copies().map(|copy| (copy.time, copy))),
            copy_collectives: if tables.has_communication {
                IntervalMap::new(communicating.map(|copy| (tables.communication_time(copy), ())))
            } else {
                IntervalMap::new([])
            },
            sharing: view.shared_gpu(list.gpu).zip(list.process),
            uses_scheduling: list.stream.is_none(),
        }
    }

    /// Calls `visit` with each part of `gap` in order, and with its cause.
    #[inline]
    pub fn explain(&self, gap: Gap<'a>, mut visit: impl FnMut(Interval, IdleCause<'a>)) {
        self.copy_collectives.split(gap.time, |time, collective| {
            if collective.is_some() {
                return visit(time, IdleCause::Collective);
            }
            self.copies.split(time, |time, copy| match (copy, gap.next) {
                (Some(_), _) => visit(time, IdleCause::Copy(copy)),
                (None, Some(next)) => self.explain_without_copies(time, next, &mut visit),
                (None, None) => visit(time, IdleCause::HostLate(ThreadStatus::default())),
            });
        });
    }

    #[inline]
    fn explain_without_copies(
        &self,
        mut rest: Interval,
        next: &WorkRow,
        visit: &mut impl FnMut(Interval, IdleCause<'a>),
    ) {
        let tables = self.tables;
        let Some(launch) = tables.launch_of(next) else { return visit(rest, IdleCause::NoLaunch) };
        if let Some(late) = rest.take_until(launch.time.end) {
            if self.uses_scheduling {
                let visit_status = |time, status| visit(time, IdleCause::HostLate(status));
                tables.schedule.split(launch.thread, late, visit_status);
            } else {
                visit(late, IdleCause::HostLate(ThreadStatus::default()));
            }
        }

        let wait = tables.wait_of(next);
        let [kernel_end, copy_end] =
            [wait.kernel, wait.copy].map(|index| Some(tables.work_at(index)?.time.end));
        let cause = if copy_end > kernel_end {
            if let Some(time) = rest.take_until(kernel_end.unwrap_or(0)) {
                visit(time, IdleCause::OtherStream);
            }
            IdleCause::Copy(None)
        } else if kernel_end.is_some() {
            IdleCause::OtherStream
        } else if wait.has_unknown_source {
            IdleCause::UnknownEvent
        } else if wait.has_memory_operation {
            IdleCause::MemoryOperation
        } else {
            IdleCause::Latency
        };
        match (cause, self.sharing) {
            _ if rest.duration() == 0 => {}
            (IdleCause::Latency, Some((gpu, process))) => {
                gpu.split(process, rest, |time, is_taken| {
                    visit(
                        time,
                        if is_taken { IdleCause::OtherProcess } else { IdleCause::Latency },
                    );
                })
            }
            _ => visit(rest, cause),
        }
    }
}
