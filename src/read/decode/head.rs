//! Reads the first packets of a trace, so that a file can be catalogued without reading all of it.

use rustc_hash::FxHashSet;

use super::compressed::{Codec, CompressedPackets};
use super::contents::Header;
use super::error::DecodeError;
use super::file::{FileDecoder, Placement};
use super::packet::Packet;
use super::sequence::SequenceState;
use super::wire::{Damage, Decoded, FieldReader, each, pick};
use crate::trace::activity::Numbers;
use crate::trace::correlate::Discard;
use crate::trace::proto::field::{gpu, gpu_info, trace, trace_packet, track_descriptor};
use crate::trace::sink::Packets;

/// No more than this is inflated from one head, which keeps a folder of many files quick to list.
const MAX_INFLATED_BYTES: u64 = 256 << 10;
/// zstd gives nothing of a block until it has all of it. A block takes up to 128 KiB, and the headers
/// before the first one take less than the rest of this.
const ZSTD_BLOCK_BYTES: u64 = (128 << 10) + 32;

/// `convert` begins each merge of system traces with an empty packet on this sequence, since the
/// merge would otherwise look just like a recording. The number spells "gpuf".
pub const MERGE_SEQUENCE: u32 = 0x6770_7566;

/// What the first packets of a trace say about it. The rest of the file may have more recordings,
/// GPUs and machines.
#[derive(Default)]
pub struct Head {
    pub header: Header,
    /// Whether the head has at least one whole packet.
    pub has_packets: bool,
    /// Whether one of gpufetto's recordings starts in the head.
    pub has_recordings: bool,
    /// Whether `convert` wrote the trace.
    pub is_from_convert: bool,
    /// Whether a release wrote it whose tracks do not say their kinds.
    pub is_of_earlier_release: bool,
    /// The UUIDs of the GPUs that those recordings list, in ascending order.
    pub gpu_uuids: Vec<[u8; 16]>,
}

/// Reads the start of a Perfetto trace. `head` may end anywhere, even inside a compressed packet.
pub fn inspect_head(head: &[u8]) -> Result<Head, DecodeError> {
    let (mut numbers, mut discard) = (Numbers::default(), Discard);
    let mut reader = HeadReader {
        file: FileDecoder::new(Placement::AsRecorded, &mut numbers, &mut discard),
        head: Head::default(),
        recordings: FxHashSet::default(),
        inflation_left: MAX_INFLATED_BYTES,
    };
    let head = without_zero_fill(head);
    let mut packets = Packets(head);
    while !packets.0.is_empty() && reader.inflation_left > 0 {
        let offset = (head.len() - packets.0.len()) as u64;
        let result = match packets.next() {
            Some(packet) => reader.read_outer_packet(packet),
            None => reader.read_cut_packet(std::mem::take(&mut packets.0)),
        };
        result.map_err(|Damage(cause)| DecodeError::Unreadable { offset, cause })?;
    }
    let mut head = Head { header: reader.file.contents.header, ..reader.head };
    head.is_from_convert |= head.header.is_converted() || head.header.has_overlay;
    head.gpu_uuids.sort_unstable();
    head.gpu_uuids.dedup();
    Ok(head)
}

/// Returns how many more bytes `head` needs before its last packet can be looked into.
pub fn missing_head_bytes(head: &[u8]) -> u64 {
    match cut_compressed_packet(head) {
        Some(compressed) if compressed.codec == Codec::Zstd => ZSTD_BLOCK_BYTES,
        _ => 0,
    }
}

/// Returns whether a compressed packet starts in `head`. No text has one, so the file is then a
/// trace even if it is damaged.
pub fn has_compressed_packet(head: &[u8]) -> bool {
    Packets(head).any(|packet| matches!(CompressedPackets::in_packet(packet), Ok(Some(_))))
        || cut_compressed_packet(head).is_some()
}

/// Returns the compressed packet inside which `head` ends, if there is one.
fn cut_compressed_packet(head: &[u8]) -> Option<CompressedPackets<'_>> {
    let mut packets = Packets(head);
    packets.by_ref().for_each(drop);
    CompressedPackets::in_cut_packet(content_of_cut_packet(packets.0).ok()?)
}

/// Returns what follows a packet's key and length, which is nothing if the cut is within the length.
fn content_of_cut_packet(framed: &[u8]) -> Decoded<&[u8]> {
    let mut unread = FieldReader(framed);
    if unread.varint() != Ok(u64::from(trace::PACKET) << 3 | 2) {
        return Err(Damage("it does not start as a packet does"));
    }
    Ok(if unread.varint().is_ok() { unread.0 } else { &[] })
}

/// A crash can leave the end of a file filled with zeros. They count as a cut, and not as damage.
fn without_zero_fill(head: &[u8]) -> &[u8] {
    let zeros = head.iter().rev().take_while(|&&byte| byte == 0).count();
    // A whole packet may well end in one zero.
    if zeros > 1 { &head[..head.len() - zeros] } else { head }
}

struct HeadReader<'a> {
    file: FileDecoder<'a>,
    head: Head,
    /// The machine and the sequence id of each recording that has started.
    recordings: FxHashSet<(u32, u32)>,
    inflation_left: u64,
}

impl HeadReader<'_> {
    fn read_outer_packet(&mut self, packet: &[u8]) -> Decoded {
        match CompressedPackets::in_packet(packet)? {
            Some(compressed) => self.read_compressed(compressed),
            None => self.read_packet(packet),
        }
    }

    /// Reads what there is of the last packet, which is of use only if it is compressed.
    fn read_cut_packet(&mut self, framed: &[u8]) -> Decoded {
        match CompressedPackets::in_cut_packet(content_of_cut_packet(framed)?) {
            Some(compressed) => self.read_compressed(compressed),
            None => Ok(()),
        }
    }

    fn read_compressed(&mut self, compressed: CompressedPackets<'_>) -> Decoded {
        let inflated = compressed.inflate_start(self.inflation_left)?;
        self.inflation_left -= inflated.len() as u64;
        Packets(&inflated).try_for_each(|packet| self.read_packet(packet))
    }

    fn read_packet(&mut self, bytes: &[u8]) -> Decoded {
        let packet = Packet::parse(bytes)?;
        self.head.has_packets = true;
        self.head.is_from_convert |= packet.sequence == MERGE_SEQUENCE;
        // `traced` stamps a uid on every packet, including its own first ones.
        self.file.contents.header.has_other_data |= packet.has_trusted_uid;
        self.file.turn_to(packet.machine)?;
        let key = (packet.machine, packet.sequence);
        if packet.starts_afresh && SequenceState::start(&packet)?.is_some() {
            self.head.has_recordings = true;
            self.recordings.insert(key);
        } else if !self.recordings.contains(&key) {
            self.file.read(&packet)?;
        } else if let (trace_packet::TRACK_DESCRIPTOR, track) = packet.payload {
            let [kind] = pick(track, [track_descriptor::GPUFETTO_TRACK])?;
            self.head.is_of_earlier_release |= !kind.is_present();
        } else if let (trace_packet::GPU_INFO, info) = packet.payload {
            each(info, gpu_info::GPUS, |entry| {
                let [uuid] = pick(entry.bytes, [gpu::UUID])?;
                if let Ok(uuid) = uuid.bytes.try_into() {
                    self.head.gpu_uuids.push(uuid);
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(name: &str) -> Vec<u8> {
        std::fs::read(format!("{}/tests/data/{name}.pftrace", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn a_head_that_ends_inside_a_compressed_packet_gives_the_start_of_that_packet() {
        let head = inspect_head(&stored("format-2/serve-whole")[..2000]).unwrap();
        assert!(head.has_packets && head.has_recordings && !head.header.has_other_data);
        assert!(head.header.host.is_some() && head.header.clocks.is_some());
        assert_eq!(head.gpu_uuids.len(), 1);
    }

    #[test]
    fn the_services_own_first_packets_show_that_traced_wrote_a_trace() {
        let head = inspect_head(&stored("culprits/loader-system")[..500]).unwrap();
        assert!(head.has_packets && head.header.has_other_data && !head.has_recordings);
    }

    #[test]
    fn a_head_may_end_anywhere_and_may_end_in_zeros() {
        let file = stored("format-1/demo-track-event");
        for len in (0..200).chain((200..file.len()).step_by(97)) {
            let cut = inspect_head(&file[..len]).unwrap();
            let filled = inspect_head(&[&file[..len], &[0; 64]].concat()).unwrap();
            assert!(!cut.header.has_other_data && !filled.header.has_other_data);
        }
    }

    #[test]
    fn text_is_not_the_head_of_a_trace() {
        assert!(matches!(inspect_head(b"hello"), Err(DecodeError::Unreadable { offset: 0, .. })));
    }
}
