//! Reads a whole trace, and sends each packet to the code that knows its kind.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::Read;

use super::contents::Contents;
use super::error::DecodeError;
use super::file::{FileDecoder, Placement};
use super::frames;
use super::limits::cost;
use super::packet::Packet;
use super::recording::RecordingDecoder;
use super::scheduler::SchedulerDecoder;
use super::sequence::SequenceState;
use super::wire::Decoded;
use crate::trace::activity::Numbers;
use crate::trace::correlate::Recordings;
use crate::trace::proto::field::trace_packet;

/// Hands all of gpufetto's recordings in a Perfetto trace to `out`, along with the scheduler's
/// events. A file that is cut short gives every whole packet.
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
    let mut file = FileDecoder::new(placement, numbers, out);
    // Recordings are known by their machine and sequence id, and schedulers by their machine.
    let mut recordings = BTreeMap::<(u32, u32), RecordingDecoder>::new();
    let mut schedulers = BTreeMap::<u32, SchedulerDecoder>::new();
    let is_cut_short = frames::for_each_packet_with_progress(input, |bytes, bytes_read| {
        let packet = Packet::parse(bytes)?;
        visit(bytes, &packet);
        file.budget.note_bytes_read(bytes_read);
        file.contents.packets += 1;
        file.contents.header.has_other_data |= packet.trusted_pid.is_some();
        file.turn_to(packet.machine)?;
        let key = (packet.machine, packet.sequence);
        if packet.starts_afresh
            && let Some(sequence) = SequenceState::start(&packet)?
        {
            let recording = match recordings.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    file.budget.charge(cost::RECORDING)?;
                    new.insert(RecordingDecoder::under_way())
                }
            };
            recording.start_afresh(sequence, &mut file.budget);
            return Ok(());
        }
        let recording = recordings.get_mut(&key);
        file.contents.unknown.check(&packet, recording.is_some());
        if let Some(recording) = recording {
            return read_recording_packet(recording, &packet, &mut file);
        }
        file.read(&packet)?;
        schedulers.entry(packet.machine).or_default().read(&packet, &mut file)
    })?;

    file.contents.is_cut_short = is_cut_short;
    for recording in recordings.into_values() {
        if let Some(id) = recording.id {
            file.out.close(id, None);
        }
        if let (Some(process), Some(losses)) = (recording.facts.process, recording.unended) {
            file.contents.unended.push((process, losses));
        }
    }
    if let Some(id) = file.shared {
        file.out.close(id, None);
    }
    Ok(file.contents)
}

#[inline]
fn read_recording_packet(
    recording: &mut RecordingDecoder,
    packet: &Packet<'_>,
    file: &mut FileDecoder<'_>,
) -> Decoded {
    if packet.follows_loss && !recording.is_broken {
        recording.is_broken = true;
        file.contents.sequence_gaps += 1;
    }
    if recording.is_broken {
        return Ok(());
    }
    let time = recording.sequence.time_of(packet);
    recording.sequence.intern(packet.interned, &mut file.contents.symbols, &mut file.budget)?;
    match packet.payload {
        (trace_packet::TRACK_EVENT, event) => recording.track_event(event, time, packet, file),
        (trace_packet::GPU_RENDER_STAGE_EVENT, event) => {
            recording.render_stage(event, file.time(time), file)
        }
        (trace_packet::GPU_COUNTER_EVENT, event) => {
            recording.gpu_counter(event, file.time(time), file)
        }
        (trace_packet::GPUFETTO_MEMORY_PROFILE, profile) => {
            recording.memory_profile(profile, file.time(time), file)
        }
        (trace_packet::GPUFETTO_SNAPSHOT, snapshot) => {
            recording.snapshot(snapshot, file.time(time), file)
        }
        (trace_packet::TRACK_DESCRIPTOR, track) => recording.describe_track(track, packet, file),
        (trace_packet::GPU_INFO, info) => {
            recording.facts.describe_gpus(info, file.host().as_deref(), &mut file.budget)
        }
        _ => Ok(()),
    }
}
