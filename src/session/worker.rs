//! The thread that owns all tracing state, and does whatever may be slow.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use super::environment::Assignment;
use super::recording::{Owner, Request};
use super::sessions::Sessions;
use super::settings::{Author, Settings};
use crate::activity::{MILLISECOND, Nanos, SECOND};
use crate::backend::Backend;
use crate::os::{self, clock};
use crate::sink::collector::CollectorSink;
use crate::sink::traced::{Connection, Event, TraceWriter};

/// The trigger that `trigger_on_kernel_over` fires.
const SLOW_KERNEL_TRIGGER: &str = "gpufetto.slow_kernel";

/// How often records are collected, which bounds what a crash loses.
const TICK: Nanos = 100 * MILLISECOND;
const DETACH_POLL: Nanos = MILLISECOND;
/// How long a stop waits for work in flight before calling it unfinished.
const STOP_PATIENCE: Nanos = SECOND;
/// How long a starting program waits to learn whether a session is running.
const HANDSHAKE_WAIT: Nanos = 200 * MILLISECOND;
/// After this many the worker ends, since it would only go on to panic again.
const MAX_PANICS: usize = 3;

/// Dropped or sent to when a command is done.
pub type Done = Sender<()>;

pub enum Command {
    AddBackend(Box<dyn Backend>, Done),
    /// Record for `gpufetto record`, during its window.
    Assign(Assignment, Done),
    /// Wait for the first word from the producer's thread, with these settings for its sessions.
    AwaitTraced(Box<Settings>, Done),
    Traced(Event),
    Start(Box<Request>, Done),
    Stop(Owner, Done),
    Trigger(String),
    Wake,
    /// Ends everything. The reply says when the collector has been sent all.
    Exit(Sender<Option<Receiver<()>>>),
}

pub struct Worker {
    sessions: Sessions,
    /// The environment's, and what was wrong with them.
    settings: Settings,
    warnings: Vec<String>,
    assignment: Option<Assignment>,
    assignment_end: Option<Nanos>,
    sent_to_collector: Option<Receiver<()>>,
    traced: Option<Arc<Connection>>,
    traced_settings: Settings,
    handshake: Option<(Done, Nanos)>,
    /// Callers of `Stop`, who are answered once the backends have detached.
    stopping: Vec<Done>,
    next_tick: Nanos,
}

impl Worker {
    pub fn new(sessions: Sessions, settings: Settings, warnings: Vec<String>) -> Self {
        Self {
            sessions,
            traced_settings: settings.clone(),
            settings,
            warnings,
            assignment: None,
            assignment_end: None,
            sent_to_collector: None,
            traced: None,
            handshake: None,
            stopping: Vec::new(),
            next_tick: 0,
        }
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        for _ in 0..MAX_PANICS {
            let has_panicked = os::contain(true, || {
                self.serve(commands);
                false
            });
            if !has_panicked {
                return;
            }
            os::warn("recording stopped after an internal error; the program runs on");
            self.sessions.abandon();
        }
    }

    fn serve(&mut self, commands: &Receiver<Command>) {
        loop {
            let command = match self.next_deadline() {
                Some(at) => {
                    commands.recv_timeout(Duration::from_nanos(at.saturating_sub(clock::now())))
                }
                None => commands.recv().map_err(RecvTimeoutError::from),
            };
            match command {
                Ok(Command::Exit(reply)) => return drop(reply.send(self.exit())),
                Ok(command) => self.obey(command),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.do_what_is_due();
        }
    }

    /// None while idle: then the thread sleeps until it is told something.
    fn next_deadline(&self) -> Option<Nanos> {
        let has_backlog = self.traced.as_ref().is_some_and(|traced| traced.send_backlog() > 0);
        let deadlines = [
            (has_backlog || !self.sessions.recordings.is_empty()).then_some(self.next_tick),
            self.sessions.sources.is_detaching().then(|| clock::now() + DETACH_POLL),
            self.assignment.as_ref().map(|assignment| assignment.window.start),
            self.assignment_end,
            self.handshake.as_ref().map(|&(_, deadline)| deadline),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::AddBackend(backend, _done) => self.sessions.add_backend(backend),
            Command::Assign(assignment, _done) => {
                self.assignment = Some(assignment);
                self.do_what_is_due();
            }
            Command::AwaitTraced(settings, done) => {
                self.traced_settings = *settings;
                self.handshake = Some((done, clock::now() + HANDSHAKE_WAIT));
            }
            Command::Traced(event) => self.on_traced(event),
            Command::Start(request, _done) => self.sessions.start(*request),
            Command::Stop(owner, done) => {
                self.sessions.stop(|other| other == owner, STOP_PATIENCE);
                self.stopping.push(done);
            }
            Command::Trigger(name) => self.trigger(&name),
            Command::Wake => self.next_tick = 0,
            Command::Exit(_) => {}
        }
    }

    fn do_what_is_due(&mut self) {
        let now = clock::now();
        self.handshake.take_if(|&mut (_, deadline)| deadline <= now);
        if let Some(assignment) = self.assignment.take_if(|due| due.window.start <= now) {
            self.start_assignment(&assignment, now);
        }
        if self.assignment_end.take_if(|&mut end| end <= now).is_some() {
            self.sessions.stop(|owner| owner == Owner::Collector, STOP_PATIENCE);
        }
        if self.next_tick <= now {
            self.next_tick = now + TICK;
            self.tick();
        }
        self.sessions.sources.detach();
        if !self.sessions.sources.is_detaching() {
            self.stopping.clear();
        }
    }

    fn tick(&mut self) {
        self.sessions.tick();
        let mut saw_slow_kernel = false;
        let mut closed = Vec::new();
        for recording in &mut self.sessions.recordings {
            saw_slow_kernel |= recording.take_slow_kernel();
            closed.extend(recording.pipeline.sink().is_closed().then_some(recording.owner));
        }
        if saw_slow_kernel {
            self.trigger(SLOW_KERNEL_TRIGGER);
        }
        self.sessions.stop(|owner| closed.contains(&owner), STOP_PATIENCE);
    }

    fn trigger(&self, name: &str) {
        if let Some(traced) = &self.traced {
            traced.activate_trigger(name);
        }
    }

    fn start_assignment(&mut self, assignment: &Assignment, now: Nanos) {
        if assignment.window.end <= now {
            return;
        }
        match CollectorSink::connect(&assignment.socket) {
            Ok((sink, sent)) => {
                self.sent_to_collector = Some(sent);
                self.assignment_end = Some(assignment.window.end).filter(|&end| end != Nanos::MAX);
                self.sessions.start(Request {
                    owner: Owner::Collector,
                    shares_pid_namespace: sink.shares_pid_namespace(),
                    sink: Box::new(sink),
                    settings: self.settings.clone(),
                    warnings: self.warnings.clone(),
                });
            }
            Err(error) => os::warn(&format!(
                "this process is not recorded: cannot reach `gpufetto record` at {}: {error}",
                assignment.socket.display()
            )),
        }
    }

    fn on_traced(&mut self, event: Event) {
        match (event, self.traced.clone()) {
            (Event::Connected(connection), _) => self.traced = Some(connection),
            (Event::Settled, _) => self.handshake = None,
            (Event::Disconnected, _) => {
                self.traced = None;
                self.sessions.stop(|owner| matches!(owner, Owner::Traced { .. }), STOP_PATIENCE);
            }
            (Event::Start { instance, buffer, settings }, Some(traced)) => {
                self.start_traced(&traced, instance, buffer, &settings);
            }
            (Event::Stop { instance }, Some(traced)) => {
                self.sessions.stop(|owner| owner == Owner::Traced { instance }, STOP_PATIENCE);
                traced.notify_stopped(instance);
            }
            (Event::Flush { request }, Some(traced)) => {
                self.sessions.tick();
                for recording in &mut self.sessions.recordings {
                    recording.pipeline.sink().flush();
                }
                traced.acknowledge_flush(request);
            }
            (Event::ClearIncrementalState { instances }, _) => {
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

    fn start_traced(&mut self, traced: &Arc<Connection>, instance: u64, buffer: u32, text: &str) {
        let mut settings = self.traced_settings.clone();
        let errors = settings.apply(text, Author::Session);
        let errors = errors.iter().map(|error| format!("the session's config has a {error}"));
        self.sessions.start(Request {
            owner: Owner::Traced { instance },
            sink: Box::new(TraceWriter::new(traced.clone(), buffer)),
            settings,
            warnings: self.warnings.iter().cloned().chain(errors).collect(),
            shares_pid_namespace: traced.shares_pid_namespace(),
        });
        traced.notify_started(instance);
    }

    /// Does not detach: tearing a vendor's library down beside its own exit handlers is a race.
    fn exit(&mut self) -> Option<Receiver<()>> {
        self.sessions.stop(|_| true, 0);
        if let Some(traced) = &self.traced {
            traced.send_backlog();
        }
        self.sent_to_collector.take()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;
    use crate::activity::Api;
    use crate::backend::Collection;
    use crate::intake::Intake;
    use crate::sink::{Full, Medium, Sink};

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

        fn detach(&mut self) -> bool {
            self.0.send("detach").is_ok()
        }
    }

    struct Buggy;

    impl Sink for Buggy {
        fn medium(&self) -> Medium {
            Medium::File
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
            sink: Box::new(Buggy),
            settings: Settings::default(),
            warnings: vec!["something to write".to_owned()],
            shares_pid_namespace: true,
        })
    }

    #[test]
    fn a_panic_detaches_the_backends_and_a_later_session_starts() {
        let intake = Box::leak(Box::new(Intake::new(|| {})));
        let sessions = Sessions::new(intake, intake.outlet().unwrap());
        let (commands, inbox) = mpsc::channel();
        let worker = Worker::new(sessions, Settings::default(), Vec::new());
        let worker = thread::spawn(move || worker.run(&inbox));

        let (report, steps) = mpsc::channel();
        let (done, _) = mpsc::channel();
        commands.send(Command::AddBackend(Box::new(Watched(report)), done.clone())).unwrap();
        for _ in 0..2 {
            commands.send(Command::Start(doomed_recording(), done.clone())).unwrap();
            for expected in ["start", "stop", "detach"] {
                assert_eq!(steps.recv_timeout(Duration::from_secs(60)), Ok(expected));
            }
        }
        drop(commands);
        worker.join().unwrap();
    }
}
