//! Frames protobuf messages on a socket. Each frame is a little-endian `u32` length, followed by
//! that many bytes.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use bytes::{Buf, BufMut, BytesMut};
use prost::Message;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};

use crate::os::fd::GuardedFd;

const HEADER: usize = 4;

pub fn append_frame(message: &impl Message, buffer: &mut impl BufMut) {
    buffer.put_u32_le(message.encoded_len() as u32);
    message.encode_raw(buffer);
}

/// Cuts the bytes that arrive into messages.
pub struct FrameReader {
    buffer: BytesMut,
    max_frame: usize,
}

impl FrameReader {
    pub fn new(max_frame: usize) -> Self {
        Self { buffer: BytesMut::new(), max_frame }
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Returns the next message if all of it has arrived. After an error the stream cannot be read
    /// any further.
    pub fn next_message<M: Message + Default>(&mut self) -> io::Result<Option<M>> {
        let Some(&header) = self.buffer.first_chunk::<HEADER>() else { return Ok(None) };
        let len = u32::from_le_bytes(header) as usize;
        if len > self.max_frame - HEADER {
            return Err(io::Error::other(format!("a frame of {len} bytes is over the limit")));
        }
        let Some(payload) = self.buffer.get(HEADER..HEADER + len) else { return Ok(None) };
        let message = M::decode(payload).map_err(io::Error::other)?;
        self.buffer.advance(HEADER + len);
        Ok(Some(message))
    }
}

/// Reads messages from a socket, and the descriptors that are passed with them.
pub struct FrameReceiver {
    frames: FrameReader,
    /// The last descriptor that was passed. It may arrive before the rest of the frame that it
    /// belongs to.
    pub descriptor: Option<OwnedFd>,
}

impl FrameReceiver {
    pub fn new(max_frame: usize) -> Self {
        Self { frames: FrameReader::new(max_frame), descriptor: None }
    }

    /// Blocks until a whole frame has arrived, and returns its message.
    pub fn next_frame<M: Message + Default>(&mut self, socket: &GuardedFd) -> io::Result<M> {
        self.next_frame_from(|| socket.get())
    }

    /// Works like [`Self::next_frame`] on any socket. It calls `socket` before each read, because
    /// a traced program may close our descriptor between two reads.
    pub(super) fn next_frame_from<'a, M: Message + Default>(
        &mut self,
        socket: impl Fn() -> io::Result<BorrowedFd<'a>>,
    ) -> io::Result<M> {
        loop {
            if let Some(frame) = self.frames.next_message()? {
                return Ok(frame);
            }
            let mut bytes = [0; 4096];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let fd = socket()?;
            let received = rustix::io::retry_on_intr(|| {
                let parts = &mut [IoSliceMut::new(&mut bytes)];
                rustix::net::recvmsg(fd, parts, &mut control, RecvFlags::CMSG_CLOEXEC)
            })?;
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    self.descriptor = descriptors.last();
                }
            }
            if received.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.frames.extend(&bytes[..received.bytes]);
        }
    }
}

/// Sends messages without ever blocking. It keeps the bytes that the socket does not accept.
#[derive(Default)]
pub struct Outbox(BytesMut);

impl Outbox {
    pub fn send(&mut self, socket: &GuardedFd, message: &impl Message) -> io::Result<()> {
        append_frame(message, &mut self.0);
        self.retry(socket)
    }

    /// Sends as much of the backlog as the socket accepts now. An error discards the backlog.
    pub fn retry(&mut self, socket: &GuardedFd) -> io::Result<()> {
        while !self.0.is_empty() {
            match socket.send(&self.0, SendFlags::DONTWAIT) {
                Ok(sent) => self.0.advance(sent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => {
                    self.0.clear();
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Returns how many bytes are still unsent.
    pub fn backlog(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::trace::proto::IpcFrame;

    fn read_all(bytes: &[u8], piece: usize) -> io::Result<Vec<IpcFrame>> {
        let mut reader = FrameReader::new(64);
        let mut frames = Vec::new();
        for piece in bytes.chunks(piece) {
            reader.extend(piece);
            while let Some(frame) = reader.next_message()? {
                frames.push(frame);
            }
            assert!(reader.buffer.len() < 64);
        }
        Ok(frames)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(512))]
        #[test]
        fn frames_survive_any_split(ids in vec(any::<u64>(), 0..20), piece in 1..40usize) {
            let frames = Vec::from_iter(ids.iter().map(|&id| IpcFrame { request_id: Some(id), msg: None }));
            let mut bytes = Vec::new();
            frames.iter().for_each(|frame| append_frame(frame, &mut bytes));
            prop_assert_eq!(read_all(&bytes, piece).unwrap(), frames);
        }

        #[test]
        fn noise_reads_the_same_however_it_is_split(
            bytes in vec(prop_oneof![4 => Just(0), 2 => 0..20u8, 1 => any::<u8>()], 0..200),
            piece in 1..40usize,
        ) {
            prop_assert_eq!(read_all(&bytes, piece).ok(), read_all(&bytes, 200).ok());
        }
    }
}
