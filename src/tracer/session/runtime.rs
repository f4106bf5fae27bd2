//! The program's handle on the worker. Every wait here is bounded.
//!
//! What starts tracing is done on the calling thread, in a turn with the worker's state. The
//! caller may be in a library's constructor, where it holds the loader's lock. No other thread
//! can then load a library, or even get going, so waiting for one would be in vain.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::environment::{self, Assignment};
use super::inbox::{self, Inbox, InboxSender};
use super::recording::{Owner, Request};
use super::sessions::Sessions;
use super::settings::{Author, Settings};
use super::sources::{DETACH_POLL, Sources};
use super::turns::Turns;
use super::worker::{self, Command, Worker};
use crate::os::log::log;
use crate::os::per_process::PerProcess;
use crate::os::thread::Borrowed;
use crate::os::{self, lock};
use crate::trace::activity::{Notice, notes};
use crate::trace::proto::collector::Greeting;
use crate::trace::sink::bundle::{BundleSink, WhenFull};
use crate::trace::sink::control::spawn_listener;
use crate::trace::sink::file::{FileOptions, Origin, TraceFile};
use crate::trace::sink::traced::{Address, producer_name, spawn_producer};
use crate::tracer::backend::Backend;
use crate::tracer::intake::{self, Intake};

/// To learn whether `traced` has a session running. With `START_WAIT`, the 200 ms that we promise.
const HANDSHAKE_WAIT: Duration = Duration::from_millis(150);
/// For a turn, as a GPU's runtime starts. What the handshake has not used comes on top.
pub const START_WAIT: Duration = Duration::from_millis(50);
/// For a turn or an answer, when the program has asked for something. It usually takes no time.
pub const REQUEST_WAIT: Duration = Duration::from_secs(3);
/// For a safe moment to detach in, when the program ends a recording.
const DETACH_WAIT: Duration = Duration::from_secs(1);
/// For everything to be written out at exit.
const EXIT_WAIT: Duration = Duration::from_secs(2);
/// For a file to be written out when the program asks for that.
const FINISH_WAIT: Duration = Duration::from_secs(30);

/// A forked child starts from nothing, and so never writes where its parent does.
static RUNTIME: PerProcess<Runtime> = PerProcess::empty();

pub struct Runtime {
    pub intake: &'static Intake,
    pid: u32,
    worker: Turns<Worker>,
    commands: InboxSender<Command>,
    /// The environment's, and what was wrong with them.
    settings: Settings,
    notices: Vec<Notice>,
    started: Once,
    injected: Once,
    registered: AtomicBool,
    unused_handshake_wait: Mutex<Duration>,
    exited: AtomicBool,
    /// Where the outcomes of the program's own recordings arrive.
    files: Mutex<HashMap<u64, Receiver<io::Result<()>>>>,
    inbox: Mutex<Option<Inbox<Command>>>,
}

impl Runtime {
    /// This process's runtime, started if need be.
    pub fn get() -> &'static Self {
        let runtime = RUNTIME.get_or_init(Self::new);
        runtime.started.call_once(|| runtime.start_worker());
        runtime
    }

    pub fn if_started() -> Option<&'static Self> {
        RUNTIME.get()
    }

    /// As [`Self::get`], and doing what `gpufetto record` or `run` asked for.
    pub fn injected() -> &'static Self {
        let runtime = Self::get();
        runtime.injected.call_once(|| {
            if let Some(assignment) = Assignment::from_environment() {
                runtime.perform(Command::Assign(assignment), START_WAIT);
            } else {
                log!(DEBUG, "not under `gpufetto record`, so idle until a session starts");
            }
            if !runtime.settings.ignore_traced {
                runtime.connect_to_traced(runtime.settings.clone());
            }
        });
        runtime
    }

    /// For an entry point that a program using the API can reach as well.
    pub fn for_tool() -> &'static Self {
        if environment::is_injected() { Self::injected() } else { Self::get() }
    }

    fn new() -> Self {
        let (commands, inbox) = inbox::channel();
        let (settings, warnings) = environment::settings();
        let lacks = environment::was_attached().then(|| Notice::Info(notes::ATTACHED.to_owned()));
        Self {
            intake: intake::install(wake_worker),
            worker: Turns::empty(),
            pid: std::process::id(),
            commands,
            settings,
            notices: warnings.into_iter().map(Notice::Warning).chain(lacks).collect(),
            started: Once::new(),
            injected: Once::new(),
            registered: AtomicBool::new(false),
            unused_handshake_wait: Mutex::default(),
            exited: AtomicBool::new(false),
            files: Mutex::default(),
            inbox: Mutex::new(Some(inbox)),
        }
    }

    fn start_worker(&'static self) {
        static FORK_HANDLER: AtomicBool = AtomicBool::new(false);
        if !FORK_HANDLER.swap(true, Ordering::Relaxed) {
            os::library::pin_ourselves();
            os::fd::close_in_forked_children();
            // The injected library has its own copy of the standard library, and so its own hook.
            if environment::is_the_injected_copy() {
                std::panic::set_hook(Box::new(|panic| os::warn(&panic.to_string())));
            }
        }
        log!(
            DEBUG,
            "starting in a process",
            name = os::process::name(),
            version = crate::VERSION,
            from = os::library::file_of(wake_worker as *const _).unwrap_or_default()
        );
        finish_first_at_exit();
        os::exit::watch_this_thread();
        let (Some(inbox), Some(outlet)) = (lock(&self.inbox).take(), self.intake.outlet()) else {
            return;
        };
        let sources = Sources::new(self.intake, finish_first_at_exit);
        let sessions = Sessions::new(self.intake, outlet, sources);
        let mut worker = Worker::new(sessions, self.settings.clone(), self.notices.clone());
        let spawned = os::thread::spawn("gpufetto", move || worker::serve(&self.worker, &inbox));
        if let Err(error) = &spawned {
            os::warn(&format!("nothing is traced: cannot start a thread: {error}"));
            // Nothing would take the records of a session that the program's threads began.
            worker.retire();
        }
        self.worker.fill(worker);
        if spawned.is_ok() && !self.settings.ignore_callers {
            self.listen();
        }
    }

    fn listen(&'static self) {
        let rank = os::process::rank();
        let greeting = move || Greeting {
            refusal: None,
            is_recording: intake::recording().is_some(),
            rank,
            was_attached: environment::was_attached(),
        };
        let report = |ordered| self.send(Command::Order(Box::new(ordered)));
        if let Err(error) = spawn_listener(greeting, report) {
            log!(DEBUG, "`gpufetto record --pid` cannot reach this process: {error}");
        }
    }

    /// The environment's settings with the program's `text` on top.
    pub fn settings_with(&self, text: &str) -> Result<Settings, String> {
        let mut settings = self.settings.clone();
        match settings.apply(text, Author::Owner).first() {
            Some(error) => Err(error.to_string()),
            None => Ok(settings),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns once the backend is collecting, if a session is under way.
    pub fn add_backend(&self, backend: impl Backend + 'static, patience: Duration) {
        let patience = patience + mem::take(&mut *lock(&self.unused_handshake_wait));
        let is_done = self.perform(Command::AddBackend(Box::new(backend)), patience);
        if !is_done && intake::recording().is_some() {
            self.intake.report_gap("the first GPU work may be missing: gpufetto was busy".into());
        }
    }

    /// Becomes a data source of `traced`, once. Returns when a running session has been joined.
    pub fn register(&'static self, settings: Settings) {
        self.connect_to_traced(settings);
        // Taking the worker waits for it to finish joining a session.
        self.worker.take(REQUEST_WAIT);
    }

    fn connect_to_traced(&'static self, settings: Settings) {
        if self.registered.swap(true, Ordering::Relaxed) {
            return;
        }
        let (done, settled) = mpsc::channel();
        self.send(Command::AwaitTraced(Box::new(settings), done));
        let report = |event| self.commands.send(Command::Traced(event));
        let began = Instant::now();
        let name = producer_name(self.pid, environment::command().as_deref());
        match spawn_producer(Address::from_environment(), name, report) {
            Ok(()) => drop(settled.recv_timeout(HANDSHAKE_WAIT)),
            Err(error) => os::warn(&format!("cannot connect to traced: {error}")),
        }
        *lock(&self.unused_handshake_wait) = HANDSHAKE_WAIT.saturating_sub(began.elapsed());
    }

    /// Starts a recording, and returns its handle.
    pub fn record(&self, path: &Path, settings: Settings) -> io::Result<u64> {
        // Not per process, so that a forked child cannot mistake its parent's for its own.
        static HANDLES: AtomicU64 = AtomicU64::new(1);
        let mut file = TraceFile::create(path, FileOptions::default())?;
        file.begin(Origin::here_and_now())?;
        let (sink, outcome) = BundleSink::spawn(file, WhenFull::Refuse)?;
        let handle = HANDLES.fetch_add(1, Ordering::Relaxed);
        lock(&self.files).insert(handle, outcome);
        let request = Request {
            owner: Owner::Program { handle },
            trace: os::random(),
            sink: Box::new(sink),
            settings,
            notices: self.notices.clone(),
            shares_pid_namespace: true,
        };
        self.perform(Command::Start(Box::new(request)), REQUEST_WAIT);
        Ok(handle)
    }

    /// Stops a recording, and waits until its file is whole.
    pub fn finish(&self, handle: u64) -> io::Result<()> {
        let outcome = lock(&self.files).remove(&handle);
        let outcome =
            outcome.ok_or_else(|| io::Error::other("this process has no such recording"))?;
        // Sent as a command, so that it cannot overtake the command that starts the recording.
        let (done, stopped) = mpsc::channel();
        self.send(Command::Stop(Owner::Program { handle }, done));
        let _ = stopped.recv_timeout(REQUEST_WAIT);
        self.detach();
        outcome.recv_timeout(FINISH_WAIT).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => Err(io::ErrorKind::TimedOut.into()),
            RecvTimeoutError::Disconnected => Err(io::Error::other("an internal error")),
        })
    }

    pub fn trigger(&self, name: String) {
        self.send(Command::Trigger(name));
    }

    fn send(&self, command: Command) {
        // After exit, or an internal error, there is nobody left to tell.
        self.commands.send(command);
    }

    /// Returns false if no turn came in time. The command then takes effect later.
    fn perform(&self, command: Command, patience: Duration) -> bool {
        let Some(mut worker) = self.worker.take(patience) else {
            self.send(command);
            return false;
        };
        let _borrowed = Borrowed::this_thread();
        worker.step(Some(command));
        self.send(Command::Wake);
        true
    }

    /// Leaves the vendors' libraries free for the next tool. The calling thread does it, since
    /// it may be the only one on which that is safe.
    fn detach(&self) {
        let deadline = Instant::now() + DETACH_WAIT;
        while let Some(mut worker) = self.worker.take(REQUEST_WAIT) {
            let borrowed = Borrowed::this_thread();
            if worker.detach(Instant::now() >= deadline) {
                return;
            }
            drop((borrowed, worker));
            std::thread::sleep(Duration::from_nanos(DETACH_POLL));
        }
    }

    fn exit(&self) {
        os::exit::note_begun();
        let deadline = Instant::now() + EXIT_WAIT;
        let left = || deadline.saturating_duration_since(Instant::now());
        let (reply, answer) = mpsc::channel();
        self.send(Command::Exit(reply));
        for sent_to_collector in answer.recv_timeout(left()).unwrap_or_default() {
            let _ = sent_to_collector.recv_timeout(left());
        }
        for (_, outcome) in lock(&self.files).drain() {
            if let Ok(Err(error)) = outcome.recv_timeout(left()) {
                os::warn(&format!("a trace is incomplete: {error}"));
            }
        }
    }
}

fn wake_worker() {
    if let Some(runtime) = RUNTIME.get() {
        runtime.commands.request_drain();
    }
}

/// Exit handlers run last to first, and ours needs the vendors' libraries alive.
/// So it is registered again after each of them has loaded.
fn finish_first_at_exit() {
    os::exit::on_exit(finish_at_exit);
}

/// Ends all tracing for good. Only the first call in a process acts.
pub extern "C" fn finish_at_exit() {
    // A raw `clone` runs no fork handler, so the pid is checked too.
    if let Some(runtime) = RUNTIME.get().filter(|runtime| runtime.pid == std::process::id())
        && !runtime.exited.swap(true, Ordering::Relaxed)
    {
        os::contain((), || runtime.exit());
    }
}
