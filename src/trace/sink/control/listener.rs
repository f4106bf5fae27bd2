//! The traced process's end of the control socket: a thread that sleeps until a caller connects.

use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::pending_snapshots::{PendingSnapshots, SnapshotTaker};
use super::{MAX_FRAME, name_prefix};
use crate::os::fd::GuardedFd;
use crate::os::log::log;
use crate::os::{self, process};
use crate::trace::proto::collector::{Greeting, Order};
use crate::trace::sink::collector::CollectorSink;
use crate::trace::sink::frame::{FrameReceiver, Outbox};

const BACKLOG: i32 = 16;
/// How long to wait for a caller's request. A silent caller delays the next one by this much.
const ORDER_WAIT: Duration = Duration::from_secs(2);
/// Nothing wakes the thread if the program closes our socket, so the thread checks this often.
const CHECK_PERIOD: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// While a snapshot is being taken, the threads are looked at this often.
const LOOK_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// How long to pause after a failure, such as when the program has run out of descriptors.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A caller's request for a recording, with the sink that leads back to that caller.
pub struct PidRequest {
    pub order: Order,
    pub sink: CollectorSink,
    /// This channel gets a message once the whole recording has been sent.
    pub sent: Receiver<()>,
}

/// The process's side of what callers can ask for.
pub trait ControlHandler: Send + 'static {
    fn greeting(&self) -> Greeting;

    fn start_recording(&self, request: PidRequest);

    fn start_snapshot(&self, order: &Order) -> Box<dyn SnapshotTaker>;
}

/// Opens the control socket, and starts a thread that passes each request to `handler`. The thread
/// is never joined.
pub fn spawn_listener(handler: impl ControlHandler) -> io::Result<()> {
    let mut listener = listen()?;
    os::thread::spawn("gpufetto-listen", move || {
        let mut snapshots = PendingSnapshots::default();
        loop {
            let timeout = if snapshots.is_empty() { &CHECK_PERIOD } else { &LOOK_PERIOD };
            match next_caller(&listener, timeout) {
                Ok(None) => {}
                Ok(Some(caller)) => {
                    if let Err(error) = serve(caller, &handler, &mut snapshots) {
                        log!(TRACE, "a caller ordered nothing: {error}");
                    }
                }
                Err(_) => {
                    // If the program has closed our socket, open a new one.
                    if listener.get().is_err()
                        && let Ok(reopened) = listen()
                    {
                        listener = reopened;
                    } else {
                        thread::sleep(RETRY_PAUSE);
                    }
                }
            }
            snapshots.advance();
        }
    })
}

fn listen() -> io::Result<GuardedFd> {
    let name = format!("{}{:016x}", name_prefix(std::process::id()), os::random());
    let listener = GuardedFd::bind(&SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    rustix::net::listen(listener.get()?, BACKLOG)?;
    log!(DEBUG, "listening for `gpufetto record --pid`", name);
    Ok(listener)
}

/// Accepts the next connection, or returns `None` if none comes within `timeout`.
///
/// This waits in `poll`. Waiting in `accept` would reserve a descriptor's number, and a `dup2` of
/// the program's to that number would fail.
fn next_caller(listener: &GuardedFd, timeout: &Timespec) -> io::Result<Option<GuardedFd>> {
    let waiting = &mut [PollFd::from_borrowed_fd(listener.get()?, PollFlags::IN)];
    if poll(waiting, Some(timeout))? == 0 {
        return Ok(None);
    }
    listener.accept().map(Some)
}

/// Checks who the caller is, greets it, and starts on its request.
fn serve(
    caller: GuardedFd,
    handler: &impl ControlHandler,
    snapshots: &mut PendingSnapshots,
) -> io::Result<()> {
    if !process::is_own_user_or_root(process::peer_of(caller.get()?)?.uid) {
        let refusal = Some("only its own user and root may record it".to_owned());
        Outbox::default().send(&caller, &Greeting { refusal, ..Greeting::default() })?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Outbox::default().send(&caller, &handler.greeting())?;
    set_socket_timeout(caller.get()?, Timeout::Recv, Some(ORDER_WAIT))?;
    let mut incoming = FrameReceiver::new(MAX_FRAME);
    let order: Order = incoming.next_frame(&caller)?;
    if order.snapshot.is_some() {
        return snapshots.add(caller, || handler.start_snapshot(&order));
    }
    let summaries = incoming.descriptor.ok_or_else(|| io::Error::other("no socket came"))?;
    let summaries = GuardedFd::for_socket(|| Ok(summaries))?;
    // This checks that the caller passed a socket, since it fails on any other descriptor.
    process::peer_of(summaries.get()?)?;
    let (sink, sent) = CollectorSink::over(caller, summaries)?;
    handler.start_recording(PidRequest { order, sink, sent });
    Ok(())
}
