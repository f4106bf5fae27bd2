//! Writes protobuf fields straight into a buffer, with no message built first.

use std::fmt::{self, Write as _};

use prost::encoding::{WireType, encode_varint, encoded_len_varint, key_len};

use super::limits::{MAX_NAME_BYTES, cut_to};

/// The fields of one message, appended to the end of a buffer.
pub struct FieldWriter<'a>(pub &'a mut Vec<u8>);

impl FieldWriter<'_> {
    #[inline]
    pub fn varint(&mut self, field: u32, value: u64) {
        self.key(field, WireType::Varint);
        self.raw_varint(value);
    }

    /// Writes each of these fields that has a value.
    pub fn present_varints<const N: usize>(&mut self, fields: [(u32, Option<u64>); N]) {
        for (field, value) in fields {
            if let Some(value) = value {
                self.varint(field, value);
            }
        }
    }

    pub fn int32(&mut self, field: u32, value: i32) {
        self.varint(field, i64::from(value).cast_unsigned());
    }

    #[inline]
    pub fn fixed64(&mut self, field: u32, value: u64) {
        self.key(field, WireType::SixtyFourBit);
        self.0.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    pub fn bytes(&mut self, field: u32, value: &[u8]) {
        self.key(field, WireType::LengthDelimited);
        self.raw_varint(value.len() as u64);
        self.0.extend_from_slice(value);
    }

    /// Appends fields that were encoded earlier.
    #[inline]
    pub fn encoded(&mut self, fields: &[u8]) {
        self.0.extend_from_slice(fields);
    }

    /// Writes a name or a title, and cuts it to [`MAX_NAME_BYTES`].
    pub fn text(&mut self, field: u32, value: impl fmt::Display) {
        self.nested(field, |fields| {
            // An error only says that the text was cut.
            _ = write!(TextWriter { buffer: fields.0, room: MAX_NAME_BYTES }, "{value}");
        });
    }

    #[inline]
    pub fn nested(&mut self, field: u32, body: impl FnOnce(&mut FieldWriter<'_>)) {
        self.key(field, WireType::LengthDelimited);
        // Most messages are short enough for one length byte.
        self.0.push(0);
        let start = self.0.len();
        body(self);
        match self.0.len() - start {
            len @ 0..0x80 => self.0[start - 1] = len as u8,
            len => self.widen_length(start, len),
        }
    }

    #[inline]
    pub fn nested_unless_empty(&mut self, field: u32, body: impl FnOnce(&mut FieldWriter<'_>)) {
        let before = self.0.len();
        self.nested(field, body);
        if self.0.len() == before + key_len(field) + 1 {
            self.0.truncate(before);
        }
    }

    fn widen_length(&mut self, start: usize, len: usize) {
        let extra = encoded_len_varint(len as u64) - 1;
        self.0.resize(start + len + extra, 0);
        self.0.copy_within(start..start + len, start + extra);
        encode_varint(len as u64, &mut &mut self.0[start - 1..]);
    }

    #[inline]
    fn key(&mut self, field: u32, wire_type: WireType) {
        self.raw_varint(u64::from(field << 3 | wire_type as u32));
    }

    /// `prost`'s goes through `BufMut`, at a call for each byte.
    #[inline]
    fn raw_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

/// Appends text to a buffer, and fails at the first character for which it has no room.
struct TextWriter<'a> {
    buffer: &'a mut Vec<u8>,
    room: usize,
}

impl fmt::Write for TextWriter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let kept = cut_to(text, self.room);
        self.buffer.extend_from_slice(kept.as_bytes());
        self.room -= kept.len();
        if kept.len() == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use prost::Message;

    use super::*;
    use crate::trace::proto::field::{trace_packet, track_event};
    use crate::trace::proto::{TracePacket, TrackEvent};

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn equals_the_generated_encoder(
            number: u64, shift in 0..64u32, flow: u64, len in 0..20_000usize,
        ) {
            let time = number >> shift;
            let name = "n".repeat(len >> (shift % 10));
            let mut ours = Vec::new();
            let mut packet = FieldWriter(&mut ours);
            packet.varint(trace_packet::TIMESTAMP, time);
            packet.nested(trace_packet::TRACK_EVENT, |event| {
                event.text(track_event::NAME, &name);
                event.fixed64(track_event::FLOW_IDS, flow);
            });
            packet.bytes(trace_packet::COMPRESSED_PACKETS, name.as_bytes());
            let compressed_packets = Some(name.clone().into_bytes());
            let event = TrackEvent { name: Some(name), flow_ids: vec![flow], ..Default::default() };
            let generated = TracePacket {
                timestamp: Some(time),
                track_event: Some(event),
                compressed_packets,
                ..Default::default()
            };
            prop_assert_eq!(ours, generated.encode_to_vec());
        }
    }
}
