//! Counts the packets of kinds that we do not know, so that none is skipped in silence.

use std::fmt;

use super::packet::Packet;
use crate::trace::proto::field::trace_packet::{GPUFETTO_EXCERPT, GPUFETTO_MODULE_SYMBOLS};

/// This is the highest number that Perfetto v58 gives to a field of `TracePacket`, outside tests.
const LAST_FIELD_OF_PERFETTO: u32 = 135;

/// The packets of a file whose kinds are newer than this release.
#[derive(Default)]
pub struct UnknownPackets {
    /// This counts those of all writers.
    pub count: u64,
    /// This counts those that may hold our records. They are on one of our sequences, or on none, as
    /// a compressed packet is.
    pub possibly_ours: u64,
    /// This is the field of the first that may hold our records, or else of the first of all.
    field: u32,
}

impl UnknownPackets {
    /// Counts `packet` if its kind is unknown. `is_ours` says whether it is on one of our sequences.
    #[inline]
    pub(super) fn check(&mut self, packet: &Packet<'_>, is_ours: bool) {
        let (field, _) = packet.payload;
        if matches!(field, 0..=LAST_FIELD_OF_PERFETTO | GPUFETTO_EXCERPT..=GPUFETTO_MODULE_SYMBOLS)
        {
            return;
        }
        let may_be_ours = is_ours || packet.sequence == 0;
        if self.count == 0 || (may_be_ours && self.possibly_ours == 0) {
            self.field = field;
        }
        self.count += 1;
        self.possibly_ours += u64::from(may_be_ours);
    }
}

impl fmt::Display for UnknownPackets {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "it has packets of a kind that this gpufetto cannot read (field {} of `TracePacket`), \
             such as a newer compression; use a newer gpufetto, or record with deflate or zstd",
            self.field
        )
    }
}
