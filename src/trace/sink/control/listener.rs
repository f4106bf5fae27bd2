//! The traced process's end of the control socket: a thread that sleeps until a caller connects.

use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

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
/// How long to pause after a failure, such as when the program has run out of descriptors.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A caller's request for a recording, with the sink that leads back to that caller.
pub struct PidRequest {
    pub order: Order,
    pub sink: CollectorSink,
    /// This channel gets a message once the whole recording has been sent.
    pub sent: Receiver<()>,
}

/// Opens the control socket, and starts a thread that passes each request to `report`. Every caller
/// first gets the result of `greeting`. The thread is never joined.
pub fn spawn_listener(
    greeting: impl Fn() -> Greeting + Send + 'static,
    report: impl Fn(PidRequest) + Send + 'static,
) -> io::Result<()> {
    let mut listener = listen()?;
    os::thread::spawn("gpufetto-listen", move || {
        loop {
            match next_caller(&listener) {
                Ok(None) => {}
                Ok(Some(caller)) => match read_request(caller, greeting()) {
                    Ok(ordered) => report(ordered),
                    Err(error) => log!(TRACE, "a caller ordered no recording: {error}"),
                },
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

/// Accepts the next connection, or returns `None` if none comes within [`CHECK_PERIOD`].
///
/// This waits in `poll`. Waiting in `accept` would reserve a descriptor's number, and a `dup2` of
/// the program's to that number would fail.
fn next_caller(listener: &GuardedFd) -> io::Result<Option<GuardedFd>> {
    let waiting = &mut [PollFd::from_borrowed_fd(listener.get()?, PollFlags::IN)];
    if poll(waiting, Some(&CHECK_PERIOD))? == 0 {
        return Ok(None);
    }
    listener.accept().map(Some)
}

/// Checks who the caller is, greets it, and reads its request.
fn read_request(caller: GuardedFd, greeting: Greeting) -> io::Result<PidRequest> {
    if !process::is_own_user_or_root(process::peer_of(caller.get()?)?.uid) {
        let refusal = Some("only its own user and root may record it".to_owned());
        Outbox::default().send(&caller, &Greeting { refusal, ..Greeting::default() })?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Outbox::default().send(&caller, &greeting)?;
    set_socket_timeout(caller.get()?, Timeout::Recv, Some(ORDER_WAIT))?;
    let mut incoming = FrameReceiver::new(MAX_FRAME);
    let order = incoming.next_frame(&caller)?;
    let summaries = incoming.descriptor.ok_or_else(|| io::Error::other("no socket came"))?;
    let summaries = GuardedFd::for_socket(|| Ok(summaries))?;
    // This checks that the caller passed a socket, since it fails on any other descriptor.
    process::peer_of(summaries.get()?)?;
    let (sink, sent) = CollectorSink::over(caller, summaries)?;
    Ok(PidRequest { order, sink, sent })
}
