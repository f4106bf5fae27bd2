//! The end of the collector's socket in `record`, which writes what all processes send into one
//! file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::mem;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::failure_copies::{FailureCopies, FailureCopy};
use super::own_sink::OwnSinks;
use crate::os::{self, lock};
use crate::trace::proto::collector::delivery::Content;
use crate::trace::proto::collector::{Bundle, Delivery, Summary};
use crate::trace::sink::deflate::Deflater;
use crate::trace::sink::file::{PreviousTrace, StopCause, TraceFile};
use crate::trace::sink::frame::FrameReader;

const MAX_FRAME: usize = 64 << 20;
/// How long processes that outlive the command get to send what they have.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// How long a remote session gets to end. Its process first waits for the GPU work in flight.
const STOP_WAIT: os::TimeLimit = os::TimeLimit::seconds("job_stop", 10);

/// This is called with a process's pid and the packets that it has just added to the file. It
/// returns how many bytes the file should keep free for the names of native addresses.
type Follower = Box<dyn Fn(u32, &[u8]) -> u64 + Send + Sync>;

/// Receives the recordings of many processes, with a thread for each connection.
pub struct CollectorServer {
    state: Arc<ServerState>,
    /// The path of the listening socket, and the thread that accepts connections on it.
    acceptor: Option<(PathBuf, JoinHandle<Vec<ConnectionReader>>)>,
    remote_sessions: Vec<RemoteSession>,
}

/// One connection, and the thread that reads it.
struct ConnectionReader {
    stream: Arc<UnixStream>,
    thread: JoinHandle<()>,
    /// The warnings in the latest summary. This is `None` until the first summary arrives.
    warnings: Arc<Mutex<Option<Vec<String>>>>,
}

/// The recording of a process that was already running, and was asked through its control socket.
struct RemoteSession {
    pid: u32,
    bundles: ConnectionReader,
    summaries: ConnectionReader,
}

/// The state that the server shares with all its threads.
pub(super) struct ServerState {
    /// The file. This is `None` once [`CollectorServer::finish`] has taken it.
    output: Mutex<Option<CollectedTrace>>,
    /// The latest summary of each recording, by its id. These have a lock of their own, so that
    /// they still arrive while a write to the file is stuck.
    summaries: Mutex<BTreeMap<u64, Summary>>,
    failure_copies: Mutex<FailureCopies>,
    /// A copy of [`TraceFile::wants_compression`] that can be read without the file's lock.
    wants_compression: AtomicBool,
    /// Whether the file has reached its size limit.
    is_full: AtomicBool,
    is_finishing: AtomicBool,
    /// Whether some connection was closed for lack of a thread.
    has_turned_away: AtomicBool,
    /// How many connections have been made. Each recording makes two.
    connections: AtomicUsize,
    follower: Follower,
}

/// The file, and what the server has learned about the recordings in it.
pub struct CollectedTrace {
    pub file: TraceFile,
    /// Whether a record has arrived, at which point the file got its real name.
    pub is_published: bool,
    pub previous: PreviousTrace,
    /// The last summary of each recording.
    pub summaries: Vec<Summary>,
    /// The pids of the remote sessions that did not end in time.
    pub cut_off: Vec<u32>,
    /// Whether some process connected, but was turned away or never sent a summary.
    pub has_missed_process: bool,
}

impl CollectorServer {
    pub fn new(file: TraceFile, follower: Follower) -> Self {
        let wants_compression = file.wants_compression().into();
        let output = CollectedTrace {
            file,
            is_published: false,
            previous: PreviousTrace::default(),
            summaries: Vec::new(),
            cut_off: Vec::new(),
            has_missed_process: false,
        };
        let state = Arc::new(ServerState {
            output: Mutex::new(Some(output)),
            summaries: Mutex::default(),
            failure_copies: Mutex::default(),
            wants_compression,
            is_full: false.into(),
            is_finishing: false.into(),
            has_turned_away: false.into(),
            connections: 0.into(),
            follower,
        });
        Self { state, acceptor: None, remote_sessions: Vec::new() }
    }

    /// Starts to accept the recordings of all processes that connect to `socket`.
    pub fn listen(&mut self, socket: &Path) -> io::Result<()> {
        let (listener, state) = (UnixListener::bind(socket)?, self.state.clone());
        let acceptor = thread::Builder::new().spawn(move || accept(&listener, &state))?;
        self.acceptor = Some((socket.to_owned(), acceptor));
        Ok(())
    }

    pub fn own_sinks(&self) -> OwnSinks {
        OwnSinks(self.state.clone())
    }

    /// Starts to read a recording that was requested from the process `pid`. Bundles come on the
    /// first of `streams`, and summaries on the second.
    pub fn add_remote_session(&mut self, pid: u32, streams: [UnixStream; 2]) -> io::Result<()> {
        let [bundles, summaries] =
            streams.map(|stream| ConnectionReader::spawn(stream, &self.state));
        self.remote_sessions.push(RemoteSession { pid, bundles: bundles?, summaries: summaries? });
        Ok(())
    }

    /// Returns whether every remote session has either started recording or ended.
    pub fn have_remote_sessions_started(&self) -> bool {
        self.remote_sessions
            .iter()
            .all(|session| session.has_ended() || lock(&session.summaries.warnings).is_some())
    }

    pub fn have_remote_sessions_ended(&self) -> bool {
        self.remote_sessions.iter().all(RemoteSession::has_ended)
    }

    /// Returns each warning from a remote session so far, with the pids of the processes that gave
    /// it.
    pub fn remote_warnings(&self) -> BTreeMap<String, BTreeSet<u32>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for session in &self.remote_sessions {
            for warning in lock(&session.summaries.warnings).iter().flatten() {
                all.entry(warning.clone()).or_default().insert(session.pid);
            }
        }
        all
    }

    /// Returns whether the file has reached its size limit.
    pub fn is_full(&self) -> bool {
        self.state.is_full.load(Ordering::Relaxed)
    }

    /// Tells the remote sessions to end, and waits a limited time for that.
    pub fn stop_remote_sessions(&self) {
        for session in &self.remote_sessions {
            // This fails only if the process has gone.
            let _ = session.summaries.stream.shutdown(Shutdown::Write);
        }
        os::poll_until(STOP_WAIT.get(), || self.have_remote_sessions_ended());
    }

    /// Writes everything that was sent so far, however long the file needs for it.
    pub fn finish(self) -> CollectedTrace {
        self.state.is_finishing.store(true, Ordering::SeqCst);
        let mut readers = Vec::new();
        if let Some((socket, acceptor)) = self.acceptor {
            // Connecting wakes the acceptor. If the socket was deleted, nothing can wake it, so its
            // readers cannot be joined and simply get the whole wait.
            let is_awake = UnixStream::connect(socket).is_ok();
            if is_awake {
                readers = acceptor.join().unwrap_or_default();
            }
            os::poll_until(STRAGGLER_WAIT, || {
                is_awake && readers.iter().all(ConnectionReader::has_ended)
            });
        }
        let mut cut_off = Vec::new();
        for session in self.remote_sessions {
            if !session.has_ended() {
                cut_off.push(session.pid);
            }
            readers.extend([session.bundles, session.summaries]);
        }
        for ConnectionReader { stream, thread, .. } in readers {
            // The thread still reads what is already in the socket, and then ends. A failure of
            // either call loses no further data.
            let _ = stream.shutdown(Shutdown::Read);
            let _ = thread.join();
        }
        self.state.write_failure_copies();
        let collected = lock(&self.state.output).take().expect("only `finish` takes the output");
        let summaries = Vec::from_iter(lock(&self.state.summaries).values().cloned());
        let recordings = self.state.connections.load(Ordering::SeqCst) / 2;
        let has_missed_process =
            recordings > summaries.len() || self.state.has_turned_away.load(Ordering::SeqCst);
        CollectedTrace { summaries, cut_off, has_missed_process, ..collected }
    }
}

/// Starts a reader for each new connection. Once the server is finishing, it takes the connections
/// that are still queued, and returns the readers that have not ended.
fn accept(listener: &UnixListener, state: &Arc<ServerState>) -> Vec<ConnectionReader> {
    let mut readers: Vec<ConnectionReader> = Vec::new();
    loop {
        let accepted = listener.accept();
        readers.retain(|reader| !reader.has_ended());
        match accepted {
            Ok((stream, _)) => match ConnectionReader::spawn(stream, state) {
                Ok(reader) => readers.push(reader),
                // The connection with which `finish` wakes this thread needs no reader.
                Err(_) if state.is_finishing.load(Ordering::SeqCst) => {}
                Err(error) => {
                    state.has_turned_away.store(true, Ordering::SeqCst);
                    os::warn(&format!("a process is not recorded: cannot start a thread: {error}"));
                }
            },
            Err(_) if state.is_finishing.load(Ordering::SeqCst) => return readers,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
        if state.is_finishing.load(Ordering::SeqCst) && listener.set_nonblocking(true).is_err() {
            return readers;
        }
    }
}

impl ConnectionReader {
    fn spawn(stream: UnixStream, state: &Arc<ServerState>) -> io::Result<Self> {
        state.connections.fetch_add(1, Ordering::SeqCst);
        let (stream, warnings) = (Arc::new(stream), Arc::default());
        let (state, source, latest) = (state.clone(), stream.clone(), Arc::clone(&warnings));
        let thread = thread::Builder::new().spawn(move || state.read(&source, &latest))?;
        Ok(Self { stream, warnings, thread })
    }

    fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }
}

impl RemoteSession {
    fn has_ended(&self) -> bool {
        self.bundles.has_ended() && self.summaries.has_ended()
    }
}

impl ServerState {
    /// Reads one connection to its end. Half a frame from a process that died is dropped, and its
    /// records then count as lost.
    fn read(&self, mut stream: &UnixStream, warnings: &Mutex<Option<Vec<String>>>) {
        let (mut frames, mut bytes) = (FrameReader::new(MAX_FRAME), vec![0; 128 << 10]);
        let (mut deflater, mut packets) = (Deflater::default(), Vec::new());
        let pid = os::process::peer_of(stream.as_fd()).map_or(0, |peer| peer.pid.cast_unsigned());
        'connection: while let Ok(read @ 1..) = stream.read(&mut bytes) {
            frames.extend(&bytes[..read]);
            while let Some(delivery) = frames.next_message::<Delivery>().transpose() {
                match delivery.map(|delivery| delivery.content) {
                    Ok(Some(Content::Summary(summary))) => {
                        lock(&self.failure_copies).settle(summary.omitted_failure);
                        *lock(warnings) = Some(summary.warnings.clone());
                        lock(&self.summaries).insert(summary.recording, summary);
                    }
                    Ok(Some(Content::Bundle(mut bundle))) => {
                        lock(&self.failure_copies).settle(bundle.failure);
                        packets.clone_from(&bundle.packets);
                        self.compress(&mut bundle, &mut deflater);
                        if !self.write(&bundle, || Some((self.follower)(pid, &packets))) {
                            break 'connection;
                        }
                    }
                    Ok(Some(Content::FailureCopy(bundle))) => {
                        lock(&self.failure_copies).add_copy(FailureCopy { pid, bundle });
                    }
                    _ => break 'connection,
                }
            }
        }
        // This tells the process to stop recording.
        let _ = stream.shutdown(Shutdown::Both);
    }

    /// Writes the failures of which a process died. No bundle may follow them. A recording that has
    /// ended has written all the failures that belong in it.
    fn write_failure_copies(&self) {
        let copies = mem::take(&mut *lock(&self.failure_copies));
        for (recording, FailureCopy { pid, bundle }) in copies.unsettled() {
            if lock(&self.summaries).get(&recording).is_none_or(|summary| summary.is_running) {
                self.write(&bundle, || Some((self.follower)(pid, &bundle.packets)));
            }
        }
    }

    /// Compresses `bundle` if the file is to be compressed. This does not take the file's lock, so
    /// connections do it in parallel.
    pub(super) fn compress(&self, bundle: &mut Bundle, deflater: &mut Deflater) {
        if self.wants_compression.load(Ordering::Relaxed) {
            deflater.pack(bundle);
        }
    }

    /// Appends `bundle` to the file, and returns whether the process should send more. It should
    /// even after a write has failed, so that the lost records can be counted. `follow` is
    /// called if the bundle is in the file, and may say how much room to keep for names.
    pub(super) fn write(&self, bundle: &Bundle, follow: impl FnOnce() -> Option<u64>) -> bool {
        let Some(collected) = &mut *lock(&self.output) else { return false };
        let was_stopped = collected.file.stopped().is_some();
        collected.file.append_as_is(bundle);
        if collected.file.stopped().is_none()
            && let Some(bytes) = follow()
        {
            collected.file.keep_room_for_names(bytes);
        }
        self.wants_compression.store(collected.file.wants_compression(), Ordering::Relaxed);
        if !was_stopped && let Some(StopCause::Failed(error)) = collected.file.stopped() {
            os::warn(&format!(
                "cannot write {}: {error}; the program runs on",
                collected.file.output.name().display()
            ));
        }
        // The file gets its real name with the first record or failure, in case we are killed.
        let has_failure = bundle.failure.is_some() && collected.file.stopped().is_none();
        if !collected.is_published && (collected.file.written().records > 0 || has_failure) {
            collected.publish();
        }
        let is_full = matches!(collected.file.stopped(), Some(StopCause::AtSizeLimit));
        self.is_full.store(is_full, Ordering::Relaxed);
        !is_full
    }
}

impl CollectedTrace {
    fn publish(&mut self) {
        self.previous = PreviousTrace::set_aside(&self.file.output);
        self.is_published = true;
        // The file is published again at the end, and a failure is reported then.
        let _ = self.file.output.publish();
    }
}
