//! The packets that hold other packets, compressed with deflate or with zstd.
//!
//! Either kind has one compressed stream, which inflates to packets that are framed as in a file.
//! The packets inside are never compressed ones themselves.

use std::io::{self, Read};

use flate2::bufread::ZlibDecoder;

use super::wire::{Damage, Decoded, FieldReader};
use crate::trace::proto::field::trace_packet;

/// How the packets inside a compressed packet are compressed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Deflate,
    Zstd,
}

/// The content of a compressed packet.
#[derive(Clone, Copy)]
pub struct CompressedPackets<'a> {
    pub codec: Codec,
    bytes: &'a [u8],
}

impl Codec {
    fn of_field(number: u32) -> Option<Self> {
        match number {
            trace_packet::COMPRESSED_PACKETS => Some(Self::Deflate),
            trace_packet::ZSTD_COMPRESSED_PACKETS => Some(Self::Zstd),
            _ => None,
        }
    }

    fn damage(self) -> Damage {
        Damage(match self {
            Self::Deflate => "its deflate data is corrupt",
            Self::Zstd => "its zstd data is corrupt",
        })
    }
}

impl<'a> CompressedPackets<'a> {
    /// Returns `None` if `packet` is not a compressed one.
    #[inline]
    pub fn in_packet(packet: &'a [u8]) -> Decoded<Option<Self>> {
        let (mut unread, mut found) = (FieldReader(packet), None);
        while let Some(field) = unread.field()? {
            if let Some(codec) = Codec::of_field(field.number)
                && found.replace(Self { codec, bytes: field.bytes }).is_some()
            {
                return Err(Damage("it has more than one field of compressed packets"));
            }
        }
        Ok(found)
    }

    /// Does the same for the start of a packet whose end is missing.
    pub fn in_cut_packet(start: &'a [u8]) -> Option<Self> {
        const LENGTH_DELIMITED: u64 = 2;
        let mut unread = FieldReader(start);
        let (key, _length) = (unread.varint().ok()?, unread.varint().ok()?);
        if key & 7 != LENGTH_DELIMITED {
            return None;
        }
        Some(Self { codec: Codec::of_field((key >> 3).try_into().ok()?)?, bytes: unread.0 })
    }

    /// Appends all the packets to `out`, or else exactly `limit` bytes of them.
    pub fn inflate(mut self, limit: u64, out: &mut Vec<u8>) -> Decoded {
        match self.read_stream(limit, out) {
            Ok(len) if len < limit && !self.bytes.is_empty() => {
                Err(Damage("it has more bytes after the end of its compressed data"))
            }
            Ok(_) => Ok(()),
            Err(_) => Err(self.codec.damage()),
        }
    }

    /// Returns up to `limit` bytes of the packets. The compressed data may end anywhere.
    pub fn inflate_start(mut self, limit: u64) -> Decoded<Vec<u8>> {
        let mut out = Vec::new();
        match self.read_stream(limit, &mut out) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(self.codec.damage()),
            _ => Ok(out),
        }
    }

    /// Returns how many bytes it has appended, and leaves what follows the stream in `self.bytes`.
    fn read_stream(&mut self, limit: u64, out: &mut Vec<u8>) -> io::Result<u64> {
        let input = &mut self.bytes;
        let stream: &mut dyn Read = match self.codec {
            Codec::Deflate => &mut ZlibDecoder::new(input),
            Codec::Zstd => &mut zstd::Decoder::with_buffer(input)?.single_frame(),
        };
        Ok(stream.take(limit).read_to_end(out)? as u64)
    }
}
