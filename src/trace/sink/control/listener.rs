//! The process's end: a thread that sleeps until somebody calls.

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
use crate::trace::sink::frame::{Incoming, Outbox};

const BACKLOG: i32 = 16;
/// A caller that says nothing keeps the next one waiting for this long.
const ORDER_WAIT: Duration = Duration::from_secs(2);
/// Nothing wakes the thread if the program closes the socket, so it looks this often.
const CHECK_PERIOD: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// After a failure, such as the program having all the descriptors that it may.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A recording that a caller wants.
pub struct Ordered {
    pub order: Order,
    pub sink: CollectorSink,
    /// Word arrives here once all is sent.
    pub sent: Receiver<()>,
}

/// The socket is there when this returns. Nobody ever waits for the thread.
pub fn spawn_listener(
    greeting: impl Fn() -> Greeting + Send + 'static,
    report: impl Fn(Ordered) + Send + 'static,
) -> io::Result<()> {
    let mut listener = listen()?;
    os::thread::spawn("gpufetto-listen", move || {
        loop {
            match next_caller(&listener) {
                Ok(None) => {}
                Ok(Some(caller)) => match take_order(caller, greeting()) {
                    Ok(ordered) => report(ordered),
                    Err(error) => log!(TRACE, "a caller ordered no recording: {error}"),
                },
                Err(_) => match listener.get().is_err().then(listen) {
                    Some(Ok(again)) => listener = again,
                    _ => thread::sleep(RETRY_PAUSE),
                },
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

/// Sleeping in `accept` would reserve a descriptor's number, on which the program's `dup2` fails.
fn next_caller(listener: &GuardedFd) -> io::Result<Option<GuardedFd>> {
    let waiting = &mut [PollFd::from_borrowed_fd(listener.get()?, PollFlags::IN)];
    (poll(waiting, Some(&CHECK_PERIOD))? > 0).then(|| listener.accept()).transpose()
}

fn take_order(caller: GuardedFd, greeting: Greeting) -> io::Result<Ordered> {
    if !process::is_own_user_or_root(process::peer_of(caller.get()?)?.uid) {
        let refusal = Some("only its own user and root may record it".to_owned());
        Outbox::default().send(&caller, &Greeting { refusal, ..Greeting::default() })?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Outbox::default().send(&caller, &greeting)?;
    set_socket_timeout(caller.get()?, Timeout::Recv, Some(ORDER_WAIT))?;
    let mut incoming = Incoming::new(MAX_FRAME);
    let order = incoming.next_frame(&caller)?;
    let summaries = incoming.descriptor.ok_or_else(|| io::Error::other("no socket came"))?;
    let summaries = GuardedFd::for_socket(|| Ok(summaries))?;
    // This fails on anything but a socket.
    process::peer_of(summaries.get()?)?;
    let (sink, sent) = CollectorSink::over(caller, summaries)?;
    Ok(Ordered { order, sink, sent })
}
