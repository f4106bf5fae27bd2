//! One packet sequence: its clocks, its interned data, and when both start over.

use super::intern::Interner;
use super::wire::FieldWriter;
use crate::trace::activity::Nanos;
use crate::trace::proto::BuiltinClock;
use crate::trace::proto::field::{
    clock, clock_snapshot, stack_sample_counter_descriptor, stack_sample_defaults, trace,
    trace_packet, trace_packet_defaults, track_event_defaults,
};
use crate::trace::proto::stack_sample::Unit;
use crate::trace::proto::trace_packet::SequenceFlags;
use crate::trace::sink::{Medium, Sink};

/// Each of the two timelines mostly moves forward, so each gets an incremental
/// clock of its own, and a timestamp takes two or three bytes.
pub const HOST_CLOCK: u32 = 64;
pub const GPU_CLOCK: u32 = 65;
/// The UI puts the stack samples of one source in one flame graph.
pub const SAMPLE_SOURCE: &str = "host";
const BOOTTIME: u32 = BuiltinClock::Boottime as u32;

/// The state starts over rather than grow beyond this.
const MAX_FOOTPRINT: usize = 6 << 20;
/// A ring buffer that wraps loses everything up to the next fresh start. So a fresh start comes
/// after this many bytes, or later if repeating the state would take much of the buffer itself.
const MIN_BYTES_BETWEEN_STARTS: usize = 128 << 10;
const BYTES_PER_BYTE_OF_STATE: usize = 4;

/// A packet's time, and the clock that it is written on.
#[derive(Clone, Copy)]
pub enum Stamp {
    None,
    Host(Nanos),
    Gpu(Nanos),
    /// This time advances neither clock. It is for a time that later packets are expected to
    /// precede.
    Absolute(Nanos),
}

/// Whether readers can rely on the sequence's interned data and clocks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IncrementalState {
    Unused,
    Valid,
    Stale,
    /// The state is stale, and readers have to be told that something is missing.
    AfterLoss,
}

/// Builds the packets of one sequence, and hands them to a sink in groups.
pub struct Sequence {
    pub interner: Interner,
    /// The sequence's id, which is written only to files. `traced` stamps its own, and discards
    /// packets that have one.
    id: Option<u32>,
    medium: Medium,
    state: IncrementalState,
    host_time: Nanos,
    gpu_time: Nanos,
    /// Where the clocks last started. Perfetto rejects a clock that goes back.
    snapshot_time: Nanos,
    bytes_since_start: usize,
    /// Packets that go to the sink together or not at all.
    group: Vec<u8>,
}

impl Sequence {
    pub fn new(medium: Medium, random: u64) -> Self {
        // The id takes four bytes on the wire, and lies far above the ids that `traced` hands out.
        let id = (random % (1 << 27)) as u32 | 1 << 27;
        Self {
            interner: Interner::default(),
            id: if medium == Medium::File { Some(id) } else { None },
            medium,
            state: IncrementalState::Unused,
            host_time: 0,
            gpu_time: 0,
            snapshot_time: 0,
            bytes_since_start: 0,
            group: Vec::new(),
        }
    }

    /// Returns the latest time that was written on the host's clock.
    pub fn host_time(&self) -> Nanos {
        self.host_time
    }

    pub fn invalidate(&mut self) {
        if self.state == IncrementalState::Valid {
            self.state = IncrementalState::Stale;
        }
    }

    pub fn note_loss(&mut self) {
        if self.state != IncrementalState::Unused {
            self.state = IncrementalState::AfterLoss;
        }
    }

    #[inline]
    pub fn needs_fresh_start(&self) -> bool {
        let footprint = self.interner.footprint();
        let period = MIN_BYTES_BETWEEN_STARTS.max(footprint * BYTES_PER_BYTE_OF_STATE);
        self.state != IncrementalState::Valid
            || footprint > MAX_FOOTPRINT
            || (self.medium == Medium::Ring && self.bytes_since_start > period)
    }

    /// Forgets all that was interned, and writes the packet that tells readers so.
    pub fn start_afresh(&mut self, time: Nanos, default_track: u64) {
        self.interner.clear();
        self.snapshot_time = self.snapshot_time.max(time);
        (self.host_time, self.gpu_time) = (self.snapshot_time, self.snapshot_time);
        self.bytes_since_start = 0;
        let mut is_first = self.state == IncrementalState::Unused;
        if self.medium == Medium::Ring {
            self.write_bare_time(std::mem::take(&mut is_first));
        }
        FieldWriter(&mut self.group).nested(trace::PACKET, |packet| {
            if let Some(id) = self.id {
                packet.varint(trace_packet::TRUSTED_PACKET_SEQUENCE_ID, id.into());
            }
            let cleared = SequenceFlags::SeqIncrementalStateCleared;
            packet.varint(trace_packet::SEQUENCE_FLAGS, cleared as u64);
            if is_first {
                packet.varint(trace_packet::FIRST_PACKET_ON_SEQUENCE, 1);
            } else if self.state == IncrementalState::AfterLoss {
                packet.varint(trace_packet::PREVIOUS_PACKET_DROPPED, 1);
            }
            write_clocks(packet, self.snapshot_time);
            write_defaults(packet, default_track);
        });
        self.state = IncrementalState::Valid;
    }

    /// Writes a packet that holds only a timestamp, which has to precede a machine's first clock
    /// snapshot. Until Perfetto has converted one of a machine's times, a snapshot from there makes
    /// that machine's clock the whole trace's. In a trace of several machines, whether from
    /// `traced_relay` or merged by `convert`, that would undo the sync between their clocks.
    fn write_bare_time(&mut self, is_first: bool) {
        FieldWriter(&mut self.group).nested(trace::PACKET, |packet| {
            if is_first {
                packet.varint(trace_packet::FIRST_PACKET_ON_SEQUENCE, 1);
            }
            packet.varint(trace_packet::TIMESTAMP_CLOCK_ID, BOOTTIME.into());
            packet.varint(trace_packet::TIMESTAMP, self.snapshot_time);
        });
    }

    /// Adds a packet, with whatever `body` interns, to the current group.
    #[inline]
    pub fn packet(&mut self, stamp: Stamp, body: impl FnOnce(&mut FieldWriter<'_>, &mut Interner)) {
        let timestamp = match stamp {
            Stamp::None => None,
            Stamp::Host(time) => Some(advance(&mut self.host_time, HOST_CLOCK, time)),
            Stamp::Gpu(time) => Some(advance(&mut self.gpu_time, GPU_CLOCK, time)),
            Stamp::Absolute(time) => Some((BOOTTIME, time)),
        };
        FieldWriter(&mut self.group).nested(trace::PACKET, |packet| {
            // What changes from packet to packet comes last, which compresses best.
            if let Some(id) = self.id {
                packet.varint(trace_packet::TRUSTED_PACKET_SEQUENCE_ID, id.into());
            } else {
                let needs_state = SequenceFlags::SeqNeedsIncrementalState;
                packet.varint(trace_packet::SEQUENCE_FLAGS, needs_state as u64);
            }
            if let Some((clock, _)) = timestamp.filter(|&(clock, _)| clock != HOST_CLOCK) {
                packet.varint(trace_packet::TIMESTAMP_CLOCK_ID, clock.into());
            }
            body(packet, &mut self.interner);
            self.interner.write_pending(packet, trace_packet::INTERNED_DATA);
            if let Some((_, time)) = timestamp {
                packet.varint(trace_packet::TIMESTAMP, time);
            }
        });
    }

    /// Hands the group to `sink`. Returns whether it was taken.
    #[inline]
    pub fn commit(&mut self, sink: &mut impl Sink, records: u64) -> bool {
        let taken = sink.write(&self.group, records).is_ok();
        self.bytes_since_start += self.group.len();
        self.group.clear();
        if !taken {
            self.note_loss();
        }
        taken
    }
}

fn write_clocks(packet: &mut FieldWriter<'_>, time: Nanos) {
    packet.nested(trace_packet::CLOCK_SNAPSHOT, |snapshot| {
        for id in [BOOTTIME, HOST_CLOCK, GPU_CLOCK] {
            snapshot.nested(clock_snapshot::CLOCKS, |fields| {
                fields.varint(clock::CLOCK_ID, id.into());
                fields.varint(clock::TIMESTAMP, time);
                if id != BOOTTIME {
                    fields.varint(clock::IS_INCREMENTAL, 1);
                }
            });
        }
    });
}

fn write_defaults(packet: &mut FieldWriter<'_>, track: u64) {
    packet.nested(trace_packet::TRACE_PACKET_DEFAULTS, |defaults| {
        defaults.varint(trace_packet_defaults::TIMESTAMP_CLOCK_ID, HOST_CLOCK.into());
        defaults.nested(trace_packet_defaults::TRACK_EVENT_DEFAULTS, |fields| {
            fields.varint(track_event_defaults::TRACK_UUID, track);
        });
        defaults.nested(trace_packet_defaults::STACK_SAMPLE_DEFAULTS, |fields| {
            fields.text(stack_sample_defaults::SOURCE, SAMPLE_SOURCE);
            fields.nested(stack_sample_defaults::PRIMARY_DESCRIPTOR, |weight| {
                weight.text(stack_sample_counter_descriptor::NAME, "wall time");
                weight.varint(stack_sample_counter_descriptor::UNIT, Unit::Nanoseconds as u64);
            });
        });
    });
}

/// Returns the clock and the value with which to stamp `time`, and advances the incremental clock.
/// A time in the past leaves that clock where it is, and is stamped as an absolute time.
#[inline]
fn advance(current: &mut Nanos, clock: u32, time: Nanos) -> (u32, Nanos) {
    match time.checked_sub(*current) {
        Some(delta) => {
            *current = time;
            (clock, delta)
        }
        None => (BOOTTIME, time),
    }
}
