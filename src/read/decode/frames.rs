//! Splits a file into packets. A second thread reads and inflates ahead of the decoder.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{self, SyncSender};
use std::{mem, thread};

use super::compressed::CompressedPackets;
use super::error::DecodeError;
use super::wire::{Damage, Decoded};
use crate::trace::sink::Packets;

/// This limits the size of a packet, and what a compressed one inflates to. Ours are usually under
/// 1 MiB.
const MAX_BYTES: usize = 64 << 20;
/// Beyond `MAX_BYTES`, a file may inflate to this many times its size. Deflate cannot reach that,
/// but a few kilobytes of zstd can stand for a hundred megabytes, and would keep us busy for long.
const MAX_INFLATION: u64 = 1100;
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_AHEAD: usize = 4;
const PACKET_KEY: u8 = 0x0a;

/// Some whole packets, on their way from the reading thread to the decoder.
struct PacketBatch {
    /// Where in the file its first packet is.
    offset: u64,
    /// Where in the file its last packet ends.
    end: u64,
    is_inflated: bool,
    packets: Vec<u8>,
}

/// Calls `visit` with each whole packet. Returns whether the file is cut short.
pub fn for_each_packet(
    input: &mut (dyn Read + Send),
    mut visit: impl FnMut(&[u8]) -> Decoded,
) -> Result<bool, DecodeError> {
    for_each_packet_with_progress(input, |packet, _| visit(packet))
}

/// Does what [`for_each_packet`] does, and also tells `visit` how many bytes have been read.
pub fn for_each_packet_with_progress(
    input: &mut (dyn Read + Send),
    mut visit: impl FnMut(&[u8], u64) -> Decoded,
) -> Result<bool, DecodeError> {
    thread::scope(|scope| {
        let (sender, batches) = mpsc::sync_channel::<PacketBatch>(BATCHES_AHEAD);
        let read_all = || PacketReader::new(input, sender).read_all();
        let reader = thread::Builder::new().spawn_scoped(scope, read_all)?;
        for batch in batches {
            let mut packets = Packets(&batch.packets);
            while !packets.0.is_empty() {
                let within =
                    if batch.is_inflated { 0 } else { batch.packets.len() - packets.0.len() };
                let packet =
                    packets.next().ok_or(Damage("it ends within one of the packets in it"));
                packet
                    .and_then(|packet| visit(packet, batch.end))
                    .map_err(|why| unreadable(batch.offset + within as u64, why))?;
            }
        }
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn unreadable(offset: u64, Damage(cause): Damage) -> DecodeError {
    DecodeError::Unreadable { offset, cause }
}

/// The part that runs on the second thread. It reads packets, inflates them, and sends them on in
/// batches.
struct PacketReader<'a> {
    input: BufReader<&'a mut (dyn Read + Send)>,
    sender: SyncSender<PacketBatch>,
    /// Where in the file the next packet starts.
    offset: u64,
    /// Whole packets that are not compressed, which end at `offset`.
    plain: Vec<u8>,
    /// What all the compressed packets so far have inflated to.
    inflated_bytes: u64,
    /// Whether the decoder still takes batches. It stops at its first error.
    is_wanted: bool,
}

impl<'a> PacketReader<'a> {
    fn new(input: &'a mut (dyn Read + Send), sender: SyncSender<PacketBatch>) -> Self {
        let input = BufReader::with_capacity(1 << 16, input);
        Self { input, sender, offset: 0, plain: Vec::new(), inflated_bytes: 0, is_wanted: true }
    }

    fn read_all(mut self) -> Result<bool, DecodeError> {
        let read = self.read_packets();
        self.send_plain();
        match read {
            Err(DecodeError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
            read => read.map(|()| false),
        }
    }

    fn read_packets(&mut self) -> Result<(), DecodeError> {
        let mut frame = Vec::new();
        while self.is_wanted && !self.input.fill_buf()?.is_empty() {
            let header_len = self.read_frame(&mut frame)?;
            let end = self.offset + frame.len() as u64;
            match self.inflate(&frame[header_len..], end).map_err(|why| self.explain(why))? {
                Some(packets) => {
                    self.send_plain();
                    self.send(PacketBatch { offset: self.offset, end, is_inflated: true, packets });
                }
                // The zeros that a crash leaves may have begun inside this packet.
                None if frame.ends_with(&[0]) && self.input.fill_buf()?.starts_with(&[0]) => {
                    self.send_plain();
                }
                None => self.plain.extend_from_slice(&frame),
            }
            self.offset = end;
            if self.plain.len() >= BATCH_BYTES {
                self.send_plain();
            }
        }
        Ok(())
    }

    /// Reads one packet with its key and length, and returns how many bytes those two take.
    fn read_frame(&mut self, frame: &mut Vec<u8>) -> Result<usize, DecodeError> {
        frame.clear();
        if self.read_byte(frame)? != PACKET_KEY {
            return Err(self.explain(Damage("it does not start as a packet does")));
        }
        while self.read_byte(frame)? >= 0x80 && frame.len() < 5 {}
        let len = prost::decode_length_delimiter(&frame[1..]).ok().filter(|&len| len <= MAX_BYTES);
        let len = len.ok_or_else(|| self.explain(Damage("it claims to be over 64 MiB long")))?;
        let header_len = frame.len();
        frame.resize(header_len + len, 0);
        self.input.read_exact(&mut frame[header_len..])?;
        Ok(header_len)
    }

    fn read_byte(&mut self, frame: &mut Vec<u8>) -> io::Result<u8> {
        let mut byte = [0];
        self.input.read_exact(&mut byte)?;
        frame.extend(byte);
        Ok(byte[0])
    }

    /// Returns the packets inside `packet`, if it is a compressed one. It ends at `end` in the file.
    fn inflate(&mut self, packet: &[u8], end: u64) -> Decoded<Option<Vec<u8>>> {
        let Some(compressed) = CompressedPackets::in_packet(packet)? else { return Ok(None) };
        let mut packets = Vec::with_capacity(BATCH_BYTES);
        compressed.inflate(MAX_BYTES as u64 + 1, &mut packets)?;
        if packets.len() > MAX_BYTES {
            return Err(Damage("it inflates to over 64 MiB"));
        }
        self.inflated_bytes += packets.len() as u64;
        if self.inflated_bytes > MAX_BYTES as u64 + end * MAX_INFLATION {
            return Err(Damage(
                "it is over the limit on what a trace inflates to, which is 64 MiB and 1,100 bytes \
                 for each byte of the file",
            ));
        }
        Ok(Some(packets))
    }

    /// Returns the error for a bad packet. A crash can leave the end of a file filled with zeros,
    /// so if only zeros follow, the file counts as cut short and not as damaged.
    fn explain(&mut self, why: Damage) -> DecodeError {
        let mut rest = self.input.by_ref().bytes().peekable();
        if rest.peek().is_some() && rest.all(|byte| matches!(byte, Ok(0))) {
            return io::Error::from(io::ErrorKind::UnexpectedEof).into();
        }
        unreadable(self.offset, why)
    }

    fn send_plain(&mut self) {
        let packets = mem::take(&mut self.plain);
        if !packets.is_empty() {
            let offset = self.offset - packets.len() as u64;
            self.send(PacketBatch { offset, end: self.offset, is_inflated: false, packets });
        }
    }

    fn send(&mut self, batch: PacketBatch) {
        self.is_wanted = self.sender.send(batch).is_ok();
    }
}
