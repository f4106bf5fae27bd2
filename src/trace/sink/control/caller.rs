//! The command line's end of the control socket, with which it asks a process for a recording or
//! for a snapshot.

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
use crate::trace::proto::collector::{Bundle, Greeting, Order};
use crate::trace::sink::frame::{FrameReceiver, append_frame};

const MAX_SNAPSHOT_FRAME: usize = 64 << 20;

/// A connection to a process that has sent its greeting. The process waits only briefly for a
/// request, so use the connection at once.
pub struct ControlConnection {
    pub greeting: Greeting,
    stream: UnixStream,
}

impl ControlConnection {
    /// Connects to the abstract socket `name`, and waits at most `patience` for the greeting.
    /// Returns `None` if the socket has gone, or does not belong to the process `pid`.
    pub fn connect(name: &[u8], pid: u32, patience: Duration) -> io::Result<Option<Self>> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let stream = UnixStream::from(socket);
        stream.set_write_timeout(Some(patience))?;
        stream.set_read_timeout(Some(patience))?;
        match rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name)?) {
            Err(rustix::io::Errno::CONNREFUSED) => return Ok(None),
            connected => connected?,
        }
        if process::peer_of(stream.as_fd())?.pid.cast_unsigned() != pid {
            return Ok(None);
        }
        let greeting = FrameReceiver::new(MAX_FRAME).next_frame_from(|| Ok(stream.as_fd()))?;
        Ok(Some(Self { greeting, stream }))
    }

    /// Asks for a recording. Returns the connection for its bundles, and that for its summaries.
    pub fn request_recording(self, order: &Order) -> io::Result<[UnixStream; 2]> {
        let frame = frame_of(order)?;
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

    /// Asks for a snapshot, and returns its packets. Gives up if nothing comes for `patience`.
    pub fn request_snapshot(self, order: &Order, patience: Duration) -> io::Result<Vec<u8>> {
        rustix::net::send(&self.stream, &frame_of(order)?, SendFlags::NOSIGNAL)?;
        self.stream.set_read_timeout(Some(patience))?;
        let mut frames = FrameReceiver::new(MAX_SNAPSHOT_FRAME);
        Ok(frames.next_frame_from::<Bundle>(|| Ok(self.stream.as_fd()))?.packets)
    }
}

fn frame_of(order: &Order) -> io::Result<Vec<u8>> {
    let mut frame = Vec::new();
    append_frame(order, &mut frame);
    if frame.len() > MAX_FRAME {
        return Err(io::Error::other("the settings are too long"));
    }
    Ok(frame)
}
