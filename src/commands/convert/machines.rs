//! Merges system traces. Their packets are copied, and each file becomes a machine.
//!
//! The first is the trace's own machine and gives it its clock. Each other one gets an id, and the
//! packet with which `traced_relay` would have said how its clock stands to that.

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::overview::{Overview, Overviewed};
use crate::read;
use crate::read::decode::{self, Packet, WRITERS_SEQUENCE};
use crate::text;
use crate::trace::activity::Nanos;
use crate::trace::proto::clock_snapshot::Clock;
use crate::trace::proto::field::{trace, trace_packet};
use crate::trace::proto::remote_clock_sync::SyncedClocks;
use crate::trace::proto::{BuiltinClock, ClockSnapshot, RemoteClockSync, SystemInfo, TracePacket};
use crate::trace::sink::Sink;

pub fn merge(files: &[&Overviewed], overview: &Overview, sink: &mut impl Sink) -> Result<()> {
    let mut first_clocks = None;
    for (id, file) in (0..).zip(files) {
        let mut machine = Machine { id, is_alone: files.len() == 1, sink, frame: Vec::new() };
        let copied = machine.copy(file, overview.correction(file), &mut first_clocks);
        copied.with_context(|| text::file(&file.path))?;
    }
    Ok(())
}

struct Machine<'a, S> {
    id: u32,
    is_alone: bool,
    sink: &'a mut S,
    frame: Vec<u8>,
}

impl<S: Sink> Machine<'_, S> {
    /// `first_clocks` is one moment in the merged trace's clock and in the wall clock.
    fn copy(
        &mut self,
        file: &Overviewed,
        correction: i64,
        first_clocks: &mut Option<(Nanos, Nanos)>,
    ) -> Result<()> {
        let header =
            file.header().context("convert it to a trace first, to merge it with system traces")?;
        ensure!(
            self.id == 0 || !header.has_machines,
            "it has several machines, and so must come first"
        );
        let (own, wall) = header.clocks.context("it does not say what the wall clock was")?;
        let wall = wall.wrapping_add_signed(correction);
        let (first_own, first_wall) = *first_clocks.get_or_insert((own, wall));
        if self.id > 0 {
            let on_first = wall.wrapping_sub(first_wall).wrapping_add(first_own);
            self.write(&clock_sync(own, on_first).encode_to_vec());
            // Until Perfetto has converted one of a machine's times, any snapshot from there makes
            // that machine's clock the whole trace's.
            let (timestamp, timestamp_clock_id) = (Some(own), Some(BuiltinClock::Boottime as u32));
            self.write(
                &TracePacket { timestamp, timestamp_clock_id, ..on_services_sequence() }
                    .encode_to_vec(),
            );
        }
        let mut packets = read::open_trace(&file.path)?.context("it changed while it was read")?;
        decode::for_each_packet(&mut packets, |packet| {
            // Older readers drop every machine's scheduling from before the latest start.
            if self.is_alone || Packet::parse(packet)?.payload.0 != trace_packet::SERVICE_EVENT {
                self.write(packet);
            }
            Ok(())
        })?;
        if header.host.is_none() {
            let machine_name = file.path.file_stem().map(|name| name.to_string_lossy().into());
            let system_info = Some(SystemInfo { machine_name });
            self.write(&TracePacket { system_info, ..on_services_sequence() }.encode_to_vec());
        }
        Ok(())
    }

    fn write(&mut self, packet: &[u8]) {
        let mut id = Vec::new();
        if self.id > 0 {
            prost::encoding::uint32::encode(trace_packet::MACHINE_ID, &self.id, &mut id);
        }
        self.frame.clear();
        encode_key(trace::PACKET, WireType::LengthDelimited, &mut self.frame);
        encode_varint((packet.len() + id.len()) as u64, &mut self.frame);
        self.frame.extend(packet.iter().chain(&id));
        // The sink waits for room. If the file has failed, that is reported at the end.
        let _ = self.sink.write(&self.frame, 0);
    }
}

/// Perfetto wants a round trip, so the one pair of readings comes twice.
fn clock_sync(own: Nanos, on_host: Nanos) -> TracePacket {
    let snapshot = |time| {
        let clock_id = Some(BuiltinClock::Boottime as u32);
        let clocks = vec![Clock { clock_id, timestamp: Some(time), ..Clock::default() }];
        Some(ClockSnapshot { clocks, primary_trace_clock: None })
    };
    let synced = SyncedClocks { client_clocks: snapshot(own), host_clocks: snapshot(on_host) };
    let remote_clock_sync = Some(RemoteClockSync { synced_clocks: vec![synced; 2] });
    TracePacket { remote_clock_sync, ..on_services_sequence() }
}

fn on_services_sequence() -> TracePacket {
    TracePacket { trusted_packet_sequence_id: Some(WRITERS_SEQUENCE), ..TracePacket::default() }
}
