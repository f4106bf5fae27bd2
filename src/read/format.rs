//! Tells what a file is by its content, whatever its name says, and unpacks it.

use std::io::{self, BufReader, Cursor, Read};

use anyhow::{Result, bail};
use flate2::bufread::MultiGzDecoder;
use prost::encoding::decode_varint;

use super::decode;
use super::expansion::ExpansionLimit;
use super::unsupported::UnsupportedFormat;

/// The bytes of a file, from whichever thread reads them.
pub type Bytes<'a> = Box<dyn Read + Send + 'a>;

pub const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// Every format shows within this many bytes. The mark of a tar file lies furthest in.
const MAGIC_BYTES: u64 = 512;
const MAX_LAYERS_OF_COMPRESSION: usize = 4;
const UNPACKING_BUFFER_BYTES: usize = 16 << 10;

/// The formats that can be told apart by their first bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Empty,
    /// JSON has no mark of its own, so anything that is not recognised counts as JSON.
    Json,
    Perfetto,
    Database,
    XPlane,
    Unsupported(UnsupportedFormat),
}

/// Returns the format of `input`, and all its bytes without any compression or byte-order mark.
pub fn unpack(input: Bytes<'_>) -> Result<(Format, Bytes<'_>)> {
    let limit = ExpansionLimit::default();
    let mut input: Bytes<'_> = Box::new(limit.count_packed(input));
    for _ in 0..MAX_LAYERS_OF_COMPRESSION {
        let magic = read_up_to(&mut input, MAGIC_BYTES)?;
        let from = |offset: usize, rest| Cursor::new(magic[offset..].to_vec()).chain(rest);
        let buffered = |rest| BufReader::with_capacity(UNPACKING_BUFFER_BYTES, from(0, rest));
        input = match magic[..] {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(buffered(input))),
            // The second pattern is a frame to be skipped, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::with_buffer(buffered(input))?)
            }
            [0xef, 0xbb, 0xbf, ..] => Box::new(from(3, input)),
            _ => return Ok((format_of(&magic), Box::new(limit.limit_unpacked(from(0, input))))),
        };
    }
    bail!("it is compressed too many times over")
}

/// Reads up to `limit` bytes. A compressed file that is cut short gives what it has.
pub fn read_up_to(input: &mut dyn Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match input.take(limit).read_to_end(&mut bytes) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(bytes),
    }
}

fn format_of(magic: &[u8]) -> Format {
    match magic {
        [] => Format::Empty,
        _ if magic.starts_with(SQLITE_MAGIC) => Format::Database,
        [b'\n', rest @ ..] if is_plane(rest) == Some(true) => Format::XPlane,
        // A packet's key is a line feed. JSON can start with one too, but then goes on with a
        // bracket or a space. If a packet's length is such a byte, what follows has to decide.
        [b'\n', length, rest @ ..]
            if rest.len() >= 2 && (!b"{[ \t\r\n".contains(length) || is_packet(rest, *length)) =>
        {
            Format::Perfetto
        }
        _ => UnsupportedFormat::of(magic).map_or(Format::Json, Format::Unsupported),
    }
}

/// Returns whether `bytes` begin with a packet of this length, or with a part of one. Text can be a
/// well-formed message by chance, but it has none of the small numbers that fill a trace.
fn is_packet(bytes: &[u8], length: u8) -> bool {
    bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
        && bytes.get(..usize::from(length)).is_none_or(decode::is_well_formed)
}

/// An XSpace and a Perfetto trace are both lists in field 1. A plane has its id in field 1 and its
/// name in field 2, where a packet has no text.
fn is_plane(mut bytes: &[u8]) -> Option<bool> {
    decode_varint(&mut bytes).ok()?;
    if let Some(id) = bytes.strip_prefix(&[0x08]) {
        bytes = id;
        decode_varint(&mut bytes).ok()?;
    }
    let [0x12, length @ 1..0x80, rest @ ..] = bytes else { return None };
    Some(rest.get(..usize::from(*length))?.iter().all(|byte| (b' '..=b'~').contains(byte)))
}
