//! What all the recordings of one file share, and the packets that belong to none of them.

use prost::Message;

use super::Placement;
use super::contents::Contents;
use super::packet::Packet;
use super::system::System;
use super::wire::{Decoded, pick};
use crate::activity::{Arg, Args, Interval, Nanos, Numbers, Place, Process, category, notes};
use crate::correlate::{Item, RecordingId, Recordings};
use crate::proto::field::{system_info, trace_packet};
use crate::proto::{BuiltinClock, ClockSnapshot, TrackEvent};

/// Perfetto's times are signed.
const LATEST: Nanos = i64::MAX as Nanos;
/// The sequence of a file's last note, and that of `traced`'s own packets.
const WRITERS_SEQUENCE: u32 = 1;

pub struct File<'a> {
    pub out: &'a mut dyn Recordings,
    pub numbers: &'a mut Numbers,
    pub contents: Contents,
    /// Set only if the file is placed among others.
    pub host: Option<String>,
    /// For notes that no process is listed for.
    pub shared: Option<RecordingId>,
    placement: Placement,
    /// From the file's clock to the one that records get.
    shift: Option<u64>,
}

impl<'a> File<'a> {
    pub fn new(
        placement: Placement,
        numbers: &'a mut Numbers,
        out: &'a mut dyn Recordings,
    ) -> Self {
        let contents = Contents::default();
        Self { out, numbers, contents, host: None, shared: None, placement, shift: None }
    }

    #[inline]
    pub fn time(&self, stamp: Nanos) -> Nanos {
        stamp.wrapping_add(self.shift.unwrap_or(0)).min(LATEST)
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
        self.contents.has_other_data |= !is_the_writers;
        match packet.payload {
            (trace_packet::FTRACE_EVENTS, bundle) => system.read_ftrace(bundle, self)?,
            (trace_packet::PROCESS_TREE, tree) => system.read_process_tree(tree, self)?,
            (trace_packet::TRACK_EVENT, event) if is_the_writers => {
                self.read_last_note(TrackEvent::decode(event)?, packet.timestamp.unwrap_or(0));
            }
            _ if !is_the_writers || self.placement == Placement::AsRecorded => {}
            // Files that were joined with `cat` have a header each. `traced` repeats its snapshot.
            (trace_packet::CLOCK_SNAPSHOT, snapshot)
                if packet.sequence == 0 || self.shift.is_none() =>
            {
                self.shift = wall_clock_offset(&ClockSnapshot::decode(snapshot)?);
            }
            (trace_packet::SYSTEM_INFO, info) => {
                let [name] = pick(info, [system_info::MACHINE_NAME])?;
                self.host = name.is_present().then(|| String::from_utf8_lossy(name.bytes).into());
            }
            _ => {}
        }
        Ok(())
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
        self.out.draw(recording, Item::Mark { place, time, name, category, args });
    }
}

fn wall_clock_offset(snapshot: &ClockSnapshot) -> Option<u64> {
    let time = |id: BuiltinClock| {
        snapshot.clocks.iter().find(|clock| clock.clock_id() == id as u32)?.timestamp
    };
    Some(time(BuiltinClock::Realtime)?.wrapping_sub(time(BuiltinClock::Boottime)?))
}
