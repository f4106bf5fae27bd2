//! The worker: the one thread that does whatever may be slow, and the state that it works on.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::environment::{self, ParentRequest};
use super::inbox::Inbox;
use super::request::{SessionOwner, SessionRequest};
use super::sessions::Sessions;
use super::settings::{Author, Settings};
use super::timed_mutex::TimedMutex;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos, Notice, SECOND, notes};
use crate::trace::correlate::WaitingLaunch;
use crate::trace::sink::collector::CollectorSink;
use crate::trace::sink::control::PidRequest;
use crate::trace::sink::traced::{ServiceEvent, StartDataSource, TraceWriter, TracedConnection};
use crate::tracer::backend::Backend;

/// The trigger that `trigger_on_kernel_over` fires.
const SLOW_KERNEL_TRIGGER: &str = "gpufetto.slow_kernel";

/// How often records are collected, which bounds what a crash loses.
const TICK: Nanos = 100 * MILLISECOND;
/// How long a stop waits for work in flight before it records that work as unfinished.
const STOP_TIMEOUT: Nanos = SECOND;
/// The worker ends after this many panics, since it would only go on to panic again.
const MAX_PANICS: usize = 3;

/// The worker drops this when it has finished a command, which wakes whoever waits for that.
pub type CompletionSender = Sender<()>;

/// Something that another thread asks the worker to do.
pub enum WorkerCommand {
    AddBackend(Box<dyn Backend>),
    /// Record for the `gpufetto record` that started this process, during the time that it asks
    /// for.
    RecordForParent(ParentRequest),
    /// Record for a `gpufetto record --pid` that has called on the control socket.
    RecordForPidRequest(Box<PidRequest>),
    /// Complete once `traced` has announced its running sessions, or has turned out to be absent.
    /// From now on, these settings are the defaults of the sessions that other processes ask for.
    AwaitTraced(Box<Settings>, CompletionSender),
    /// Act on a message from `traced`.
    Traced(ServiceEvent),
    /// Start a session that the program has asked for.
    Start(Box<SessionRequest>),
    Stop(SessionOwner, CompletionSender),
    /// Fire this trigger in `traced`, and in each `record --last`.
    Trigger(String),
    /// Reply with each thread's oldest launch that is not known to have finished.
    ListUnfinishedLaunches(Sender<Vec<WaitingLaunch>>),
    /// Tick now. The worker then also computes its next deadline again.
    Wake,
    /// End all sessions, and then the worker. The reply has a receiver for each `gpufetto record`,
    /// which gets a message once everything has been sent to that process.
    Exit(Sender<Vec<Receiver<()>>>),
}

/// All the tracing state of a process.
///
/// The worker locks it for each step. While the worker sleeps, one of the program's threads may
/// lock it and take a step itself. The `runtime` module says why.
pub struct WorkerState {
    sessions: Sessions,
    /// The settings from the environment.
    settings: Settings,
    /// Notices for the start of every trace, such as what was wrong with those settings.
    notices: Vec<Notice>,
    /// The defaults of the sessions that `traced` or `record --pid` asks for.
    session_defaults: Settings,
    /// What the parent `gpufetto record` has asked for, until that session starts.
    assignment: Option<ParentRequest>,
    /// When to stop each session that has a fixed length.
    scheduled_stops: Vec<(Nanos, SessionOwner)>,
    /// Each of these gets a message once a session's trace has been sent to its `gpufetto record`.
    collector_completions: Vec<Receiver<()>>,
    traced: Option<Arc<TracedConnection>>,
    /// This is held until `traced` has announced its running sessions.
    handshake: Option<CompletionSender>,
    next_tick: Nanos,
    panics: usize,
    has_ended: bool,
}

/// Runs the worker thread until the process exits, or the worker has panicked too often.
pub fn run(shared_state: &TimedMutex<WorkerState>, inbox: &Inbox<WorkerCommand>) {
    // The thread that spawned this one needs the state first, so do not lock it until there is a
    // command.
    let Some(first) = inbox.receive() else { return };
    let mut command = Some(first);
    while let Some(mut state) = shared_state.try_lock_for(Duration::MAX) {
        if inbox.take_drain_request() {
            state.next_tick = 0;
        }
        state.step(command);
        state.detach(false);
        if state.has_ended {
            return;
        }
        let deadline = state.next_deadline();
        drop(state);
        command = inbox.receive_until(deadline);
    }
}

impl WorkerState {
    pub fn new(sessions: Sessions, settings: Settings, notices: Vec<Notice>) -> Self {
        Self {
            sessions,
            session_defaults: settings.clone(),
            settings,
            notices,
            assignment: None,
            scheduled_stops: Vec::new(),
            collector_completions: Vec::new(),
            traced: None,
            handshake: None,
            next_tick: 0,
            panics: 0,
            has_ended: false,
        }
    }

    /// Makes every later step do nothing.
    pub fn retire(&mut self) {
        self.has_ended = true;
    }

    /// Executes `command`, and then does whatever is due. A panic ends all sessions.
    pub fn step(&mut self, command: Option<WorkerCommand>) {
        if self.has_ended {
            return;
        }
        let has_panicked = os::catch_panic(true, || {
            if let Some(command) = command {
                self.execute(command);
            }
            if !self.has_ended {
                self.do_what_is_due();
            }
            false
        });
        if has_panicked {
            os::warn("recording stopped after an internal error; the program runs on");
            self.sessions.abandon();
            self.panics += 1;
            if self.panics == MAX_PANICS {
                self.has_ended = true;
                self.sessions.backends.switch_off();
            }
        }
    }

    /// Lets the stopped backends try to detach, and returns whether all have done so.
    pub fn detach(&mut self, is_last_try: bool) -> bool {
        self.sessions.backends.detach(is_last_try);
        self.sessions.backends.next_try().is_none()
    }

    /// Returns when the next step is due. While nothing is, this returns `None`, and the worker
    /// sleeps until it gets a command.
    fn next_deadline(&self) -> Option<Nanos> {
        let has_backlog = self.traced.as_ref().is_some_and(|traced| traced.send_backlog() > 0);
        let needs_ticks = has_backlog || !self.sessions.active.is_empty();
        let deadlines = [
            if needs_ticks { Some(self.next_tick) } else { None },
            self.sessions.backends.next_try(),
            self.assignment.as_ref().map(|assignment| assignment.window.start),
            self.scheduled_stops.iter().map(|&(end, _)| end).min(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn execute(&mut self, command: WorkerCommand) {
        match command {
            WorkerCommand::AddBackend(backend) => self.sessions.add_backend(backend),
            WorkerCommand::RecordForParent(assignment) => {
                let wait =
                    Duration::from_nanos(assignment.window.start.saturating_sub(clock::now()));
                log!(DEBUG, "under `gpufetto record`", starts_in = wait);
                self.assignment = Some(assignment);
            }
            WorkerCommand::RecordForPidRequest(request) => self.start_for_pid_request(*request),
            WorkerCommand::AwaitTraced(settings, done) => {
                self.session_defaults = *settings;
                self.handshake = Some(done);
            }
            WorkerCommand::Traced(event) => self.on_traced(event),
            WorkerCommand::Start(request) => self.sessions.start(*request),
            WorkerCommand::Stop(owner, _done) => {
                self.sessions.stop(|other| other == owner, STOP_TIMEOUT)
            }
            WorkerCommand::Trigger(name) => self.trigger(&name),
            WorkerCommand::ListUnfinishedLaunches(reply) => {
                drop(reply.send(self.sessions.oldest_unfinished_launches()));
            }
            WorkerCommand::Wake => self.next_tick = 0,
            WorkerCommand::Exit(reply) => drop(reply.send(self.exit())),
        }
    }

    fn do_what_is_due(&mut self) {
        let now = clock::now();
        if let Some(assignment) = self.assignment.take_if(|due| due.window.start <= now) {
            self.start_for_parent(&assignment, now);
        }
        let expired =
            Vec::from_iter(self.scheduled_stops.extract_if(.., |&mut (end, _)| end <= now));
        self.sessions.stop(|owner| expired.iter().any(|&(_, other)| other == owner), STOP_TIMEOUT);
        if self.next_tick <= now {
            self.next_tick = now + TICK;
            self.tick();
        }
    }

    /// Moves records into the sinks, and stops the sessions that have to end.
    fn tick(&mut self) {
        self.sessions.tick();
        let must_end = self.sessions.intake.must_end_recordings();
        let mut saw_slow_kernel = false;
        let mut closed = Vec::new();
        for session in &mut self.sessions.active {
            saw_slow_kernel |= session.take_slow_kernel();
            if must_end || session.wants_to_end() {
                closed.push(session.owner);
            }
        }
        if saw_slow_kernel {
            self.trigger(SLOW_KERNEL_TRIGGER);
        }
        self.sessions.stop(|owner| closed.contains(&owner), STOP_TIMEOUT);
        self.scheduled_stops.retain(|(_, owner)| !closed.contains(owner));
    }

    fn trigger(&mut self, name: &str) {
        log!(DEBUG, "a trigger fires", name, is_connected = self.traced.is_some());
        if let Some(traced) = &self.traced {
            traced.activate_trigger(name);
        }
        self.sessions.active.iter_mut().for_each(|session| session.pipeline.note_trigger());
    }

    fn start_for_parent(&mut self, assignment: &ParentRequest, now: Nanos) {
        if assignment.window.end <= now {
            log!(DEBUG, "not recorded: the time that `gpufetto record` asked for is over");
            return;
        }
        match CollectorSink::connect(&assignment.socket) {
            Ok((sink, sent)) => {
                log!(DEBUG, "connected to `gpufetto record`", socket = assignment.socket);
                self.collector_completions.push(sent);
                self.scheduled_stops.push((assignment.window.end, SessionOwner::Collector));
                self.sessions.start(SessionRequest {
                    owner: SessionOwner::Collector,
                    trace: assignment.trace(),
                    shares_pid_namespace: sink.shares_pid_namespace(),
                    direct_connection: Some(sink.direct_connection()),
                    sink: Box::new(sink),
                    settings: Settings {
                        segment_length: assignment.segment_length,
                        ..self.settings.clone()
                    },
                    notices: self.notices.clone(),
                });
            }
            Err(error) => os::warn(&format!(
                "this process is not recorded: cannot reach `gpufetto record` at {}: {error}",
                assignment.socket.display()
            )),
        }
    }

    fn start_for_pid_request(&mut self, PidRequest { order, sink, sent }: PidRequest) {
        log!(DEBUG, "`gpufetto record` asks for a session", order);
        let (owner, trace) = (SessionOwner::PidRequest { trace: order.trace }, order.trace);
        let (mut settings, notices) = self.session_settings(&order.settings);
        settings.segment_length = order.segment_nanos;
        self.collector_completions.retain(|sent| sent.try_recv() == Err(TryRecvError::Empty));
        self.collector_completions.push(sent);
        self.sessions.start(SessionRequest {
            owner,
            trace,
            shares_pid_namespace: sink.shares_pid_namespace(),
            direct_connection: Some(sink.direct_connection()),
            sink: Box::new(sink),
            settings,
            notices,
        });
        // The duration counts from here, since starting a vendor's library takes a while.
        if let Some(duration) = order.duration_nanos {
            self.scheduled_stops.push((clock::now().saturating_add(duration), owner));
        }
        // Tick at once, because the first summary tells the caller that recording has begun.
        self.next_tick = 0;
    }

    /// Returns the settings for a session that another process asks for with `text`, and the
    /// notices for the start of its trace.
    fn session_settings(&self, text: &str) -> (Settings, Vec<Notice>) {
        let mut settings = self.session_defaults.clone();
        let errors = settings.apply(text, Author::Session);
        let errors = errors.iter().map(|error| format!("the session's config has a {error}"));
        (settings, self.notices.iter().cloned().chain(errors.map(Notice::Warning)).collect())
    }

    fn on_traced(&mut self, event: ServiceEvent) {
        match (event, self.traced.clone()) {
            (ServiceEvent::Connected(connection), _) => self.traced = Some(connection),
            (ServiceEvent::Settled, _) => self.handshake = None,
            (ServiceEvent::Disconnected, _) => {
                self.traced = None;
                self.sessions
                    .stop(|owner| matches!(owner, SessionOwner::Traced { .. }), STOP_TIMEOUT);
            }
            (ServiceEvent::Start(start), Some(traced)) => {
                self.start_traced(&traced, start);
            }
            (ServiceEvent::Stop { instance }, Some(traced)) => {
                self.sessions
                    .stop(|owner| owner == SessionOwner::Traced { instance }, STOP_TIMEOUT);
                traced.notify_stopped(instance);
            }
            (ServiceEvent::Flush { request }, Some(traced)) => {
                log!(TRACE, "traced asks for a flush", request);
                self.sessions.tick();
                for session in &mut self.sessions.active {
                    session.pipeline.sink().flush();
                }
                traced.acknowledge_flush(request);
            }
            (ServiceEvent::ClearIncrementalState { instances }, _) => {
                for session in &mut self.sessions.active {
                    if let SessionOwner::Traced { instance } = session.owner
                        && instances.contains(&instance)
                    {
                        session.pipeline.start_afresh();
                    }
                }
            }
            (_, None) => {}
        }
    }

    fn start_traced(&mut self, traced: &Arc<TracedConnection>, start: StartDataSource) {
        let StartDataSource { instance, trace, buffer, settings: text } = start;
        log!(DEBUG, "traced asks for a session", instance, buffer, settings = text);
        let (settings, mut notices) = self.session_settings(&text);
        if let Some(command) = environment::command() {
            notices.push(Notice::Info(format!("{}{command}", notes::STARTED_BY)));
        }
        self.sessions.start(SessionRequest {
            owner: SessionOwner::Traced { instance },
            trace,
            sink: Box::new(TraceWriter::new(traced.clone(), buffer)),
            direct_connection: None,
            settings,
            notices,
            shares_pid_namespace: traced.shares_pid_namespace(),
        });
        traced.notify_started(instance);
    }

    /// Ends all sessions because the process is exiting. The backends do not detach, because
    /// tearing down a vendor's library would race with that library's own exit handlers.
    fn exit(&mut self) -> Vec<Receiver<()>> {
        log!(DEBUG, "the process is exiting");
        self.has_ended = true;
        let waits = self.sessions.backends.any_records_only_finished_work();
        self.sessions.stop(|_| true, if waits { STOP_TIMEOUT } else { 0 });
        self.sessions.backends.switch_off();
        if let Some(traced) = &self.traced {
            traced.send_backlog();
        }
        std::mem::take(&mut self.collector_completions)
    }
}

#[cfg(test)]
mod tests;
