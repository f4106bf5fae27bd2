//! `TracePacket`s back to correlated records: the reverse of `encode`, for every release's files.
//!
//! ```text
//! frames ─► packet ─┬─ one of our sequences ─► recording ─► track_event | render_stage ─┬─► Recordings
//!                   └─ any other ────────────► file ─────► system ──────────────────────┘
//! ```

mod anchors;
mod args;
mod contents;
mod file;
mod frames;
mod gpu_counter;
#[allow(dead_code)]
mod head;
mod launches;
mod packet;
mod recording;
mod render_stage;
#[cfg(test)]
mod round_trip;
mod sequence;
mod shape;
mod subject;
mod system;
mod track_event;
mod tracks;
mod wire;

use std::collections::BTreeMap;
use std::io::{self, Read};

pub use contents::{Contents, Header};
pub use file::WRITERS_SEQUENCE;
pub use frames::for_each_packet;
#[allow(unused_imports)]
pub use head::{Head, inspect_head};
pub use packet::Packet;

use crate::trace::activity::Numbers;
use crate::trace::correlate::Recordings;
use file::File;
use recording::Recording;
use sequence::Sequence;
use system::System;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the packet at byte {offset} is damaged: {cause}")]
    Damaged { offset: u64, cause: &'static str },
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// With the times that Perfetto shows for this file.
    AsRecorded,
    /// On the wall clock, and with processes and GPUs labelled by their host.
    AmongOthers {
        /// Added to every time.
        correction: i64,
    },
}

/// Hands all of gpufetto's recordings in a Perfetto trace to `out`, and the scheduler's events.
/// A file that is cut short gives every whole packet.
pub fn decode(
    input: &mut (dyn Read + Send),
    placement: Placement,
    numbers: &mut Numbers,
    out: &mut dyn Recordings,
) -> Result<Contents, DecodeError> {
    decode_and_visit(input, placement, numbers, out, &mut |_, _| {})
}

/// Does what [`decode`] does, and also shows each packet to `visit` after inflating it, so that a
/// trace can be copied and checked in one read.
pub fn decode_and_visit(
    input: &mut (dyn Read + Send),
    placement: Placement,
    numbers: &mut Numbers,
    out: &mut dyn Recordings,
    visit: &mut dyn FnMut(&[u8], &Packet<'_>),
) -> Result<Contents, DecodeError> {
    numbers.next_input();
    let mut file = File::new(placement, numbers, out);
    let mut recordings = BTreeMap::<(u32, u32), Recording>::new();
    let mut systems = BTreeMap::<u32, System>::new();
    let is_cut_short = frames::for_each_packet(input, |bytes| {
        let packet = Packet::parse(bytes)?;
        visit(bytes, &packet);
        file.contents.packets += 1;
        file.contents.header.has_other_data |= packet.trusted_pid.is_some();
        file.turn_to(packet.machine);
        let key = (packet.machine, packet.sequence);
        if packet.starts_afresh
            && let Some(sequence) = Sequence::start(&packet)?
        {
            recordings.entry(key).or_insert_with(Recording::under_way).start_afresh(sequence);
            return Ok(());
        }
        match recordings.get_mut(&key) {
            Some(recording) => recording.read(&packet, &mut file),
            None => file.read(&packet, systems.entry(packet.machine).or_default()),
        }
    })?;

    file.contents.is_cut_short = is_cut_short;
    for recording in recordings.into_values() {
        recording.id.inspect(|&id| file.out.close(id, None));
        file.contents.unended.extend(recording.subject.process.zip(recording.unended));
    }
    file.shared.inspect(|&id| file.out.close(id, None));
    Ok(file.contents)
}
