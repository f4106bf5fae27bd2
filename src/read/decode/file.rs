//! What all the recordings of one file share, and the packets that belong to none of them.

use prost::Message;
use rustc_hash::FxHashMap;

use super::Placement;
use super::contents::Contents;
use super::packet::Packet;
use super::system::System;
use super::wire::{Decoded, pick};
use crate::trace::activity::{
    Arg, Args, Interval, Nanos, Numbers, Place, Process, category, notes,
};
use crate::trace::correlate::{Item, RecordingId, Recordings};
use crate::trace::proto::field::{system_info, trace_packet};
use crate::trace::proto::{BuiltinClock, ClockSnapshot, RemoteClockSync, TrackEvent};

/// Perfetto's times are signed.
const LATEST: Nanos = i64::MAX as Nanos;
/// The sequence of a file's last note, and that of `traced`'s own packets.
pub const WRITERS_SEQUENCE: u32 = 1;

pub struct File<'a> {
    pub out: &'a mut dyn Recordings,
    pub numbers: &'a mut Numbers,
    pub contents: Contents,
    /// For notes that no process is listed for.
    pub shared: Option<RecordingId>,
    placement: Placement,
    /// From the file's clock to the one that records get.
    shift: u64,
    /// That of the current packet, with its id.
    machine: (u32, Machine),
    other_machines: FxHashMap<u32, Machine>,
}

#[derive(Default)]
struct Machine {
    name: Option<String>,
    /// From its clock to the file's.
    shift: u64,
}

impl<'a> File<'a> {
    pub fn new(
        placement: Placement,
        numbers: &'a mut Numbers,
        out: &'a mut dyn Recordings,
    ) -> Self {
        let (contents, shared, machine, other_machines) = Default::default();
        Self { out, numbers, contents, shared, placement, shift: 0, machine, other_machines }
    }

    /// Each machine has its own clock, pids and GPUs.
    #[inline]
    pub fn turn_to(&mut self, id: u32) {
        if id != self.machine.0 {
            let next = (id, self.other_machines.remove(&id).unwrap_or_default());
            let (earlier, machine) = std::mem::replace(&mut self.machine, next);
            self.other_machines.insert(earlier, machine);
            self.numbers.turn_to_machine(id);
            self.contents.header.has_machines = true;
        }
    }

    /// The current machine's name, if the file is placed among others.
    pub fn host(&self) -> Option<String> {
        self.machine.1.name.clone().filter(|_| self.placement != Placement::AsRecorded)
    }

    #[inline]
    pub fn time(&self, stamp: Nanos) -> Nanos {
        stamp.wrapping_add(self.machine.1.shift).wrapping_add(self.shift).min(LATEST)
    }

    #[inline]
    pub fn lasting(start: Nanos, duration: Nanos) -> Interval {
        Interval::new(start, start.saturating_add(duration).min(LATEST))
    }

    pub fn shared_recording(&mut self) -> RecordingId {
        *self.shared.get_or_insert_with(|| self.out.open(Process::default()))
    }

    /// Reads a packet that is on no sequence of ours.
    pub fn read(&mut self, packet: &Packet<'_>, system: &mut System) -> Decoded {
        let is_the_writers = packet.sequence <= WRITERS_SEQUENCE;
        self.contents.header.has_other_data |= !is_the_writers;
        match packet.payload {
            (trace_packet::FTRACE_EVENTS, bundle) => system.read_ftrace(bundle, self)?,
            (trace_packet::PROCESS_TREE, tree) => system.read_process_tree(tree, self)?,
            (trace_packet::TRACK_EVENT, event) if is_the_writers => {
                self.read_last_note(TrackEvent::decode(event)?, packet.timestamp.unwrap_or(0));
            }
            (trace_packet::REMOTE_CLOCK_SYNC, sync) => {
                self.machine.1.shift = shift_to_host(&RemoteClockSync::decode(sync)?).unwrap_or(0);
            }
            _ if !is_the_writers => {}
            // Files that were joined with `cat` have a header each. `traced` repeats its snapshot.
            (trace_packet::CLOCK_SNAPSHOT, snapshot)
                if packet.machine == 0
                    && (packet.sequence == 0 || self.contents.header.clocks.is_none()) =>
            {
                self.read_clocks(&ClockSnapshot::decode(snapshot)?);
            }
            (trace_packet::SYSTEM_INFO, info) => {
                let [name] = pick(info, [system_info::MACHINE_NAME])?;
                if name.is_present() {
                    self.machine.1.name = Some(String::from_utf8_lossy(name.bytes).into());
                }
                if packet.machine == 0 {
                    self.contents.header.host = self.machine.1.name.clone();
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_clocks(&mut self, snapshot: &ClockSnapshot) {
        let clocks = time_in(snapshot, BuiltinClock::Boottime)
            .zip(time_in(snapshot, BuiltinClock::Realtime));
        self.contents.header.clocks = clocks;
        if let (Placement::AmongOthers { correction }, Some((own, wall))) = (self.placement, clocks)
        {
            self.shift = wall.wrapping_sub(own).wrapping_add_signed(correction);
        }
    }

    fn read_last_note(&mut self, event: TrackEvent, stamp: Nanos) {
        let name = notes::LOST_IN_ALL;
        if event.name() != name {
            return;
        }
        let counts =
            event.debug_annotations.iter().map(|arg| Arg::new(arg.name(), arg.uint_value()));
        let args = &Args::from(Vec::from_iter(counts));
        self.contents.read_note(name, &args.own, &mut None);
        let (recording, time) = (self.shared_recording(), self.time(stamp));
        let (place, category) = (&Place::SharedNotes, Some(category::NOTE));
        self.out.emit(recording, Item::Mark { place, time, name, category, args });
    }
}

fn time_in(snapshot: &ClockSnapshot, id: BuiltinClock) -> Option<Nanos> {
    snapshot.clocks.iter().find(|clock| clock.clock_id() == id as u32)?.timestamp
}

/// The two machines read their clocks in turn: client, host, client, host. So a host's reading
/// lies midway between two of the client's.
fn shift_to_host(sync: &RemoteClockSync) -> Option<u64> {
    let time = |clocks: &Option<ClockSnapshot>| time_in(clocks.as_ref()?, BuiltinClock::Boottime);
    let [first, second] = sync.synced_clocks.first_chunk()?;
    let client = time(&first.client_clocks)?.midpoint(time(&second.client_clocks)?);
    Some(time(&first.host_clocks)?.wrapping_sub(client))
}
