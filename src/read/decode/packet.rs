//! The outer fields of one `TracePacket`.

use super::wire::{Damage, Decoded, FieldReader, pick};
use crate::trace::proto::field::trace_packet::*;
use crate::trace::proto::field::tracing_service_event;
use crate::trace::proto::trace_packet::SequenceFlags;

/// A packet whose outer fields are parsed. The messages inside it are still encoded.
#[derive(Default)]
pub struct Packet<'a> {
    /// The id of the packet's sequence, which is 0 for a file's header.
    pub sequence: u32,
    /// The id of the packet's machine, which is 0 for the one that the trace was taken on.
    pub machine: u32,
    pub timestamp: Option<u64>,
    pub clock: Option<u32>,
    /// Whether the packet clears all that its sequence has interned.
    pub starts_afresh: bool,
    /// Whether packets of its sequence were lost right before this one.
    pub follows_loss: bool,
    /// The writer's pid, as `traced` saw it.
    pub trusted_pid: Option<u32>,
    /// Whether the packet names its writer's uid, which only `traced` adds.
    pub has_trusted_uid: bool,
    pub interned: &'a [u8],
    pub defaults: &'a [u8],
    /// The number of the field that says what the packet is about, and its content.
    pub payload: (u32, &'a [u8]),
}

impl<'a> Packet<'a> {
    /// Takes a packet that is not a compressed one, or that has come out of one.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Decoded<Self> {
        let mut packet = Self::default();
        let mut unread = FieldReader(bytes);
        while let Some(field) = unread.field()? {
            match field.number {
                TRUSTED_PACKET_SEQUENCE_ID => packet.sequence = field.value as u32,
                MACHINE_ID => packet.machine = field.value as u32,
                TIMESTAMP => packet.timestamp = Some(field.value),
                TIMESTAMP_CLOCK_ID => packet.clock = Some(field.value as u32),
                SEQUENCE_FLAGS => {
                    let cleared = SequenceFlags::SeqIncrementalStateCleared as u64;
                    packet.starts_afresh = field.value & cleared != 0;
                }
                PREVIOUS_PACKET_DROPPED => packet.follows_loss = field.value != 0,
                TRUSTED_PID => packet.trusted_pid = Some(field.value as u32),
                TRUSTED_UID => packet.has_trusted_uid = true,
                INTERNED_DATA => packet.interned = field.bytes,
                TRACE_PACKET_DEFAULTS => packet.defaults = field.bytes,
                COMPRESSED_PACKETS | ZSTD_COMPRESSED_PACKETS => {
                    return Err(Damage("it has a compressed packet inside a compressed packet"));
                }
                number if !field.bytes.is_empty() => packet.payload = (number, field.bytes),
                _ => {}
            }
        }
        Ok(packet)
    }

    /// Returns whether `traced` says with this packet that it has written out its buffers. Perfetto
    /// then takes the trace to be complete up to about there, and discards older events that follow.
    pub fn ends_a_read_of_buffers(&self) -> bool {
        let (SERVICE_EVENT, event) = self.payload else { return false };
        let number = tracing_service_event::READ_TRACING_BUFFERS_COMPLETED;
        pick(event, [number]).is_ok_and(|[field]| field.is_present())
    }
}
