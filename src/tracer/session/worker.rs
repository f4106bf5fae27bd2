//! All tracing state, and the thread that does with it whatever may be slow.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::Duration;

use super::environment::{self, Assignment};
use super::inbox::Inbox;
use super::recording::{Owner, Request};
use super::sessions::Sessions;
use super::settings::{Author, Settings};
use super::turns::Turns;
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos, Notice, SECOND, notes};
use crate::trace::sink::collector::CollectorSink;
use crate::trace::sink::control::Ordered;
use crate::trace::sink::traced::{Connection, ServiceEvent, Start, TraceWriter};
use crate::tracer::backend::Backend;

/// The trigger that `trigger_on_kernel_over` fires.
const SLOW_KERNEL_TRIGGER: &str = "gpufetto.slow_kernel";

/// How often records are collected, which bounds what a crash loses.
const TICK: Nanos = 100 * MILLISECOND;
/// How long a stop waits for work in flight before calling it unfinished.
const STOP_PATIENCE: Nanos = SECOND;
/// After this many the worker ends, since it would only go on to panic again.
const MAX_PANICS: usize = 3;

/// Dropped or sent to when a command is done.
pub type Done = Sender<()>;

pub enum Command {
    AddBackend(Box<dyn Backend>),
    /// Record for `gpufetto record`, during its window.
    Assign(Assignment),
    /// Record for a `gpufetto record` that has called.
    Order(Box<Ordered>),
    /// Wait for the first word from the producer's thread. From now on, the sessions that others
    /// ask for start from these settings.
    AwaitTraced(Box<Settings>, Done),
    Traced(ServiceEvent),
    Start(Box<Request>),
    Stop(Owner, Done),
    Trigger(String),
    Wake,
    /// Ends everything. The reply says when each collector has been sent all.
    Exit(Sender<Vec<Receiver<()>>>),
}

pub struct Worker {
    sessions: Sessions,
    /// The environment's, and what was wrong with them.
    settings: Settings,
    notices: Vec<Notice>,
    session_defaults: Settings,
    assignment: Option<Assignment>,
    /// When the recordings of a given length are over.
    ends: Vec<(Nanos, Owner)>,
    sent_to_collectors: Vec<Receiver<()>>,
    traced: Option<Arc<Connection>>,
    handshake: Option<Done>,
    next_tick: Nanos,
    panics: usize,
    has_ended: bool,
}

/// The worker's thread. Between its turns, the program's threads may take one.
pub fn serve(worker: &Turns<Worker>, inbox: &Inbox<Command>) {
    // The thread that starts us needs the worker first, so do not take it before there is a command.
    let Some(first) = inbox.receive() else { return };
    let mut command = Some(first);
    while let Some(mut turn) = worker.take(Duration::MAX) {
        if inbox.take_drain_request() {
            turn.next_tick = 0;
        }
        turn.step(command);
        turn.detach(false);
        if turn.has_ended {
            return;
        }
        let deadline = turn.next_deadline();
        drop(turn);
        command = inbox.receive_until(deadline);
    }
}

impl Worker {
    pub fn new(sessions: Sessions, settings: Settings, notices: Vec<Notice>) -> Self {
        Self {
            sessions,
            session_defaults: settings.clone(),
            settings,
            notices,
            assignment: None,
            ends: Vec::new(),
            sent_to_collectors: Vec::new(),
            traced: None,
            handshake: None,
            next_tick: 0,
            panics: 0,
            has_ended: false,
        }
    }

    /// Has it ignore all commands from now on.
    pub fn retire(&mut self) {
        self.has_ended = true;
    }

    /// Obeys `command`, and does what is due.
    pub fn step(&mut self, command: Option<Command>) {
        if self.has_ended {
            return;
        }
        let has_panicked = os::contain(true, || {
            if let Some(command) = command {
                self.obey(command);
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
                self.sessions.sources.switch_off();
            }
        }
    }

    /// Returns whether the backends are done with detaching.
    pub fn detach(&mut self, is_last_try: bool) -> bool {
        self.sessions.sources.detach(is_last_try);
        self.sessions.sources.next_try().is_none()
    }

    /// None while idle: then the thread sleeps until it is told something.
    fn next_deadline(&self) -> Option<Nanos> {
        let has_backlog = self.traced.as_ref().is_some_and(|traced| traced.send_backlog() > 0);
        let deadlines = [
            (has_backlog || !self.sessions.recordings.is_empty()).then_some(self.next_tick),
            self.sessions.sources.next_try(),
            self.assignment.as_ref().map(|assignment| assignment.window.start),
            self.ends.iter().map(|&(end, _)| end).min(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::AddBackend(backend) => self.sessions.add_backend(backend),
            Command::Assign(assignment) => {
                let wait =
                    Duration::from_nanos(assignment.window.start.saturating_sub(clock::now()));
                log!(DEBUG, "under `gpufetto record`", starts_in = wait);
                self.assignment = Some(assignment);
            }
            Command::Order(ordered) => self.start_ordered(*ordered),
            Command::AwaitTraced(settings, done) => {
                self.session_defaults = *settings;
                self.handshake = Some(done);
            }
            Command::Traced(event) => self.on_traced(event),
            Command::Start(request) => self.sessions.start(*request),
            Command::Stop(owner, _done) => {
                self.sessions.stop(|other| other == owner, STOP_PATIENCE)
            }
            Command::Trigger(name) => self.trigger(&name),
            Command::Wake => self.next_tick = 0,
            Command::Exit(reply) => drop(reply.send(self.exit())),
        }
    }

    fn do_what_is_due(&mut self) {
        let now = clock::now();
        if let Some(assignment) = self.assignment.take_if(|due| due.window.start <= now) {
            self.start_assignment(&assignment, now);
        }
        let over = Vec::from_iter(self.ends.extract_if(.., |&mut (end, _)| end <= now));
        self.sessions.stop(|owner| over.iter().any(|&(_, it)| it == owner), STOP_PATIENCE);
        if self.next_tick <= now {
            self.next_tick = now + TICK;
            self.tick();
        }
    }

    fn tick(&mut self) {
        self.sessions.tick();
        let must_end = self.sessions.intake.must_end_recordings();
        let mut saw_slow_kernel = false;
        let mut closed = Vec::new();
        for recording in &mut self.sessions.recordings {
            saw_slow_kernel |= recording.take_slow_kernel();
            if must_end || recording.wants_to_end() {
                closed.push(recording.owner);
            }
        }
        if saw_slow_kernel {
            self.trigger(SLOW_KERNEL_TRIGGER);
        }
        self.sessions.stop(|owner| closed.contains(&owner), STOP_PATIENCE);
        self.ends.retain(|(_, owner)| !closed.contains(owner));
    }

    fn trigger(&self, name: &str) {
        log!(DEBUG, "a trigger fires", name, is_connected = self.traced.is_some());
        if let Some(traced) = &self.traced {
            traced.activate_trigger(name);
        }
    }

    fn start_assignment(&mut self, assignment: &Assignment, now: Nanos) {
        if assignment.window.end <= now {
            log!(DEBUG, "not recorded: the time that `gpufetto record` asked for is over");
            return;
        }
        match CollectorSink::connect(&assignment.socket) {
            Ok((sink, sent)) => {
                log!(DEBUG, "connected to `gpufetto record`", socket = assignment.socket);
                self.sent_to_collectors.push(sent);
                self.ends.push((assignment.window.end, Owner::Collector));
                self.sessions.start(Request {
                    owner: Owner::Collector,
                    trace: assignment.trace(),
                    shares_pid_namespace: sink.shares_pid_namespace(),
                    sink: Box::new(sink),
                    settings: self.settings.clone(),
                    notices: self.notices.clone(),
                });
            }
            Err(error) => os::warn(&format!(
                "this process is not recorded: cannot reach `gpufetto record` at {}: {error}",
                assignment.socket.display()
            )),
        }
    }

    fn start_ordered(&mut self, Ordered { order, sink, sent }: Ordered) {
        log!(DEBUG, "`gpufetto record` asks for a session", order);
        let (owner, trace) = (Owner::Caller { trace: order.trace }, order.trace);
        let (settings, notices) = self.for_session(&order.settings);
        self.sent_to_collectors.retain(|sent| sent.try_recv() == Err(TryRecvError::Empty));
        self.sent_to_collectors.push(sent);
        let shares_pid_namespace = sink.shares_pid_namespace();
        let sink = Box::new(sink);
        self.sessions.start(Request {
            owner,
            trace,
            sink,
            settings,
            notices,
            shares_pid_namespace,
        });
        // Counted from here, since starting a vendor's library takes a while.
        let end = order.duration_nanos.map(|length| clock::now().saturating_add(length));
        self.ends.extend(end.map(|end| (end, owner)));
        // The first summary tells the caller that recording is on.
        self.next_tick = 0;
    }

    /// The settings for a session that somebody else asks for, and what its trace is to say.
    fn for_session(&self, text: &str) -> (Settings, Vec<Notice>) {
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
                self.sessions.stop(|owner| matches!(owner, Owner::Traced { .. }), STOP_PATIENCE);
            }
            (ServiceEvent::Start(start), Some(traced)) => {
                self.start_traced(&traced, start);
            }
            (ServiceEvent::Stop { instance }, Some(traced)) => {
                self.sessions.stop(|owner| owner == Owner::Traced { instance }, STOP_PATIENCE);
                traced.notify_stopped(instance);
            }
            (ServiceEvent::Flush { request }, Some(traced)) => {
                log!(TRACE, "traced asks for a flush", request);
                self.sessions.tick();
                for recording in &mut self.sessions.recordings {
                    recording.pipeline.sink().flush();
                }
                traced.acknowledge_flush(request);
            }
            (ServiceEvent::ClearIncrementalState { instances }, _) => {
                for recording in &mut self.sessions.recordings {
                    if let Owner::Traced { instance } = recording.owner
                        && instances.contains(&instance)
                    {
                        recording.pipeline.start_afresh();
                    }
                }
            }
            (_, None) => {}
        }
    }

    fn start_traced(&mut self, traced: &Arc<Connection>, start: Start) {
        let Start { instance, trace, buffer, settings: text } = start;
        log!(DEBUG, "traced asks for a session", instance, buffer, settings = text);
        let (settings, mut notices) = self.for_session(&text);
        let command = environment::command();
        notices.extend(command.map(|it| Notice::Info(format!("{}{it}", notes::STARTED_BY))));
        self.sessions.start(Request {
            owner: Owner::Traced { instance },
            trace,
            sink: Box::new(TraceWriter::new(traced.clone(), buffer)),
            settings,
            notices,
            shares_pid_namespace: traced.shares_pid_namespace(),
        });
        traced.notify_started(instance);
    }

    /// Does not detach: tearing a vendor's library down beside its own exit handlers is a race.
    fn exit(&mut self) -> Vec<Receiver<()>> {
        log!(DEBUG, "the process is exiting");
        self.has_ended = true;
        let waits = self.sessions.sources.any_records_only_finished_work();
        self.sessions.stop(|_| true, if waits { STOP_PATIENCE } else { 0 });
        self.sessions.sources.switch_off();
        if let Some(traced) = &self.traced {
            traced.send_backlog();
        }
        std::mem::take(&mut self.sent_to_collectors)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::trace::activity::Api;
    use crate::trace::sink::{Full, Medium, Sink};
    use crate::tracer::backend::{Collection, Detaching};
    use crate::tracer::intake::Intake;
    use crate::tracer::session::inbox;
    use crate::tracer::session::sources::Sources;

    /// Reports what it is told to do.
    struct Watched(Sender<&'static str>);

    impl Backend for Watched {
        fn api(&self) -> Api {
            Api::Custom
        }

        fn start(&mut self, _: &Collection) -> Result<(), String> {
            self.0.send("start").map_err(|error| error.to_string())
        }

        fn flush(&mut self, now: Nanos) -> Option<Nanos> {
            Some(now)
        }

        fn stop(&mut self) {
            self.0.send("stop").unwrap();
        }

        fn detach(&mut self, _: bool) -> Detaching {
            self.0.send("detach").unwrap();
            Detaching::Done
        }
    }

    struct Buggy;

    impl Sink for Buggy {
        /// A file would get nothing until there is a record.
        fn medium(&self) -> Medium {
            Medium::Ring
        }

        fn write(&mut self, _: &[u8], _: u64) -> Result<(), Full> {
            panic!("a bug of ours")
        }

        fn is_full(&mut self) -> bool {
            false
        }
    }

    fn doomed_recording() -> Box<Request> {
        Box::new(Request {
            owner: Owner::Collector,
            trace: 0,
            sink: Box::new(Buggy),
            settings: Settings::default(),
            notices: vec![Notice::Warning("something to write".to_owned())],
            shares_pid_namespace: true,
        })
    }

    #[test]
    fn a_panic_detaches_the_backends_and_a_later_session_starts() {
        let intake = Box::leak(Box::new(Intake::new(|| {})));
        let sessions = Sessions::new(intake, intake.outlet().unwrap(), Sources::new(intake, || {}));
        let (commands, inbox) = inbox::channel();
        let turns = Turns::empty();
        turns.fill(Worker::new(sessions, Settings::default(), Vec::new()));
        let worker = thread::spawn(move || serve(&turns, &inbox));

        let (report, steps) = mpsc::channel();
        assert!(commands.send(Command::AddBackend(Box::new(Watched(report)))));
        for _ in 0..2 {
            assert!(commands.send(Command::Start(doomed_recording())));
            for expected in ["start", "stop", "detach"] {
                assert_eq!(steps.recv_timeout(Duration::from_secs(60)), Ok(expected));
            }
        }
        assert!(commands.send(Command::Exit(mpsc::channel().0)));
        worker.join().unwrap();
    }
}
