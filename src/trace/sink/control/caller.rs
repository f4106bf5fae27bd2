//! The command line's end.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use super::MAX_FRAME;
use crate::os::process;
use crate::trace::proto::collector::{Greeting, Order};
use crate::trace::sink::frame::{Incoming, append_frame};

/// A process that runs answers in microseconds.
const ANSWER_WAIT: Duration = Duration::from_secs(5);

/// A connection on which the process has spoken. It does not wait long for an order.
pub struct Call {
    pub greeting: Greeting,
    stream: UnixStream,
}

impl Call {
    /// Connects to the socket called `name`. None if it is not that of the process `pid`.
    pub fn make(name: &[u8], pid: u32) -> io::Result<Option<Self>> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let stream = UnixStream::from(socket);
        stream.set_write_timeout(Some(ANSWER_WAIT))?;
        stream.set_read_timeout(Some(ANSWER_WAIT))?;
        match rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name)?) {
            Err(rustix::io::Errno::CONNREFUSED) => return Ok(None),
            connected => connected?,
        }
        if process::peer_of(stream.as_fd())?.pid.cast_unsigned() != pid {
            return Ok(None);
        }
        let greeting = Incoming::new(MAX_FRAME).next_frame_from(|| Ok(stream.as_fd()))?;
        Ok(Some(Self { greeting, stream }))
    }

    /// Returns the connections on which bundles and summaries will come.
    pub fn order(self, order: &Order) -> io::Result<[UnixStream; 2]> {
        let mut frame = Vec::new();
        append_frame(order, &mut frame);
        if frame.len() > MAX_FRAME {
            return Err(io::Error::other("the settings are too long"));
        }
        let (summaries, theirs) = UnixStream::pair()?;
        let passed = [theirs.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        let parts = [IoSlice::new(&frame)];
        rustix::net::sendmsg(&self.stream, &parts, &mut control, SendFlags::NOSIGNAL)?;
        self.stream.set_read_timeout(None)?;
        Ok([self.stream, summaries])
    }
}
