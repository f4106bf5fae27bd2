//! What all the recordings of one file share, and the packets that belong to none of them.

use rustc_hash::FxHashMap;

use super::contents::Contents;
use super::limits::{MemoryBudget, cost, decode_descriptor, name_cut_to};
use super::modules::read_symbols;
use super::packet::Packet;
use super::wire::{Decoded, pick};
use crate::trace::activity::{
    Arg, Args, Interval, Nanos, Numbers, Place, Process, category, notes,
};
use crate::trace::correlate::{Item, RecordingId, Recordings};
use crate::trace::encode::limits::MAX_NAME_BYTES;
use crate::trace::encode::overlay::OVERLAY_SEQUENCE;
use crate::trace::proto::field::{system_info, trace_packet, track_event};
use crate::trace::proto::{BuiltinClock, ClockSnapshot, RemoteClockSync, TrackEvent};

/// No time is later than this, since Perfetto's times are signed.
const LATEST: Nanos = i64::MAX as Nanos;
/// The packets of `traced` itself are on this sequence, and so is the last note of a file of ours.
pub const WRITERS_SEQUENCE: u32 = 1;

/// Which clock a file's records are put on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Records keep the times that Perfetto shows for this file.
    AsRecorded,
    /// Records go on the wall clock, and processes and GPUs are labelled with their host.
    AmongOthers {
        /// This many nanoseconds are added to every time.
        correction: i64,
    },
}

/// The state of one file that is being read: its consumer, its clocks and its machines.
pub struct FileDecoder<'a> {
    pub out: &'a mut dyn Recordings,
    pub numbers: &'a mut Numbers,
    pub contents: Contents,
    pub budget: MemoryBudget,
    /// The recording that takes the notes for which no process is listed.
    pub shared: Option<RecordingId>,
    placement: Placement,
    /// What is added to a time on the file's clock to give a record's time.
    shift: u64,
    /// The id and the state of the machine that the current packet came from.
    machine: (u32, MachineState),
    other_machines: FxHashMap<u32, MachineState>,
}

/// One of the machines that a trace has packets from.
#[derive(Default)]
struct MachineState {
    name: Option<String>,
    /// What is added to a time on the machine's clock to put it on the file's.
    shift: u64,
}

impl<'a> FileDecoder<'a> {
    pub fn new(
        placement: Placement,
        numbers: &'a mut Numbers,
        out: &'a mut dyn Recordings,
    ) -> Self {
        Self {
            out,
            numbers,
            contents: Contents::default(),
            budget: MemoryBudget::default(),
            shared: None,
            placement,
            shift: 0,
            machine: (0, MachineState::default()),
            other_machines: FxHashMap::default(),
        }
    }

    /// Makes the machine with this id the current one. Each has its own clock, pids and GPUs.
    #[inline]
    pub fn turn_to(&mut self, id: u32) -> Decoded {
        if id != self.machine.0 {
            let known = self.other_machines.remove(&id);
            if known.is_none() {
                self.budget.charge(cost::MACHINE)?;
            }
            let next = (id, known.unwrap_or_default());
            let (earlier, machine) = std::mem::replace(&mut self.machine, next);
            self.other_machines.insert(earlier, machine);
            self.numbers.turn_to_machine(id);
            self.contents.header.has_machines = true;
        }
        Ok(())
    }

    /// Returns the current machine's name, if the file is placed among others.
    pub fn host(&self) -> Option<String> {
        match self.placement {
            Placement::AsRecorded => None,
            Placement::AmongOthers { .. } => self.machine.1.name.clone(),
        }
    }

    /// Converts a timestamp of the current machine to the time that a record gets.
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
    pub fn read(&mut self, packet: &Packet<'_>) -> Decoded {
        if packet.sequence == OVERLAY_SEQUENCE {
            self.contents.header.has_overlay = true;
            return Ok(());
        }
        let is_the_writers = packet.sequence <= WRITERS_SEQUENCE;
        self.contents.header.has_other_data |= !is_the_writers;
        match packet.payload {
            (trace_packet::TRACK_EVENT, event) if is_the_writers => {
                self.read_last_note(event, packet.timestamp.unwrap_or(0))?;
            }
            (trace_packet::REMOTE_CLOCK_SYNC, sync) => {
                self.machine.1.shift = shift_to_host(&decode_descriptor(sync)?).unwrap_or(0);
            }
            _ if !is_the_writers => {}
            (trace_packet::MODULE_SYMBOLS | trace_packet::GPUFETTO_MODULE_SYMBOLS, symbols) => {
                read_symbols(symbols, &mut self.contents.symbols, &mut self.budget)?;
            }
            // Files that were joined with `cat` have a header each, and each header counts.
            // `traced` repeats its snapshot, and only its first counts.
            (trace_packet::CLOCK_SNAPSHOT, snapshot)
                if packet.machine == 0
                    && (packet.sequence == 0 || self.contents.header.clocks.is_none()) =>
            {
                self.read_clocks(&decode_descriptor(snapshot)?);
            }
            (trace_packet::GPUFETTO_EXCERPT, excerpt) => {
                self.contents.header.excerpt = Some(decode_descriptor(excerpt)?);
            }
            (trace_packet::SYSTEM_INFO, info) => {
                let [name] = pick(info, [system_info::MACHINE_NAME])?;
                if name.is_present() {
                    let name = name_cut_to(name.bytes, MAX_NAME_BYTES);
                    self.budget.charge(name.len())?;
                    self.machine.1.name = Some(name.to_string());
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

    /// Reads the note with which `record` ends a file that lost records, and skips any other event.
    fn read_last_note(&mut self, event: &[u8], stamp: Nanos) -> Decoded {
        let name = notes::LOST_IN_ALL;
        // The note holds a few counts, so a larger event need not even be searched for its name.
        const MAX_NOTE_BYTES: usize = 4 << 10;
        if event.len() > MAX_NOTE_BYTES
            || pick(event, [track_event::NAME])?[0].bytes != name.as_bytes()
        {
            return Ok(());
        }
        let event: TrackEvent = decode_descriptor(event)?;
        self.budget.charge(cost::NOTE + event.debug_annotations.len() * cost::ARG)?;
        let counts =
            event.debug_annotations.iter().map(|arg| Arg::new(arg.name(), arg.uint_value()));
        let args = &Args::from(Vec::from_iter(counts));
        self.contents.read_note(name, &args.own, &mut None);
        let (recording, time) = (self.shared_recording(), self.time(stamp));
        let (place, category) = (&Place::SharedNotes, Some(category::NOTE));
        self.out.emit(recording, Item::Mark { place, time, name, category, args });
        Ok(())
    }
}

fn time_in(snapshot: &ClockSnapshot, id: BuiltinClock) -> Option<Nanos> {
    snapshot.clocks.iter().find(|clock| clock.clock_id() == id as u32)?.timestamp
}

/// Returns what to add to a client's clock to give the host's. The two machines read their clocks
/// in turn: client, host, client, host. So a time of the host's lies midway between two of the
/// client's.
fn shift_to_host(sync: &RemoteClockSync) -> Option<u64> {
    let time = |clocks: &Option<ClockSnapshot>| time_in(clocks.as_ref()?, BuiltinClock::Boottime);
    let [first, second] = sync.synced_clocks.first_chunk()?;
    let client = time(&first.client_clocks)?.midpoint(time(&second.client_clocks)?);
    Some(time(&first.host_clocks)?.wrapping_sub(client))
}
