//! Tells what a file is by its content, whatever its name says.

use std::io::{self, BufReader, Cursor, Read};

use anyhow::{Result, bail};
use flate2::bufread::MultiGzDecoder;
use prost::encoding::decode_varint;

use super::foreign::Foreign;

pub type Bytes<'a> = Box<dyn Read + Send + 'a>;

pub const SQLITE: &[u8] = b"SQLite format 3\0";
/// Enough for the mark of a tar file.
const HEAD_BYTES: u64 = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Empty,
    /// Or anything else that has no mark of its own.
    Json,
    Packets,
    Database,
    XPlane,
    Foreign(Foreign),
}

/// Returns the file's bytes too, unpacked.
pub fn detect(mut input: Bytes<'_>) -> Result<(Format, Bytes<'_>)> {
    const MAX_LAYERS: usize = 4;
    for _ in 0..MAX_LAYERS {
        let head = read_head(&mut input, HEAD_BYTES)?;
        let rest = |skip: usize, input| Cursor::new(head[skip..].to_vec()).chain(input);
        input = match head[..] {
            [0x1f, 0x8b, ..] => {
                Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, rest(0, input))))
            }
            // The second is a frame to skip, with which `pzstd` starts.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::new(rest(0, input))?)
            }
            [0xef, 0xbb, 0xbf, ..] => Box::new(rest(3, input)),
            _ => return Ok((format_of(&head), Box::new(rest(0, input)))),
        };
    }
    bail!("it is compressed too many times over")
}

/// Up to `limit` bytes. A compressed file that is cut short gives what it has.
pub fn read_head(input: &mut dyn Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    match input.take(limit).read_to_end(&mut head) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(head),
    }
}

fn format_of(head: &[u8]) -> Format {
    match head {
        [] => Format::Empty,
        _ if head.starts_with(SQLITE) => Format::Database,
        [b'\n', rest @ ..] if is_plane(rest) == Some(true) => Format::XPlane,
        // JSON can start with a line feed too, but no JSON goes on as a packet does.
        [b'\n', length, field, _, ..]
            if !b"{[ \t\r\n".contains(length) || (*field == b'2' && *length != b'[') =>
        {
            Format::Packets
        }
        _ => Foreign::of(head).map_or(Format::Json, Format::Foreign),
    }
}

/// Both an XSpace and a trace are lists in field 1. A plane has its id in field 1 and its name in
/// field 2, where a packet has no text.
fn is_plane(mut bytes: &[u8]) -> Option<bool> {
    decode_varint(&mut bytes).ok()?;
    if let Some(id) = bytes.strip_prefix(&[0x08]) {
        bytes = id;
        decode_varint(&mut bytes).ok()?;
    }
    let [0x12, length @ 1..0x80, rest @ ..] = bytes else { return None };
    Some(rest.get(..usize::from(*length))?.iter().all(|byte| (b' '..=b'~').contains(byte)))
}
