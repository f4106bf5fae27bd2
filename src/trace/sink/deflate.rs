//! Compresses bundles. The more bundles are waiting, the faster and less thorough the compression.

use flate2::{Compress, Compression, FlushCompress, Status};
use prost::Message;

use super::bundle::MAX_IN_FLIGHT;
use crate::trace::proto::collector::Bundle;
use crate::trace::proto::{Trace, TracePacket};

/// A larger bundle stays uncompressed. This is Perfetto's limit on a compressed packet, less some
/// room for deflate's framing.
const MAX_COMPRESSIBLE: usize = 500_000;

/// A compressor that keeps its memory from one bundle to the next.
#[derive(Default)]
pub struct Deflater {
    /// The current level and its stream, which is created on first use and when the level changes.
    stream: Option<(Compression, Compress)>,
}

impl Deflater {
    /// Replaces the bundle's packets with one compressed packet that holds them, if that is
    /// smaller.
    pub fn pack(&mut self, bundle: &mut Bundle) {
        self.pack_at(level_for(bundle.waiting as usize), bundle);
    }

    /// Does the same at a given level.
    pub fn pack_at(&mut self, level: Compression, bundle: &mut Bundle) {
        if bundle.packets.len() > MAX_COMPRESSIBLE {
            return;
        }
        self.stream.take_if(|(current, _)| *current != level);
        let (_, stream) = self.stream.get_or_insert_with(|| (level, Compress::new(level, true)));
        stream.reset();
        let mut deflated = Vec::with_capacity(bundle.packets.len());
        let status = stream.compress_vec(&bundle.packets, &mut deflated, FlushCompress::Finish);
        if matches!(status, Ok(Status::StreamEnd)) {
            let packet = TracePacket { compressed_packets: Some(deflated), ..Default::default() };
            bundle.packets.clear();
            Trace { packet: vec![packet] }.encode_raw(&mut bundle.packets);
        }
    }
}

/// Chooses the level for a bundle that has `waiting` others queued behind it.
///
/// The default level cannot keep up with a program that launches kernels at full speed, and a
/// larger file is better than lost records. Level 2 is three times as fast, for an eighth more
/// bytes. Level 1 is five times as fast, for a third more.
fn level_for(waiting: usize) -> Compression {
    match waiting {
        _ if waiting < MAX_IN_FLIGHT / 6 => Compression::default(),
        _ if waiting < MAX_IN_FLIGHT / 2 => Compression::new(2),
        _ => Compression::new(1),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::read::ZlibDecoder;

    use super::*;

    #[test]
    fn a_backlog_trades_size_for_speed_and_keeps_every_byte() {
        let packets = Vec::from_iter((0..20_000u64).flat_map(|n| (n * n % 4999).to_le_bytes()));
        let mut deflater = Deflater::default();
        let [calm, behind, far_behind, calm_again] = [0, 10, 40, 0].map(|waiting| {
            let mut bundle =
                Bundle { packets: packets.clone(), records: 1, waiting, ..Bundle::default() };
            deflater.pack(&mut bundle);
            let mut trace = Trace::decode(&bundle.packets[..]).unwrap();
            let deflated = trace.packet.remove(0).compressed_packets.unwrap();
            let mut inflated = Vec::new();
            ZlibDecoder::new(&deflated[..]).read_to_end(&mut inflated).unwrap();
            assert_eq!(inflated, packets);
            deflated.len()
        });
        assert!(calm < behind && behind < far_behind, "{calm} {behind} {far_behind}");
        assert_eq!(calm_again, calm);
    }
}
