//! `record`'s end: writes what all of the command's processes send into the one file.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::os::{self, lock};
use crate::proto::collector::delivery::Content;
use crate::proto::collector::{Bundle, Delivery, Summary};
use crate::sink::deflate::Deflater;
use crate::sink::file::{Previous, Stopped, TraceFile};
use crate::sink::frame::FrameReader;

const MAX_FRAME: usize = 64 << 20;
/// How long processes that outlive the command get to send what they have.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);

pub struct Collector {
    socket: PathBuf,
    shared: Arc<Shared>,
    acceptor: JoinHandle<Vec<Reader>>,
}

type Reader = (Arc<UnixStream>, JoinHandle<()>);

struct Shared {
    output: Mutex<Option<Collected>>,
    /// Under a lock of their own, so that they are taken while the file is stuck.
    summaries: Mutex<BTreeMap<u64, Summary>>,
    /// The file's answer as of its last write, to be read without its lock.
    wants_compression: AtomicBool,
    is_finishing: AtomicBool,
}

pub struct Collected {
    pub file: TraceFile,
    pub is_published: bool,
    pub previous: Previous,
    /// One for each recording.
    pub summaries: Vec<Summary>,
}

impl Collector {
    pub fn listen(socket: &Path, file: TraceFile) -> io::Result<Self> {
        let listener = UnixListener::bind(socket)?;
        let wants_compression = file.wants_compression().into();
        let output = Collected {
            file,
            is_published: false,
            previous: Previous::default(),
            summaries: Vec::new(),
        };
        let shared = Arc::new(Shared {
            output: Mutex::new(Some(output)),
            summaries: Mutex::default(),
            wants_compression,
            is_finishing: false.into(),
        });
        let for_acceptor = shared.clone();
        let acceptor = thread::spawn(move || accept(&listener, &for_acceptor));
        Ok(Self { socket: socket.to_owned(), shared, acceptor })
    }

    /// Takes all that was sent, however long the file needs for it.
    pub fn finish(self) -> Collected {
        self.shared.is_finishing.store(true, Ordering::SeqCst);
        // The connection wakes the acceptor. If the socket was deleted, it sleeps on.
        let is_awake = UnixStream::connect(&self.socket).is_ok();
        let readers = if is_awake { self.acceptor.join().unwrap_or_default() } else { Vec::new() };
        let deadline = Instant::now() + STRAGGLER_WAIT;
        while Instant::now() < deadline
            && !(is_awake && readers.iter().all(|(_, thread)| thread.is_finished()))
        {
            thread::sleep(Duration::from_millis(2));
        }
        for (stream, thread) in readers {
            // What is already in the socket can still be read. Neither failure loses more.
            let _ = stream.shutdown(Shutdown::Read);
            let _ = thread.join();
        }
        let mut collected =
            lock(&self.shared.output).take().expect("only `finish` takes the output");
        collected.summaries = lock(&self.shared.summaries).values().cloned().collect();
        collected
    }
}

fn accept(listener: &UnixListener, shared: &Arc<Shared>) -> Vec<Reader> {
    let mut readers: Vec<Reader> = Vec::new();
    loop {
        let accepted = listener.accept();
        readers.retain(|(_, thread)| !thread.is_finished());
        match accepted {
            Ok((stream, _)) => {
                let stream = Arc::new(stream);
                let shared = shared.clone();
                readers.push((stream.clone(), thread::spawn(move || shared.read(&stream))));
            }
            Err(_) if shared.is_finishing.load(Ordering::SeqCst) => return readers,
            Err(_) => thread::sleep(Duration::from_millis(10)),
        }
        if shared.is_finishing.load(Ordering::SeqCst) && listener.set_nonblocking(true).is_err() {
            return readers;
        }
    }
}

impl Shared {
    /// Half a frame from a process that died is dropped here, and shows as lost.
    fn read(&self, mut stream: &UnixStream) {
        let (mut frames, mut bytes) = (FrameReader::new(MAX_FRAME), vec![0; 128 << 10]);
        let mut deflater = Deflater::default();
        'connection: while let Ok(read @ 1..) = stream.read(&mut bytes) {
            frames.extend(&bytes[..read]);
            while let Some(delivery) = frames.next_message::<Delivery>().transpose() {
                match delivery.map(|delivery| delivery.content) {
                    Ok(Some(Content::Summary(summary))) => {
                        _ = lock(&self.summaries).insert(summary.recording, summary)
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
        !matches!(collected.file.stopped(), Some(Stopped::AtSizeLimit))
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
