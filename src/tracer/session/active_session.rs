//! One session while it records: which records belong in its trace, and when it has to end.

use std::sync::{Arc, Mutex};

use super::memory_guard::MemoryGuard;
use super::request::{LiveSink, SessionOwner, SessionRequest};
use crate::os;
use crate::trace::activity::memory::{MemoryChange, MemoryEvent};
use crate::trace::activity::{
    Activity, Call, Collective, Count, Fact, HostEvent, HostSample, Interval, KernelPatterns,
    NameCache, Nanos, Notice, Operation, Place, SECOND, ThreadId, Timing, Work, WorkKind,
};
use crate::trace::correlate::Horizon;
use crate::trace::encode::{Layout, Style};
use crate::trace::pipeline::{FailureCopier, Pipeline};
use crate::tracer::annotate::AnnotationOptions;
use crate::tracer::counters::{self, DEFAULT_INTERVAL};
use crate::tracer::sampler;

/// A time that is this long before the session's start must be in some other clock.
const PLAUSIBLE_BEFORE: Nanos = 3600 * SECOND;
/// A time that is this far in the future must be in some other clock.
const PLAUSIBLE_AFTER: Nanos = 60 * SECOND;

/// A session that is recording. Every record of the shared collection is offered to it, and it
/// passes those that belong in its trace to its own pipeline.
pub struct ActiveSession {
    pub owner: SessionOwner,
    pub pipeline: Pipeline<LiveSink>,
    pub annotations: AnnotationOptions,
    pub wants_host_samples: bool,
    pub failure_copier: Option<Arc<FailureCopier>>,
    counters: Option<counters::CounterSubscription>,
    memory: MemoryGuard,
    /// The time that the session covers. Its end is `Nanos::MAX` until the session is stopped.
    window: Interval,
    slow_kernel_limit: Option<Nanos>,
    saw_slow_kernel: bool,
    /// The kernels that the setting `communication` names.
    communication: KernelPatterns,
    /// Caches, by kernel name, the collective operation of each kernel that `communication`
    /// matches.
    operations: NameCache<Option<Operation>>,
    /// The thread of the last event, whose name needs no second look-up.
    last_thread: Option<ThreadId>,
}

impl ActiveSession {
    /// Starts a session. If the job has no memory to spare, this writes only that to the trace and
    /// returns `None`.
    pub fn start(request: SessionRequest, now: Nanos) -> Option<Self> {
        let memory = MemoryGuard::for_new_session(request.settings.min_free_memory);
        let mut session = Self::new(request, now);
        match memory {
            Ok(memory) => Some(Self { memory, ..session }),
            Err(why) => {
                session.add_notice(Notice::Gap(why));
                session.pipeline.upstream_counts()[Count::Refusals] += 1;
                session.finish(now);
                None
            }
        }
    }

    fn new(request: SessionRequest, start: Nanos) -> Self {
        let SessionRequest {
            owner,
            trace,
            sink,
            direct_connection,
            settings,
            notices,
            shares_pid_namespace,
        } = request;
        // Perfetto translates the pids of tracks between namespaces, but not those of render
        // stages.
        let default_layout = if shares_pid_namespace { Layout::Gpu } else { Layout::TrackEvent };
        let style =
            Style { layout: settings.layout.unwrap_or(default_layout), rows: settings.rows };
        let process = os::process::identity();
        let rank = process.rank;
        let mut pipeline = Pipeline::new(sink, style, process.clone());
        let failure_copier =
            direct_connection.filter(|_| settings.annotations.memory).map(|connection| {
                Arc::new(FailureCopier {
                    recording: pipeline.id(),
                    style,
                    process,
                    wants_stacks: settings.annotations.stacks,
                    devices: Mutex::default(),
                    connection,
                })
            });
        if rank.is_some() && shares_pid_namespace && matches!(owner, SessionOwner::Traced { .. }) {
            pipeline.keep_process_name();
        }
        if let Some(name) = settings.capture_range {
            pipeline.capture_only(name);
        }
        if let Some(length) = settings.segment_length {
            pipeline.cut_into_segments(length, start);
        }
        if !settings.annotations.memory {
            pipeline.omit_memory_profiles();
        }
        let interval = settings.counter_interval.unwrap_or(DEFAULT_INTERVAL);
        let counters = match settings.counters {
            Some(false) => None,
            _ => Some(counters::CounterSubscription::new(
                trace,
                settings.recorder.unwrap_or(trace),
                interval,
            )),
        };
        let mut session = Self {
            owner,
            pipeline,
            annotations: settings.annotations,
            wants_host_samples: !settings.omit_host_samples,
            failure_copier,
            counters,
            memory: MemoryGuard::default(),
            window: Interval::new(start, Nanos::MAX),
            slow_kernel_limit: settings.trigger_on_kernel_over,
            saw_slow_kernel: false,
            communication: settings.communication,
            operations: NameCache::default(),
            last_thread: None,
        };
        for notice in notices {
            session.add_notice(notice);
        }
        session
    }

    pub fn warn(&mut self, message: String) {
        self.add_notice(Notice::Warning(message));
    }

    /// Puts `notice` in the trace, and prints it if it is a warning.
    fn add_notice(&mut self, notice: Notice) {
        if let Some(message) = notice.warning() {
            os::warn(message);
        }
        self.pipeline.push(Activity::Fact(Fact::Notice(notice)));
    }

    /// Adds `record` to the trace if it belongs there.
    #[inline]
    pub fn push(&mut self, mut record: Activity, now: Nanos) {
        let belongs = match &mut record {
            Activity::Work(work) => self.admit_work(work, now),
            Activity::Host(event) => self.admit_event(event, now),
            Activity::Dependency(..) | Activity::Fact(_) => true,
        };
        if !belongs {
            return;
        }
        if let (Activity::Fact(Fact::Device(device)), Some(copier)) =
            (&record, &self.failure_copier)
        {
            copier.learn_device(device);
        }
        match (&mut self.counters, &record) {
            (Some(counters), Activity::Fact(Fact::Device(device))) => counters.add_device(device),
            (
                Some(counters),
                Activity::Work(Work { device, .. })
                | Activity::Host(HostEvent::Memory(MemoryEvent {
                    change:
                        MemoryChange::Allocated { device, .. } | MemoryChange::Cached { device, .. },
                    ..
                })),
            ) => {
                counters.note_use(*device);
            }
            _ => {}
        }
        self.pipeline.push(record);
    }

    /// Adds the samples of one stall, as far as they lie in the session, and a slice around them.
    pub fn push_stall(&mut self, samples: &[HostSample]) {
        if !self.wants_host_samples {
            return;
        }
        let mut samples = samples.to_vec();
        samples.retain_mut(|sample| {
            sample.time = sample.time.intersection(self.window);
            if !self.annotations.stacks {
                sample.stack = None;
            }
            sample.time.duration() > 0
        });
        let Some(slice) = sampler::stall_slice(&samples) else { return };
        self.look_up_name(samples[0].thread);
        self.pipeline.push(Activity::Host(HostEvent::Slice(slice)));
        for sample in samples {
            self.pipeline.push(Activity::Host(HostEvent::HostSample(sample)));
        }
    }

    /// Marks a kernel as a collective if the setting `communication` names it.
    fn mark_communication(&mut self, work: &mut Work) {
        let name = &work.name;
        let operation = |_: &[u8]| {
            if self.communication.has(name) { Some(Operation::in_name(name)) } else { None }
        };
        if let Some(operation) = self.operations.get_or_make(name.as_bytes(), operation) {
            Collective { operation, ..Collective::default() }.describe(work);
        }
    }

    /// Returns whether `work` belongs in this session. Work whose times cannot be right is kept,
    /// but is marked as untimed.
    fn admit_work(&mut self, work: &mut Work, now: Nanos) -> bool {
        if work.kind == WorkKind::Kernel && !self.communication.is_empty() {
            self.mark_communication(work);
        }
        if work.timing == Timing::Unfinished && work.time.start == 0 {
            return true;
        }
        let end = if work.timing == Timing::Unfinished { now } else { work.time.end };
        if !self.is_plausible(Interval::new(work.time.start, end), now) {
            (work.timing, work.time) = (Timing::Untimed, Interval::new(now, now));
            return true;
        }
        let is_slow = self.slow_kernel_limit.is_some_and(|limit| work.time.duration() > limit);
        self.saw_slow_kernel |= is_slow && work.kind == WorkKind::Kernel;
        end >= self.window.start
    }

    /// Returns whether `event` belongs in this session. An event whose time cannot be right is
    /// dropped and counted.
    fn admit_event(&mut self, event: &mut HostEvent, now: Nanos) -> bool {
        // Stacks may be collected for another session. They hold the paths of source files, which
        // must stay out of the trace of a session that has stacks off.
        if !self.annotations.stacks {
            match event {
                HostEvent::Call(Call { stack, .. })
                | HostEvent::GraphNode { stack, .. }
                | HostEvent::Memory(MemoryEvent { stack, .. }) => {
                    *stack = None;
                }
                HostEvent::Forward { .. } | HostEvent::Backward { .. } => return false,
                _ => {}
            }
        }
        let time = event.time();
        if !self.is_plausible(time, now) {
            self.pipeline.upstream_counts()[Count::LostUntimed] += 1;
            return false;
        }
        if let HostEvent::Call(Call { thread, .. })
        | HostEvent::RangeBegin { thread, .. }
        | HostEvent::Memory(MemoryEvent { thread: Some(thread), .. })
        | HostEvent::Mark { place: Place::Thread(thread), .. } = *event
        {
            self.look_up_name(thread);
        }
        time.end >= self.window.start && time.start <= self.window.end
    }

    fn is_plausible(&self, time: Interval, now: Nanos) -> bool {
        time.start > self.window.start.saturating_sub(PLAUSIBLE_BEFORE)
            && time.start <= time.end
            && time.end < now + PLAUSIBLE_AFTER
    }

    /// Adds the thread's name to the trace if it is not there yet. A thread that writes to the
    /// journal gives its own name, but a vendor's records have only the thread's id.
    fn look_up_name(&mut self, thread: ThreadId) {
        if self.last_thread.replace(thread) != Some(thread) && !self.pipeline.knows_thread(thread) {
            let name = os::thread::name_of(thread).unwrap_or_else(|| "exited thread".into());
            self.pipeline.push(Activity::Fact(Fact::ThreadName(thread, name)));
        }
    }

    /// Writes out what is complete at `horizon`.
    pub fn advance(&mut self, horizon: Horizon) {
        self.take_counter_samples(horizon.now);
        self.pipeline.advance(horizon);
        self.pipeline.checkpoint(horizon.now);
    }

    fn take_counter_samples(&mut self, now: Nanos) {
        if let Some(counters) = &mut self.counters {
            for record in counters.take_records() {
                self.push(record, now);
            }
        }
    }

    /// Returns whether the session should end, because its sink asks for that or because the job is
    /// running out of memory.
    pub fn wants_to_end(&mut self) -> bool {
        if let Err(why) = self.memory.check() {
            self.add_notice(Notice::Gap(why));
            return true;
        }
        self.pipeline.sink().wants_to_end()
    }

    /// Returns whether a kernel has exceeded `trigger_on_kernel_over` since the last call.
    pub fn take_slow_kernel(&mut self) -> bool {
        std::mem::take(&mut self.saw_slow_kernel)
    }

    /// Leaves out the calls that begin after `end`. The GPU work of earlier calls is still
    /// accepted.
    pub fn end_at(&mut self, end: Nanos) {
        self.take_counter_samples(end);
        self.counters = None;
        self.window.end = end;
        self.pipeline.end_at(end);
    }

    /// Writes out the rest, warns if many launches got no kernel, and closes the sink.
    pub fn finish(mut self, now: Nanos) {
        self.pipeline.drain(now);
        let counts = self.pipeline.counts();
        let explained = counts[Count::LostInFlight] + counts[Count::LostInQueue];
        let missing = counts[Count::LaunchesWithoutWork].saturating_sub(explained);
        // A few launches without a kernel are normal. They may have gone into a graph whose capture
        // began before the session, or their work may still be queued.
        if missing > counts[Count::Kernels] / 2 && !self.pipeline.sink().is_closed() {
            self.warn(format!(
                "{missing} kernel launches got no kernel from the GPU vendor's library, which \
                 reported {} in all; `gpufetto doctor` shows its version",
                counts[Count::Kernels]
            ));
        }
        // A process with nothing to show stays out of the file. `record` still gets its summary.
        let is_for_record =
            matches!(self.owner, SessionOwner::Collector | SessionOwner::PidRequest { .. });
        if is_for_record && self.pipeline.is_uneventful() {
            return self.pipeline.close_in_silence();
        }
        self.pipeline.close(now);
    }
}
