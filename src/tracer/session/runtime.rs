//! The program's handle on the worker. Every wait here has a time limit.
//!
//! A command that starts tracing is executed on the calling thread, which locks the worker's state
//! for that. The caller may be inside a library's constructor, where it holds the loader's lock. No
//! other thread can then load a library, or even start running, so waiting for the worker would be
//! in vain.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::backends::{Backends, DETACH_POLL};
use super::control::ControlRequests;
use super::environment::{self, ParentRequest};
use super::inbox::{self, Inbox, InboxSender};
use super::request::{SessionOwner, SessionRequest};
use super::sessions::Sessions;
use super::settings::{Author, Settings};
use super::timed_mutex::TimedMutex;
use super::worker::{self, WorkerCommand, WorkerState};
use crate::os::log::log;
use crate::os::per_process::PerProcess;
use crate::os::thread::Borrowed;
use crate::os::{self, lock};
use crate::trace::activity::{Notice, notes};
use crate::trace::sink::bundle::{BundleSink, WhenFull};
use crate::trace::sink::control::spawn_listener;
use crate::trace::sink::file::{FileOptions, TraceFile, TraceOrigin};
use crate::trace::sink::traced::{Address, producer_name, spawn_producer};
use crate::tracer::annotate;
use crate::tracer::backend::Backend;
use crate::tracer::intake::{self, Intake};

/// How long to wait to learn whether `traced` has a session running. Together with [`START_WAIT`],
/// this makes the 200 ms that the manual promises as the longest delay of a program's start.
const HANDSHAKE_WAIT: Duration = Duration::from_millis(150);
/// How long a GPU runtime's start waits for the worker's state. Whatever the handshake has not used
/// of its own time is added to this.
pub const START_WAIT: Duration = Duration::from_millis(50);
/// How long a call of the API waits for the worker's state, or for its answer. Usually it does not
/// have to wait at all.
pub const REQUEST_WAIT: Duration = Duration::from_secs(3);
/// How long to look for a safe moment to detach, when the program ends a recording.
const DETACH_WAIT: Duration = Duration::from_secs(1);
/// How long an exit waits for all traces to be written out.
const EXIT_WAIT: Duration = Duration::from_secs(2);
/// How long the program's call of `finish` waits for its file to be written out.
const FINISH_WAIT: Duration = Duration::from_secs(30);

/// A forked child starts without a runtime, and so never writes to its parent's traces.
static RUNTIME: PerProcess<Runtime> = PerProcess::empty();

/// gpufetto's own runtime in a process: the intake, the worker, and the means to command it.
pub struct Runtime {
    pub intake: &'static Intake,
    pid: u32,
    state: TimedMutex<WorkerState>,
    commands: InboxSender<WorkerCommand>,
    /// The settings from the environment.
    settings: Settings,
    /// Notices for the start of every trace, such as what was wrong with those settings.
    notices: Vec<Notice>,
    started: Once,
    injected: Once,
    /// Whether the thread that connects to `traced` has been started.
    is_registered: AtomicBool,
    unused_handshake_wait: Mutex<Duration>,
    has_exited: AtomicBool,
    /// For each of the program's own recordings, by handle, where the result of writing it arrives.
    file_outcomes: Mutex<HashMap<u64, Receiver<io::Result<()>>>>,
    /// The worker's inbox is kept here until the worker is spawned.
    inbox: Mutex<Option<Inbox<WorkerCommand>>>,
}

impl Runtime {
    /// Returns this process's runtime, and starts it if need be.
    pub fn get() -> &'static Self {
        let runtime = RUNTIME.get_or_init(Self::new);
        runtime.started.call_once(|| runtime.start_worker());
        runtime
    }

    pub fn if_started() -> Option<&'static Self> {
        RUNTIME.get()
    }

    /// Returns the runtime as [`Self::get`] does. The first call also does what `gpufetto record`
    /// or `run` asked for: it schedules `record`'s session, and connects to `traced`.
    pub fn injected() -> &'static Self {
        let runtime = Self::get();
        runtime.injected.call_once(|| {
            if let Some(assignment) = ParentRequest::from_environment() {
                runtime.execute_here(WorkerCommand::RecordForParent(assignment), START_WAIT);
            } else {
                log!(DEBUG, "not under `gpufetto record`, so idle until a session starts");
            }
            if !runtime.settings.ignore_traced {
                runtime.connect_to_traced(runtime.settings.clone());
            }
        });
        runtime
    }

    /// Returns the runtime for an entry point that is reached both under `gpufetto record` or
    /// `run`, and in a program that only uses the API.
    pub fn injected_or_plain() -> &'static Self {
        if environment::is_injected() { Self::injected() } else { Self::get() }
    }

    fn new() -> Self {
        let (commands, inbox) = inbox::channel();
        let (settings, warnings) = environment::settings();
        let mut notices = Vec::from_iter(warnings.into_iter().map(Notice::Warning));
        if environment::was_attached() {
            notices.push(Notice::Info(notes::ATTACHED.to_owned()));
        }
        Self {
            intake: intake::install(wake_worker),
            state: TimedMutex::empty(),
            pid: std::process::id(),
            commands,
            settings,
            notices,
            started: Once::new(),
            injected: Once::new(),
            is_registered: AtomicBool::new(false),
            unused_handshake_wait: Mutex::default(),
            has_exited: AtomicBool::new(false),
            file_outcomes: Mutex::default(),
            inbox: Mutex::new(Some(inbox)),
        }
    }

    fn start_worker(&'static self) {
        // This is not a `PerProcess`, because a forked child inherits all that is done here.
        static ARE_HOOKS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !ARE_HOOKS_INSTALLED.swap(true, Ordering::Relaxed) {
            os::library::pin_ourselves();
            os::fd::close_in_forked_children();
            // The injected library has its own copy of the standard library, so its panic hook does
            // not replace the program's.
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
        register_exit_handler();
        os::exit::watch_this_thread();
        let (Some(inbox), Some(outlet)) = (lock(&self.inbox).take(), self.intake.outlet()) else {
            return;
        };
        let backends = Backends::new(self.intake, register_exit_handler);
        let sessions = Sessions::new(self.intake, outlet, backends);
        let mut state = WorkerState::new(sessions, self.settings.clone(), self.notices.clone());
        let spawned = os::thread::spawn("gpufetto", move || worker::run(&self.state, &inbox));
        if let Err(error) = &spawned {
            os::warn(&format!("nothing is traced: cannot start a thread: {error}"));
            // The program's threads could still start a session, but nothing would drain its
            // records.
            state.retire();
        }
        self.state.fill(state);
        if spawned.is_ok() && !self.settings.ignore_pid_requests {
            self.listen();
        }
    }

    /// Starts the thread that answers `gpufetto record --pid` and `gpufetto stacks`.
    fn listen(&'static self) {
        // Finding Python takes the loader's lock, which the job may hold by the time that it is stuck.
        annotate::find_interpreter();
        let (commands, settings) = (&self.commands, &self.settings);
        let handler = ControlRequests { commands, settings, process: os::process::identity() };
        if let Err(error) = spawn_listener(handler) {
            log!(DEBUG, "`gpufetto record --pid` cannot reach this process: {error}");
        }
    }

    /// Returns the environment's settings, overridden by those in the program's `text`.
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

    /// Adds a backend. If a session is active, this returns once the backend is collecting, unless
    /// the worker stays busy for longer than `timeout`.
    pub fn add_backend(&self, backend: impl Backend + 'static, timeout: Duration) {
        let timeout = timeout + mem::take(&mut *lock(&self.unused_handshake_wait));
        let is_done = self.execute_here(WorkerCommand::AddBackend(Box::new(backend)), timeout);
        if !is_done && intake::recording().is_some() {
            self.intake.report_gap("the first GPU work may be missing: gpufetto was busy".into());
        }
    }

    /// Makes the process a data source of `traced`, unless it is one already. If `traced` has a
    /// session running, this returns once the process has joined it.
    pub fn register(&'static self, settings: Settings) {
        self.connect_to_traced(settings);
        // Locking the state waits for the worker to finish joining a session.
        self.state.try_lock_for(REQUEST_WAIT);
    }

    fn connect_to_traced(&'static self, settings: Settings) {
        if self.is_registered.swap(true, Ordering::Relaxed) {
            return;
        }
        let (done, settled) = mpsc::channel();
        self.send(WorkerCommand::AwaitTraced(Box::new(settings), done));
        let report = |event| self.commands.send(WorkerCommand::Traced(event));
        let began = Instant::now();
        let name = producer_name(self.pid, environment::command().as_deref());
        match spawn_producer(Address::from_environment(), name, report) {
            Ok(()) => drop(settled.recv_timeout(HANDSHAKE_WAIT)),
            Err(error) => os::warn(&format!("cannot connect to traced: {error}")),
        }
        *lock(&self.unused_handshake_wait) = HANDSHAKE_WAIT.saturating_sub(began.elapsed());
    }

    /// Starts a session that writes to the file at `path`, and returns its handle.
    pub fn record(&self, path: &Path, settings: Settings) -> io::Result<u64> {
        // This is not a `PerProcess`, so that a forked child cannot mistake its parent's handles
        // for its own.
        static HANDLES: AtomicU64 = AtomicU64::new(1);
        let mut file = TraceFile::create(path, FileOptions::default())?;
        file.begin(TraceOrigin::here_and_now())?;
        let (sink, outcome) = BundleSink::spawn(file, WhenFull::Refuse)?;
        let handle = HANDLES.fetch_add(1, Ordering::Relaxed);
        lock(&self.file_outcomes).insert(handle, outcome);
        let request = SessionRequest {
            owner: SessionOwner::Program { handle },
            trace: os::random(),
            sink: Box::new(sink),
            direct_connection: None,
            settings,
            notices: self.notices.clone(),
            shares_pid_namespace: true,
        };
        self.execute_here(WorkerCommand::Start(Box::new(request)), REQUEST_WAIT);
        Ok(handle)
    }

    /// Stops a session that [`Self::record`] started, and waits until its file is complete.
    pub fn finish(&self, handle: u64) -> io::Result<()> {
        let outcome = lock(&self.file_outcomes).remove(&handle);
        let outcome =
            outcome.ok_or_else(|| io::Error::other("this process has no such recording"))?;
        // The stop goes through the inbox, so that it cannot overtake a start that is waiting
        // there.
        let (done, stopped) = mpsc::channel();
        self.send(WorkerCommand::Stop(SessionOwner::Program { handle }, done));
        let _ = stopped.recv_timeout(REQUEST_WAIT);
        self.detach();
        outcome.recv_timeout(FINISH_WAIT).unwrap_or_else(|error| match error {
            RecvTimeoutError::Timeout => Err(io::ErrorKind::TimedOut.into()),
            RecvTimeoutError::Disconnected => Err(io::Error::other("an internal error")),
        })
    }

    pub fn trigger(&self, name: String) {
        self.send(WorkerCommand::Trigger(name));
    }

    fn send(&self, command: WorkerCommand) {
        // This fails only if the worker has ended, at exit or after too many panics.
        self.commands.send(command);
    }

    /// Executes `command` on the calling thread. If the worker's state does not become free within
    /// `timeout`, this sends the command to the worker instead and returns false.
    fn execute_here(&self, command: WorkerCommand, timeout: Duration) -> bool {
        let Some(mut state) = self.state.try_lock_for(timeout) else {
            self.send(command);
            return false;
        };
        let _borrowed = Borrowed::this_thread();
        state.step(Some(command));
        self.send(WorkerCommand::Wake);
        true
    }

    /// Detaches from the vendors' libraries, which leaves them free for the next tool. The calling
    /// thread does this, since it may be the only thread on which it is safe.
    fn detach(&self) {
        let deadline = Instant::now() + DETACH_WAIT;
        while let Some(mut state) = self.state.try_lock_for(REQUEST_WAIT) {
            let borrowed = Borrowed::this_thread();
            if state.detach(Instant::now() >= deadline) {
                return;
            }
            drop((borrowed, state));
            std::thread::sleep(Duration::from_nanos(DETACH_POLL));
        }
    }

    fn exit(&self) {
        os::exit::note_begun();
        let deadline = Instant::now() + EXIT_WAIT;
        let left = || deadline.saturating_duration_since(Instant::now());
        let (reply, answer) = mpsc::channel();
        self.send(WorkerCommand::Exit(reply));
        for sent_to_collector in answer.recv_timeout(left()).unwrap_or_default() {
            let _ = sent_to_collector.recv_timeout(left());
        }
        for (_, outcome) in lock(&self.file_outcomes).drain() {
            if let Ok(Err(error)) = outcome.recv_timeout(left()) {
                os::warn(&format!("a trace is incomplete: {error}"));
            }
        }
    }
}

/// The intake calls this when it is filling up. It never locks, allocates or waits.
fn wake_worker() {
    if let Some(runtime) = RUNTIME.get() {
        runtime.commands.request_drain();
    }
}

/// Exit handlers run in reverse order of registration, and ours needs the vendors' libraries to be
/// alive. So it is registered again after each of those libraries has loaded.
fn register_exit_handler() {
    os::exit::on_exit(finish_at_exit);
}

/// Ends all tracing for good. Only the first call in a process does anything.
pub extern "C" fn finish_at_exit() {
    // A raw `clone` runs no fork handler, so the pid is checked too.
    if let Some(runtime) = RUNTIME.get().filter(|runtime| runtime.pid == std::process::id())
        && !runtime.has_exited.swap(true, Ordering::Relaxed)
    {
        os::catch_panic((), || runtime.exit());
    }
}
