//! Runs the worker thread on a backend and a sink that are made for the test.

use std::sync::mpsc;
use std::thread;

use super::*;
use crate::trace::activity::Api;
use crate::trace::sink::{Full, Medium, Sink};
use crate::tracer::backend::{CollectionSettings, DetachProgress};
use crate::tracer::intake::Intake;
use crate::tracer::session::backends::Backends;
use crate::tracer::session::inbox;

/// A backend that reports each call that it gets.
struct ReportingBackend(Sender<&'static str>);

impl Backend for ReportingBackend {
    fn api(&self) -> Api {
        Api::Custom
    }

    fn start(&mut self, _: &CollectionSettings) -> Result<(), String> {
        self.0.send("start").map_err(|error| error.to_string())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        Some(now)
    }

    fn stop(&mut self) {
        self.0.send("stop").unwrap();
    }

    fn detach(&mut self, _: bool) -> DetachProgress {
        self.0.send("detach").unwrap();
        DetachProgress::Done
    }
}

struct PanickingSink;

impl Sink for PanickingSink {
    /// This claims to be a ring buffer, because a file would not be written to until there is a
    /// record.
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

fn session_that_panics() -> Box<SessionRequest> {
    Box::new(SessionRequest {
        direct_connection: None,
        owner: SessionOwner::Collector,
        trace: 0,
        sink: Box::new(PanickingSink),
        settings: Settings::default(),
        notices: vec![Notice::Warning("something to write".to_owned())],
        shares_pid_namespace: true,
    })
}

#[test]
fn a_panic_detaches_the_backends_and_a_later_session_starts() {
    let intake = Box::leak(Box::new(Intake::new(|| {})));
    let sessions = Sessions::new(intake, intake.outlet().unwrap(), Backends::new(intake, || {}));
    let (commands, inbox) = inbox::channel();
    let state = TimedMutex::empty();
    state.fill(WorkerState::new(sessions, Settings::default(), Vec::new()));
    let worker = thread::spawn(move || run(&state, &inbox));

    let (report, steps) = mpsc::channel();
    assert!(commands.send(WorkerCommand::AddBackend(Box::new(ReportingBackend(report)))));
    for _ in 0..2 {
        assert!(commands.send(WorkerCommand::Start(session_that_panics())));
        for expected in ["start", "stop", "detach"] {
            assert_eq!(steps.recv_timeout(Duration::from_secs(60)), Ok(expected));
        }
    }
    assert!(commands.send(WorkerCommand::Exit(mpsc::channel().0)));
    worker.join().unwrap();
}
