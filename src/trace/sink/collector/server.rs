//! The end of the collector's socket in `record`, which hands what all processes send to one
//! store.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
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
use crate::trace::activity::Nanos;
use crate::trace::proto::collector::delivery::Content;
use crate::trace::proto::collector::{Bundle, Delivery, Summary};
use crate::trace::sink::deflate::Deflater;
use crate::trace::sink::frame::FrameReader;

const MAX_FRAME: usize = 64 << 20;
/// How long processes that outlive the command get to send what they have.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// How long a remote session gets to end. Its process first waits for the GPU work in flight.
const STOP_WAIT: os::TimeLimit = os::TimeLimit::seconds("job_stop", 10);

/// Where `record` keeps the bundles that arrive: a file, or a ring.
pub trait BundleStore: Send + Sync {
    fn wants_compression(&self) -> bool;

    /// Takes a bundle. `packets` are those that it held before it was compressed. Returns whether
    /// the process should send more.
    fn store(&self, source: BundleSource, bundle: &Bundle, packets: &[u8]) -> bool;

    /// Takes note that no more bundles will come on this connection.
    fn close(&self, _connection: usize) {}
}

/// Where a bundle came from.
#[derive(Clone, Copy, Default)]
pub struct BundleSource {
    /// The bundles of one recording come in order on one connection. The numbers start at 1.
    pub connection: usize,
    pub pid: u32,
}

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
    pub(super) store: Arc<dyn BundleStore>,
    /// The latest summary of each recording, by its id. These still arrive while a write to the
    /// store is stuck.
    summaries: Mutex<BTreeMap<u64, Summary>>,
    failure_copies: Mutex<FailureCopies>,
    is_finishing: AtomicBool,
    /// Whether some connection was closed for lack of a thread.
    has_turned_away: AtomicBool,
    /// How many connections have been made. Each recording makes two.
    connections: AtomicUsize,
    ended_connections: AtomicUsize,
}

/// Lets another thread see how the recordings are getting on.
pub struct CollectorMonitor(Arc<ServerState>);

/// What the server has learned about the recordings.
pub struct CollectedRecordings {
    /// The last summary of each recording.
    pub summaries: Vec<Summary>,
    /// The pids of the remote sessions that did not end in time.
    pub cut_off: Vec<u32>,
    /// Whether some process connected, but was turned away or never sent a summary.
    pub has_missed_process: bool,
}

impl CollectorServer {
    pub fn new(store: Arc<dyn BundleStore>) -> Self {
        let state = Arc::new(ServerState {
            store,
            summaries: Mutex::default(),
            failure_copies: Mutex::default(),
            is_finishing: false.into(),
            has_turned_away: false.into(),
            connections: 0.into(),
            ended_connections: 0.into(),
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

    pub fn monitor(&self) -> CollectorMonitor {
        CollectorMonitor(self.state.clone())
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

    /// Tells the remote sessions to end, and waits a limited time for that.
    pub fn stop_remote_sessions(&self) {
        for session in &self.remote_sessions {
            // This fails only if the process has gone.
            let _ = session.summaries.stream.shutdown(Shutdown::Write);
        }
        os::poll_until(STOP_WAIT.get(), || self.have_remote_sessions_ended());
    }

    /// Stores everything that was sent so far, however long the store needs for it.
    pub fn finish(self) -> CollectedRecordings {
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
        let summaries = Vec::from_iter(lock(&self.state.summaries).values().cloned());
        let recordings = self.state.connections.load(Ordering::SeqCst) / 2;
        let has_missed_process =
            recordings > summaries.len() || self.state.has_turned_away.load(Ordering::SeqCst);
        CollectedRecordings { summaries, cut_off, has_missed_process }
    }
}

impl CollectorMonitor {
    /// Returns how many recordings are still connected. Each has two connections.
    pub fn running_recordings(&self) -> usize {
        let [made, ended] = [&self.0.connections, &self.0.ended_connections];
        made.load(Ordering::SeqCst).saturating_sub(ended.load(Ordering::SeqCst)) / 2
    }

    /// Returns how many triggers the processes have fired.
    pub fn triggers(&self) -> u64 {
        lock(&self.0.summaries).values().fold(0, |sum, it| it.triggers.saturating_add(sum))
    }

    /// Returns the time of the latest failed allocation of any process.
    pub fn latest_failure(&self) -> Option<Nanos> {
        lock(&self.0.failure_copies).latest_time()
    }

    /// Returns the failures of which a process may have died. They belong at the end of a file. A
    /// recording that has ended has sent all the failures that belong in it.
    pub fn failure_copies(&self) -> Vec<FailureCopy> {
        let summaries = lock(&self.0.summaries);
        let is_running = |recording| summaries.get(&recording).is_none_or(|it| it.is_running);
        let copies = lock(&self.0.failure_copies);
        let needed = copies.unsettled().filter(|&(recording, _)| is_running(recording));
        needed.map(|(_, copy)| copy.clone()).collect()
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
        let number = state.connections.fetch_add(1, Ordering::SeqCst) + 1;
        let (stream, warnings) = (Arc::new(stream), Arc::default());
        let (state, source, latest) = (state.clone(), stream.clone(), Arc::clone(&warnings));
        let thread = thread::Builder::new().spawn(move || state.read(number, &source, &latest))?;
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
    fn read(
        &self,
        connection: usize,
        mut stream: &UnixStream,
        warnings: &Mutex<Option<Vec<String>>>,
    ) {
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
                        if !self.store.store(BundleSource { connection, pid }, &bundle, &packets) {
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
        self.store.close(connection);
        self.ended_connections.fetch_add(1, Ordering::SeqCst);
        // This tells the process to stop recording.
        let _ = stream.shutdown(Shutdown::Both);
    }

    /// Compresses `bundle` if the store wants that. Connections do this in parallel.
    pub(super) fn compress(&self, bundle: &mut Bundle, deflater: &mut Deflater) {
        if self.store.wants_compression() {
            deflater.pack(bundle);
        }
    }
}
