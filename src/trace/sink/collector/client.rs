//! The traced process's end of the collector's socket: a sink that sends its bundles to `record`.

use std::path::Path;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketAddrUnix};

use crate::os::fd::GuardedFd;
use crate::os::{lock, process};
use crate::trace::proto::collector::delivery::Content;
use crate::trace::proto::collector::{Bundle, Delivery, FailureId, Summary};
use crate::trace::sink::bundle::{BundleSink, Destination, WhenFull};
use crate::trace::sink::frame::{Outbox, append_frame};
use crate::trace::sink::{Full, Medium, Sink};

/// A sink that sends bundles and summaries to `gpufetto record`, over two connections.
pub struct CollectorSink {
    bundles: BundleSink,
    summaries: Arc<DirectConnection>,
    /// How many kernels, copies and fills the latest summary counted.
    works: u64,
}

/// The connection to `record` that no bundle holds up, so that losses are reported while bundles
/// are stuck. Any thread may send on it, and none waits for `record`.
pub struct DirectConnection {
    socket: GuardedFd,
    outbox: Mutex<Outbox>,
}

impl DirectConnection {
    /// If `record` has gone, this does nothing. The connection for bundles notices that too.
    fn send(&self, content: Content) {
        let _ = lock(&self.outbox).send(&self.socket, &Delivery { content: Some(content) });
    }

    /// Sends what it can of the earlier messages, and returns whether none is left.
    fn catch_up(&self) -> bool {
        let mut outbox = lock(&self.outbox);
        outbox.retry(&self.socket).is_ok() && outbox.backlog() == 0
    }

    /// Sends the copy of a failed allocation, unless `record` has stopped reading. The original
    /// is written, or counted as lost, like any other record.
    pub fn send_failure_copy(&self, copy: Bundle) {
        if self.catch_up() {
            self.send(Content::FailureCopy(copy));
        }
    }
}

impl CollectorSink {
    /// Connects to the collector that listens at `path`. Also returns a channel that gets a message
    /// once everything has been sent.
    pub fn connect(path: &Path) -> io::Result<(Self, Receiver<()>)> {
        let address = SocketAddrUnix::new(path)?;
        Self::over(GuardedFd::connect(&address)?, GuardedFd::connect(&address)?)
    }

    /// Works like [`Self::connect`], with two connections that exist already.
    pub fn over(bundles: GuardedFd, summaries: GuardedFd) -> io::Result<(Self, Receiver<()>)> {
        let upload = BundleUpload { socket: bundles, frame: Vec::new() };
        let (bundles, sent) = BundleSink::spawn(upload, WhenFull::Refuse)?;
        let summaries = Arc::new(DirectConnection { socket: summaries, outbox: Mutex::default() });
        Ok((Self { bundles, summaries, works: 0 }, sent))
    }

    pub fn direct_connection(&self) -> Arc<DirectConnection> {
        self.summaries.clone()
    }

    pub fn shares_pid_namespace(&self) -> bool {
        process::shares_pid_namespace(&self.summaries.socket)
    }

    fn send(&mut self, summary: &Summary) {
        // The collector has asked us to stop, so records that were refused since do not count as
        // lost.
        if !self.bundles.is_closed() {
            self.summaries.send(Content::Summary(summary.clone()));
        }
    }
}

impl Sink for CollectorSink {
    fn medium(&self) -> Medium {
        Medium::File
    }

    #[inline]
    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        self.bundles.write(packets, records)
    }

    #[inline]
    fn is_full(&mut self) -> bool {
        self.bundles.is_full()
    }

    fn note_failure(&mut self, failure: FailureId) {
        self.bundles.note_failure(failure);
    }

    fn begin_preface(&mut self) -> bool {
        self.bundles.begin_preface()
    }

    fn begin_segment(&mut self) {
        self.bundles.begin_segment();
    }

    fn checkpoint(&mut self, summary: &Summary) {
        let works = summary.totals().works();
        if mem::replace(&mut self.works, works) != works {
            self.bundles.note_work();
        }
        if self.summaries.catch_up() {
            self.send(summary);
        }
        self.bundles.checkpoint(summary);
    }

    fn is_closed(&self) -> bool {
        self.bundles.is_closed()
    }

    /// `record` never writes to this connection, so anything but "no data yet" means that its side
    /// is closed. It closes that side to end the recording, and so does the kernel if it is killed.
    fn wants_to_end(&self) -> bool {
        let read = |socket| rustix::net::recv(socket, &mut [0], RecvFlags::DONTWAIT);
        self.is_closed()
            || self.summaries.socket.get().is_ok_and(|socket| read(socket) != Err(Errno::AGAIN))
    }

    fn make_room(&mut self) {
        self.bundles.make_room();
    }

    fn close(&mut self, summary: &Summary) {
        self.send(summary);
        self.bundles.close(summary);
    }
}

/// The destination that writes bundles to the collector's socket, on the output thread.
struct BundleUpload {
    socket: GuardedFd,
    frame: Vec<u8>,
}

impl Destination for BundleUpload {
    type Outcome = ();

    fn deliver(&mut self, bundle: &mut Bundle) -> bool {
        let delivery = Delivery { content: Some(Content::Bundle(mem::take(bundle))) };
        self.frame.clear();
        append_frame(&delivery, &mut self.frame);
        if let Some(Content::Bundle(lent)) = delivery.content {
            *bundle = lent;
        }
        let mut rest = &self.frame[..];
        while !rest.is_empty() {
            match self.socket.send(rest, SendFlags::empty()) {
                Ok(sent) => rest = &rest[sent..],
                // The collector has closed the connection, and tells the user why itself.
                Err(error) if error.raw_os_error().is_some() => return false,
                Err(error) => {
                    crate::os::warn(&format!("the recording ends here: {error}"));
                    return false;
                }
            }
        }
        true
    }

    fn finish(self, _summary: Option<Summary>) {}
}
