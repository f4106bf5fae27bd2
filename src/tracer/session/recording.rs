//! One live session: what belongs in it, and when it ends.

use super::memory_guard::MemoryGuard;
use super::settings::Settings;
use crate::os;
use crate::trace::activity::Process;
use crate::trace::activity::{
    Activity, Call, Collective, Count, Fact, HostEvent, Interval, KernelPatterns, NameCache, Nanos,
    Notice, Operation, Place, SECOND, ThreadId, Timing, Work, WorkKind,
};
use crate::trace::correlate::Horizon;
use crate::trace::encode::{Layout, Style};
use crate::trace::pipeline::Pipeline;
use crate::trace::sink::Sink;
use crate::tracer::annotate::Detail;
use crate::tracer::counters::{self, DEFAULT_INTERVAL};

/// Times further than this from the session are in some other clock.
const PLAUSIBLE_BEFORE: Nanos = 3600 * SECOND;
const PLAUSIBLE_AFTER: Nanos = 60 * SECOND;

pub type LiveSink = Box<dyn Sink + Send>;

/// Who asked for a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The `gpufetto record` that started the process.
    Collector,
    /// One that came later, through the control socket.
    Caller {
        trace: u64,
    },
    Traced {
        instance: u64,
    },
    Program {
        handle: u64,
    },
}

pub struct Request {
    pub owner: Owner,
    /// The same for all processes that record into one trace.
    pub trace: u64,
    pub sink: LiveSink,
    pub settings: Settings,
    /// What the trace is to say from the start, such as what was wrong with the settings.
    pub notices: Vec<Notice>,
    /// Whether the trace's reader numbers processes as this one does.
    pub shares_pid_namespace: bool,
}

pub struct Recording {
    pub owner: Owner,
    pub pipeline: Pipeline<LiveSink>,
    pub detail: Detail,
    counters: Option<counters::Subscription>,
    memory: MemoryGuard,
    window: Interval,
    slow_kernel_limit: Option<Nanos>,
    saw_slow_kernel: bool,
    communication: KernelPatterns,
    /// What each kernel does, if it is among those.
    operations: NameCache<Option<Operation>>,
    last_thread: Option<ThreadId>,
}

impl Recording {
    /// Returns none if the job has no memory to spare. Its trace then says only that.
    pub fn start(request: Request, now: Nanos) -> Option<Self> {
        let memory = MemoryGuard::for_new_recording(request.settings.min_free_memory);
        let mut recording = Self::new(request, now);
        match memory {
            Ok(memory) => Some(Self { memory, ..recording }),
            Err(why) => {
                recording.tell(Notice::Gap(why));
                recording.pipeline.upstream_counts()[Count::Refusals] += 1;
                recording.finish(now);
                None
            }
        }
    }

    fn new(request: Request, start: Nanos) -> Self {
        let Request { owner, trace, sink, settings, notices, shares_pid_namespace } = request;
        // Perfetto translates the pids of tracks between namespaces, but not those of render stages.
        let fitting_layout = if shares_pid_namespace { Layout::Gpu } else { Layout::TrackEvent };
        let style =
            Style { layout: settings.layout.unwrap_or(fitting_layout), rows: settings.rows };
        let rank = os::process::rank();
        let process = Process {
            pid: std::process::id(),
            name: os::process::name(),
            rank,
            ..Process::default()
        };
        let mut pipeline = Pipeline::new(sink, style, process);
        if rank.is_some() && shares_pid_namespace && matches!(owner, Owner::Traced { .. }) {
            pipeline.keep_process_name();
        }
        if let Some(name) = settings.capture_range {
            pipeline.capture_only(name);
        }
        let interval = settings.counter_interval.unwrap_or(DEFAULT_INTERVAL);
        let counters = match settings.counters {
            Some(false) => None,
            _ => Some(counters::Subscription::new(
                trace,
                settings.recorder.unwrap_or(trace),
                interval,
            )),
        };
        let mut recording = Self {
            owner,
            pipeline,
            detail: settings.detail,
            counters,
            memory: MemoryGuard::default(),
            window: Interval::new(start, Nanos::MAX),
            slow_kernel_limit: settings.trigger_on_kernel_over,
            saw_slow_kernel: false,
            communication: settings.communication,
            operations: NameCache::default(),
            last_thread: None,
        };
        notices.into_iter().for_each(|notice| recording.tell(notice));
        recording
    }

    pub fn warn(&mut self, message: String) {
        self.tell(Notice::Warning(message));
    }

    fn tell(&mut self, notice: Notice) {
        if let Some(message) = notice.warning() {
            os::warn(message);
        }
        self.pipeline.push(Activity::Fact(Fact::Notice(notice)));
    }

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
        match (&mut self.counters, &record) {
            (Some(counters), Activity::Fact(Fact::Device(device))) => counters.learn(device),
            (
                Some(counters),
                Activity::Work(Work { device, .. })
                | Activity::Host(HostEvent::Allocation { device, .. }),
            ) => {
                counters.note_use(*device);
            }
            _ => {}
        }
        self.pipeline.push(record);
    }

    fn mark_communication(&mut self, work: &mut Work) {
        let name = &work.name;
        let operation = |_: &[u8]| self.communication.has(name).then(|| Operation::in_name(name));
        if let Some(operation) = self.operations.get_or_make(name.as_bytes(), operation) {
            Collective { operation, ..Collective::default() }.describe(work);
        }
    }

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

    fn admit_event(&mut self, event: &mut HostEvent, now: Nanos) -> bool {
        // Another session may want them, but paths must stay out of this one's trace.
        if !self.detail.stacks {
            match event {
                HostEvent::Call(Call { stack, .. }) | HostEvent::GraphNode { stack, .. } => {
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

    /// Threads state their names now and then, but a vendor's records have only their ids.
    fn look_up_name(&mut self, thread: ThreadId) {
        if self.last_thread.replace(thread) != Some(thread) && !self.pipeline.knows_thread(thread) {
            let name = os::thread::name_of(thread).unwrap_or_else(|| "exited thread".into());
            self.pipeline.push(Activity::Fact(Fact::ThreadName(thread, name)));
        }
    }

    pub fn advance(&mut self, horizon: Horizon) {
        self.take_readings(horizon.now);
        self.pipeline.advance(horizon);
        self.pipeline.checkpoint(horizon.now);
    }

    fn take_readings(&mut self, now: Nanos) {
        if let Some(counters) = &mut self.counters {
            counters.take_records().into_iter().for_each(|record| self.push(record, now));
        }
    }

    /// Whether the sink is done with it, or the job is running out of memory.
    pub fn wants_to_end(&mut self) -> bool {
        if let Err(why) = self.memory.check() {
            self.tell(Notice::Gap(why));
            return true;
        }
        self.pipeline.sink().wants_to_end()
    }

    pub fn take_slow_kernel(&mut self) -> bool {
        std::mem::take(&mut self.saw_slow_kernel)
    }

    /// Later calls are left out. The work of earlier ones is still taken.
    pub fn end_at(&mut self, end: Nanos) {
        self.take_readings(end);
        self.counters = None;
        self.window.end = end;
        self.pipeline.end_at(end);
    }

    pub fn finish(mut self, now: Nanos) {
        self.pipeline.drain(now);
        let counts = self.pipeline.counts();
        let explained = counts[Count::LostInFlight] + counts[Count::LostInQueue];
        let missing = counts[Count::LaunchesWithoutWork].saturating_sub(explained);
        // A few are normal: a graph captured since before the session, or work still queued.
        if missing > counts[Count::Kernels] / 2 && !self.pipeline.sink().is_closed() {
            self.warn(format!(
                "{missing} kernel launches got no kernel from the GPU vendor's library, which \
                 reported {} in all; `gpufetto doctor` shows its version",
                counts[Count::Kernels]
            ));
        }
        // A process with nothing to show stays out of the file. `record` still gets its summary.
        let is_for_record = matches!(self.owner, Owner::Collector | Owner::Caller { .. });
        if is_for_record && self.pipeline.is_uneventful() {
            return self.pipeline.close_in_silence();
        }
        self.pipeline.close(now);
    }
}
