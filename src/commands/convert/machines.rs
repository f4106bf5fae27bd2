//! Merges system traces. Their packets are copied, and each file becomes a machine.
//!
//! The first file is the trace's own machine, and gives the trace its clock. Each other file gets
//! an id, and the packet with which `traced_relay` would have said how its clock stands to the
//! first.

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use crate::read::decode::{MERGE_SEQUENCE, WRITERS_SEQUENCE};
use crate::read::{Entry, FileKind, LoadedFile, Reader};
use crate::text;
use crate::trace::activity::Nanos;
use crate::trace::encode::overlay::OVERLAY_SEQUENCE;
use crate::trace::proto::clock_snapshot::Clock;
use crate::trace::proto::field::{trace, trace_packet};
use crate::trace::proto::remote_clock_sync::SyncedClocks;
use crate::trace::proto::{BuiltinClock, ClockSnapshot, RemoteClockSync, SystemInfo, TracePacket};
use crate::trace::sink::{Packets, Sink};

/// Copies the entries at `indexes` to `sink`, and returns how many machines they became.
/// `clock_corrections` is empty, or has the nanoseconds to add to each entry's times.
pub fn merge(
    entries: &[Entry],
    indexes: &[usize],
    clock_corrections: &[i64],
    reader: &mut Reader<'_>,
    progress: &ProgressBar,
    sink: &mut impl Sink,
) -> Result<usize> {
    let mut merger = Merger {
        sink,
        machine: 0,
        is_alone: indexes.len() == 1,
        first_clocks: None,
        frame: Vec::new(),
    };
    let mark =
        TracePacket { trusted_packet_sequence_id: Some(MERGE_SEQUENCE), ..Default::default() };
    merger.write_packet(&mark.encode_to_vec());
    for &index in indexes {
        let file = LoadedFile::load(entries, index, progress)?;
        let correction = clock_corrections.get(index).copied().unwrap_or(0);
        merger.copy(&file, correction, reader).with_context(|| text::file(file.entry.path()))?;
    }
    Ok(merger.machine as usize)
}

struct Merger<'a, S> {
    sink: &'a mut S,
    /// The id of the machine whose file is being copied.
    machine: u32,
    is_alone: bool,
    /// One moment in the merged trace's clock, and in the wall clock.
    first_clocks: Option<(Nanos, Nanos)>,
    frame: Vec<u8>,
}

impl<S: Sink> Merger<'_, S> {
    fn copy(
        &mut self,
        file: &LoadedFile<'_>,
        correction: i64,
        reader: &mut Reader<'_>,
    ) -> Result<()> {
        let FileKind::Perfetto { header, .. } = &file.entry.kind else {
            bail!("convert it to a trace first, to merge it with system traces");
        };
        let (own, wall) = header.clocks.context("it does not say what the wall clock was")?;
        // The clocks wait for the first packet, since the reader may skip the file as a copy.
        let mut clocks = Some((own, wall.wrapping_add_signed(correction)));
        let contents = reader.visit_packets(file, &mut |bytes, packet| {
            if let Some((own, wall)) = clocks.take() {
                self.write_clocks(own, wall);
            }
            // Older readers drop every machine's scheduling from before the latest service's start.
            let is_harmful = !self.is_alone && packet.payload.0 == trace_packet::SERVICE_EVENT;
            if !is_harmful && packet.sequence != OVERLAY_SEQUENCE {
                self.write_packet(bytes);
            }
        })?;
        let Some(contents) = contents else { return Ok(()) };
        ensure!(
            self.machine == 0 || !contents.header.has_machines,
            "it has several machines, and so must come first"
        );
        contents.encode_symbols(&contents.local_symbols, |framed| {
            Packets(framed).for_each(|packet| self.write_packet(packet));
        });
        if contents.header.host.is_none() {
            let machine_name =
                file.entry.path().file_stem().map(|name| name.to_string_lossy().into());
            self.write_own(TracePacket {
                system_info: Some(SystemInfo { machine_name }),
                ..TracePacket::default()
            });
        }
        self.machine += 1;
        Ok(())
    }

    /// Takes one moment in the current machine's own clock and in the wall clock.
    fn write_clocks(&mut self, own: Nanos, wall: Nanos) {
        let (first_own, first_wall) = *self.first_clocks.get_or_insert((own, wall));
        if self.machine > 0 {
            self.write_own(clock_sync(own, wall.wrapping_sub(first_wall).wrapping_add(first_own)));
            // A bare timestamp has to come before any clock snapshot. The encoder's
            // `write_bare_time` says why.
            let (timestamp, timestamp_clock_id) = (Some(own), Some(BuiltinClock::Boottime as u32));
            self.write_own(TracePacket { timestamp, timestamp_clock_id, ..TracePacket::default() });
        }
    }

    /// Writes a packet as the current machine's `traced` would have.
    fn write_own(&mut self, packet: TracePacket) {
        self.write_packet(
            &TracePacket { trusted_packet_sequence_id: Some(WRITERS_SEQUENCE), ..packet }
                .encode_to_vec(),
        );
    }

    fn write_packet(&mut self, packet: &[u8]) {
        let mut machine_field = Vec::new();
        if self.machine > 0 {
            prost::encoding::uint32::encode(
                trace_packet::MACHINE_ID,
                &self.machine,
                &mut machine_field,
            );
        }
        self.frame.clear();
        encode_key(trace::PACKET, WireType::LengthDelimited, &mut self.frame);
        encode_varint((packet.len() + machine_field.len()) as u64, &mut self.frame);
        self.frame.extend(packet.iter().chain(&machine_field));
        // The sink waits for room. If the file has failed, that is reported at the end.
        let _ = self.sink.write(&self.frame, 0);
    }
}

/// Perfetto wants the readings of a round trip, so the one pair of readings is given twice.
fn clock_sync(own: Nanos, on_host: Nanos) -> TracePacket {
    let snapshot = |time| {
        let clock_id = Some(BuiltinClock::Boottime as u32);
        let clocks = vec![Clock { clock_id, timestamp: Some(time), ..Clock::default() }];
        Some(ClockSnapshot { clocks, primary_trace_clock: None })
    };
    let synced = SyncedClocks { client_clocks: snapshot(own), host_clocks: snapshot(on_host) };
    let remote_clock_sync = Some(RemoteClockSync { synced_clocks: vec![synced; 2] });
    TracePacket { remote_clock_sync, ..TracePacket::default() }
}
