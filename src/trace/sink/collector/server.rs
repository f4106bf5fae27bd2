//! `record`'s end: writes what all the processes send into the one file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::os::{self, lock};
use crate::trace::proto::collector::delivery::Content;
use crate::trace::proto::collector::{Bundle, Delivery, Summary};
use crate::trace::sink::deflate::Deflater;
use crate::trace::sink::file::{Previous, Stopped, TraceFile};
use crate::trace::sink::frame::FrameReader;

const MAX_FRAME: usize = 64 << 20;
/// How long processes that outlive the command get to send what they have.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
/// The same for those that are asked to stop, which first wait for their work in flight.
const STOP_WAIT: os::TimeLimit = os::TimeLimit::seconds("job_stop", 10);

pub struct Collector {
    shared: Arc<Shared>,
    acceptor: Option<(PathBuf, JoinHandle<Vec<Reader>>)>,
    guests: Vec<Guest>,
}

struct Reader {
    stream: Arc<UnixStream>,
    thread: JoinHandle<()>,
    /// Those of the latest summary. None before the first.
    warnings: Arc<Mutex<Option<Vec<String>>>>,
}

/// A process that was running already, and that was asked for a recording.
struct Guest {
    pid: u32,
    bundles: Reader,
    summaries: Reader,
}

struct Shared {
    output: Mutex<Option<Collected>>,
    /// Under a lock of their own, so that they are taken while the file is stuck.
    summaries: Mutex<BTreeMap<u64, Summary>>,
    /// The file's answer as of its last write, to be read without its lock.
    wants_compression: AtomicBool,
    is_full: AtomicBool,
    is_finishing: AtomicBool,
    /// Whether some connection was closed for lack of a thread.
    has_turned_away: AtomicBool,
    /// Each recording makes two.
    connections: AtomicUsize,
}

pub struct Collected {
    pub file: TraceFile,
    pub is_published: bool,
    pub previous: Previous,
    /// One for each recording.
    pub summaries: Vec<Summary>,
    /// The guests that did not end their recordings in time.
    pub cut_off: Vec<u32>,
    /// Whether some process connected, and was turned away or never heard from.
    pub has_missed_process: bool,
}

impl Collector {
    pub fn new(file: TraceFile) -> Self {
        let wants_compression = file.wants_compression().into();
        let output = Collected {
            file,
            is_published: false,
            previous: Previous::default(),
            summaries: Vec::new(),
            cut_off: Vec::new(),
            has_missed_process: false,
        };
        let shared = Arc::new(Shared {
            output: Mutex::new(Some(output)),
            summaries: Mutex::default(),
            wants_compression,
            is_full: false.into(),
            is_finishing: false.into(),
            has_turned_away: false.into(),
            connections: 0.into(),
        });
        Self { shared, acceptor: None, guests: Vec::new() }
    }

    /// Takes the recordings of all processes that connect to `socket`.
    pub fn listen(&mut self, socket: &Path) -> io::Result<()> {
        let (listener, shared) = (UnixListener::bind(socket)?, self.shared.clone());
        let acceptor = thread::Builder::new().spawn(move || accept(&listener, &shared))?;
        self.acceptor = Some((socket.to_owned(), acceptor));
        Ok(())
    }

    /// Takes a recording that was ordered from the process `pid`.
    pub fn add_guest(&mut self, pid: u32, streams: [UnixStream; 2]) -> io::Result<()> {
        let [bundles, summaries] = streams.map(|stream| Reader::spawn(stream, &self.shared));
        self.guests.push(Guest { pid, bundles: bundles?, summaries: summaries? });
        Ok(())
    }

    /// Whether each guest is recording by now, or has gone.
    pub fn have_guests_started(&self) -> bool {
        self.guests.iter().all(|it| it.has_ended() || lock(&it.summaries.warnings).is_some())
    }

    pub fn have_guests_ended(&self) -> bool {
        self.guests.iter().all(Guest::has_ended)
    }

    /// What the guests have warned of so far, with the pids of those that did.
    pub fn guests_warnings(&self) -> BTreeMap<String, BTreeSet<u32>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for guest in &self.guests {
            for warning in lock(&guest.summaries.warnings).iter().flatten() {
                all.entry(warning.clone()).or_default().insert(guest.pid);
            }
        }
        all
    }

    pub fn is_full(&self) -> bool {
        self.shared.is_full.load(Ordering::Relaxed)
    }

    /// Has the guests end their recordings, and waits for that.
    pub fn dismiss_guests(&self) {
        for guest in &self.guests {
            // This fails only if the guest has gone.
            let _ = guest.summaries.stream.shutdown(Shutdown::Write);
        }
        os::within(STOP_WAIT.get(), || self.have_guests_ended());
    }

    /// Takes all that was sent, however long the file needs for it.
    pub fn finish(self) -> Collected {
        self.shared.is_finishing.store(true, Ordering::SeqCst);
        let mut readers = Vec::new();
        if let Some((socket, acceptor)) = self.acceptor {
            // The connection wakes the acceptor. If the socket was deleted, it sleeps on.
            let is_awake = UnixStream::connect(socket).is_ok();
            readers = if is_awake { acceptor.join().unwrap_or_default() } else { Vec::new() };
            os::within(STRAGGLER_WAIT, || is_awake && readers.iter().all(Reader::has_ended));
        }
        let cut_off = self.guests.iter().filter(|it| !it.has_ended()).map(|it| it.pid).collect();
        readers.extend(self.guests.into_iter().flat_map(|it| [it.bundles, it.summaries]));
        for Reader { stream, thread, .. } in readers {
            // What is already in the socket can still be read. Neither failure loses more.
            let _ = stream.shutdown(Shutdown::Read);
            let _ = thread.join();
        }
        let collected = lock(&self.shared.output).take().expect("only `finish` takes the output");
        let summaries = Vec::from_iter(lock(&self.shared.summaries).values().cloned());
        let recordings = self.shared.connections.load(Ordering::SeqCst) / 2;
        let has_missed_process =
            recordings > summaries.len() || self.shared.has_turned_away.load(Ordering::SeqCst);
        Collected { summaries, cut_off, has_missed_process, ..collected }
    }
}

fn accept(listener: &UnixListener, shared: &Arc<Shared>) -> Vec<Reader> {
    let mut readers: Vec<Reader> = Vec::new();
    loop {
        let accepted = listener.accept();
        readers.retain(|reader| !reader.has_ended());
        match accepted {
            Ok((stream, _)) => match Reader::spawn(stream, shared) {
                Ok(reader) => readers.push(reader),
                // The connection with which `finish` wakes this thread needs no reader.
                Err(_) if shared.is_finishing.load(Ordering::SeqCst) => {}
                Err(error) => {
                    shared.has_turned_away.store(true, Ordering::SeqCst);
                    os::warn(&format!("a process is not recorded: cannot start a thread: {error}"));
                }
            },
            Err(_) if shared.is_finishing.load(Ordering::SeqCst) => return readers,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
        if shared.is_finishing.load(Ordering::SeqCst) && listener.set_nonblocking(true).is_err() {
            return readers;
        }
    }
}

impl Reader {
    fn spawn(stream: UnixStream, shared: &Arc<Shared>) -> io::Result<Self> {
        shared.connections.fetch_add(1, Ordering::SeqCst);
        let (stream, warnings) = (Arc::new(stream), Arc::default());
        let (shared, source, latest) = (shared.clone(), stream.clone(), Arc::clone(&warnings));
        let thread = thread::Builder::new().spawn(move || shared.read(&source, &latest))?;
        Ok(Self { stream, warnings, thread })
    }

    fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }
}

impl Guest {
    fn has_ended(&self) -> bool {
        self.bundles.has_ended() && self.summaries.has_ended()
    }
}

impl Shared {
    /// Half a frame from a process that died is dropped here, and shows as lost.
    fn read(&self, mut stream: &UnixStream, warnings: &Mutex<Option<Vec<String>>>) {
        let (mut frames, mut bytes) = (FrameReader::new(MAX_FRAME), vec![0; 128 << 10]);
        let mut deflater = Deflater::default();
        'connection: while let Ok(read @ 1..) = stream.read(&mut bytes) {
            frames.extend(&bytes[..read]);
            while let Some(delivery) = frames.next_message::<Delivery>().transpose() {
                match delivery.map(|delivery| delivery.content) {
                    Ok(Some(Content::Summary(summary))) => {
                        *lock(warnings) = Some(summary.warnings.clone());
                        lock(&self.summaries).insert(summary.recording, summary);
                    }
                    Ok(Some(Content::Bundle(mut bundle))) => {
                        // Outside the file's lock, so that many processes do not share one core.
                        if self.wants_compression.load(Ordering::Relaxed) {
                            deflater.pack(&mut bundle);
                        }
                        if !self.write(&bundle) {
                            break 'connection;
                        }
                    }
                    _ => break 'connection,
                }
            }
        }
        // This tells the process to stop recording.
        let _ = stream.shutdown(Shutdown::Both);
    }

    /// Returns whether more is wanted. After a failure it is, so that the loss can be counted.
    fn write(&self, bundle: &Bundle) -> bool {
        let Some(collected) = &mut *lock(&self.output) else { return false };
        let was_stopped = collected.file.stopped().is_some();
        collected.file.append_as_is(bundle);
        self.wants_compression.store(collected.file.wants_compression(), Ordering::Relaxed);
        if let (Some(Stopped::Failed(error)), false) = (collected.file.stopped(), was_stopped) {
            os::warn(&format!(
                "cannot write {}: {error}; the program runs on",
                collected.file.output.name().display()
            ));
        }
        // From the first record on the file has its real name, in case we are killed.
        if !collected.is_published && collected.file.written().records > 0 {
            collected.publish();
        }
        let is_full = matches!(collected.file.stopped(), Some(Stopped::AtSizeLimit));
        self.is_full.store(is_full, Ordering::Relaxed);
        !is_full
    }
}

impl Collected {
    fn publish(&mut self) {
        self.previous = Previous::set_aside(&self.file.output);
        self.is_published = true;
        // It is published again at the end, and a failure is reported then.
        let _ = self.file.output.publish();
    }
}
