//! Reads the packets of a `.pftrace` file, compressed or not.

use std::io::{self, BufRead, Read};

use flate2::read::ZlibDecoder;
use prost::Message;

use super::stream::{MAX_VALUE_BYTES, ReadError};
use crate::proto::TracePacket;
use crate::sink::Packets;

/// Calls `visit` with each packet, and whether it has fields that our schema lacks.
pub fn read_packets(
    input: &mut dyn BufRead,
    mut visit: impl FnMut(TracePacket, bool) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let mut bytes = Vec::new();
    let mut inflated = Vec::new();
    let mut number = 0_u64;
    while !input.fill_buf().map_err(cut_short)?.is_empty() {
        number += 1;
        let damaged = |cause: &dyn std::fmt::Display| {
            ReadError::Unsupported(format!("packet {number} is damaged: {cause}"))
        };
        let len = read_header(input)
            .map_err(cut_short)?
            .ok_or_else(|| damaged(&"it has a bad header"))?;
        bytes.resize(len, 0);
        input.read_exact(&mut bytes).map_err(cut_short)?;
        let packet = TracePacket::decode(&bytes[..]).map_err(|error| damaged(&error))?;
        let Some(compressed) = &packet.compressed_packets else {
            let is_foreign = packet.encoded_len() != len;
            visit(packet, is_foreign)?;
            continue;
        };
        inflated.clear();
        let mut inflater = ZlibDecoder::new(&compressed[..]).take(MAX_VALUE_BYTES as u64);
        inflater.read_to_end(&mut inflated).map_err(|error| damaged(&error))?;
        let mut inner = Packets(&inflated);
        for bytes in &mut inner {
            let packet = TracePacket::decode(bytes).map_err(|error| damaged(&error))?;
            let is_foreign = packet.encoded_len() != bytes.len();
            visit(packet, is_foreign)?;
        }
        if !inner.0.is_empty() {
            return Err(damaged(&"it ends within one of the packets in it"));
        }
    }
    Ok(())
}

/// The length of the packet that follows.
fn read_header(input: &mut dyn BufRead) -> io::Result<Option<usize>> {
    let mut next = || {
        let mut byte = [0];
        input.read_exact(&mut byte).map(|()| usize::from(byte[0]))
    };
    if next()? != 0x0a {
        return Ok(None);
    }
    let mut len = 0;
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        len |= (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(Some(len).filter(|&len| len <= MAX_VALUE_BYTES));
        }
    }
    Ok(None)
}

fn cut_short(error: io::Error) -> ReadError {
    if error.kind() == io::ErrorKind::UnexpectedEof { ReadError::CutShort } else { error.into() }
}
