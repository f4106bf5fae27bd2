//! The tree of tracks: their uuids, their lanes, and which have been described.
//!
//! ```text
//! process ─┬─ thread ─┬─ a domain's ranges
//!          │          ├─ its samples
//!          │          └─ slices that overlap others of the thread
//!          ├─ GPU ─┬─ stream                  (in the track-event layout)
//!          │       ├─ ranges over the stream
//!          │       ├─ more streams, each with its ranges
//!          │       ├─ counters ── each counter  (in the track-event layout)
//!          │       └─ counters of memory
//!          ├─ counters
//!          ├─ named tracks
//!          └─ notes ── the vendor's overhead
//! ```

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::descriptor;
use super::facts::ProcessFacts;
use super::lanes::{Lanes, Nesting};
use super::rows::FIRST_STREAMS;
use super::sequence::{Sequence, Stamp};
use crate::trace::activity::memory::MemoryCounter;
use crate::trace::activity::{
    DeviceId, GpuCounter, Interval, Name, Nanos, Place, StreamId, ThreadId,
};
use crate::trace::correlate::RangeTrack;
use crate::trace::proto::field::{trace_packet, track_descriptor};

/// A uuid takes seven bytes on the wire. With a million tracks in each trace, two of them collide
/// in one trace of a thousand.
const UUID_BITS: u32 = 49;
const MAX_TRACKS: usize = 8192;

/// Identifies a track in the tree above. Each track has one lane or more, and each lane has a uuid.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Track {
    /// The root holds no events. It only asks that processes and threads be listed in our order.
    Root,
    Process,
    Place(Place),
    Device(DeviceId),
    Stream(DeviceId, StreamId),
    /// This group folds away the streams of a GPU that has many.
    MoreStreams(DeviceId),
    Ranges(RangeTrack),
    Counters,
    Counter(Name),
    GpuCounters(DeviceId),
    GpuCounter(DeviceId, GpuCounter),
    Memory(DeviceId, MemoryCounter),
}

impl Track {
    pub fn thread(thread: ThreadId) -> Self {
        Self::Place(Place::Thread(thread))
    }

    /// Returns the track for a row of ranges. The default domain's ranges share the thread's track
    /// with the calls inside them.
    pub fn ranges(track: &RangeTrack) -> Self {
        match *track {
            RangeTrack { thread, domain: None, lane: 0, over: None } => Self::thread(thread),
            _ => Self::Ranges(track.clone()),
        }
    }
}

/// The tracks that are in use, and which of their lanes have been described.
pub struct Tracks {
    salt: u64,
    states: HashTable<(Track, TrackState)>,
    /// The streams that are not folded away. No stream ever leaves this list, since a track cannot
    /// change its parent.
    first_streams: BTreeMap<DeviceId, Vec<StreamId>>,
    /// The time of the latest descriptor. It never goes back, so that a track's last name is the
    /// one that stands.
    descriptor_time: Nanos,
}

#[derive(Default)]
struct TrackState {
    lanes: Lanes,
    /// The uuid of each lane that was described since the last fresh start, and 0 for the other
    /// lanes.
    uuids: Vec<u64>,
    last_range_time: Nanos,
}

impl Tracks {
    pub fn new(salt: u64) -> Self {
        Self { salt, states: HashTable::new(), first_streams: BTreeMap::new(), descriptor_time: 0 }
    }

    /// Returns the uuid of a lane. It is a hash and not a count, so a forgotten track gets the same
    /// one again.
    pub fn uuid(&self, track: &Track, lane: u32) -> u64 {
        if *track == Track::Root {
            return 0;
        }
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.salt, track, lane));
        (hash >> (u64::BITS - UUID_BITS)).max(1)
    }

    pub fn forget_descriptors(&mut self) {
        for (_, state) in &mut self.states {
            state.uuids.clear();
        }
    }

    /// Has `track` described again when it is next used.
    pub fn rename(&mut self, track: &Track) {
        let hash = FxBuildHasher.hash_one(track);
        if let Some((_, state)) = self.states.find_mut(hash, |(known, _)| known == track) {
            state.uuids.clear();
        }
    }

    /// Returns the uuid of a lane of `track` that can hold a slice over `time`.
    #[inline]
    pub fn place(
        &mut self,
        track: &Track,
        time: Interval,
        nesting: Nesting,
        facts: &ProcessFacts,
        sequence: &mut Sequence,
    ) -> u64 {
        let state = self.state(track);
        let lane = state.lanes.place(time, nesting);
        match state.uuids.get(lane as usize) {
            Some(&uuid) if uuid != 0 => uuid,
            _ => self.described(track, lane, time.start, facts, sequence),
        }
    }

    /// Returns `time`, or that of the track's last range event if it is later. This keeps the
    /// beginnings and ends of ranges in order, although the work under them may overlap.
    pub fn range_time(&mut self, track: &Track, time: Nanos) -> Nanos {
        let last = &mut self.state(track).last_range_time;
        *last = time.max(*last);
        *last
    }

    /// Returns the uuid of a lane that is used at `time`. If need be, it first writes the lane's
    /// descriptor and those of its ancestors.
    pub fn described(
        &mut self,
        track: &Track,
        lane: u32,
        time: Nanos,
        facts: &ProcessFacts,
        sequence: &mut Sequence,
    ) -> u64 {
        let index = lane as usize;
        if let Some(&uuid) = self.state(track).uuids.get(index).filter(|&&uuid| uuid != 0) {
            return uuid;
        }
        let uuid = self.uuid(track, lane);
        let parent = self
            .parent(track, lane)
            .map(|parent| self.described(&parent, 0, time, facts, sequence));
        // A descriptor needs a time. Perfetto dates a packet that has none by those that it has
        // read so far. If that is before ftrace saw the process or thread start, Perfetto takes the
        // one that starts for a second process or thread.
        self.descriptor_time = self.descriptor_time.max(time);
        sequence.packet(Stamp::Absolute(self.descriptor_time), |packet, _| {
            packet.nested(trace_packet::TRACK_DESCRIPTOR, |fields| {
                fields.varint(track_descriptor::UUID, uuid);
                if let Some(parent) = parent {
                    fields.varint(track_descriptor::PARENT_UUID, parent);
                }
                descriptor::write(fields, track, lane, facts);
            });
        });
        let uuids = &mut self.state(track).uuids;
        uuids.resize(uuids.len().max(index + 1), 0);
        uuids[index] = uuid;
        uuid
    }

    fn parent(&mut self, track: &Track, lane: u32) -> Option<Track> {
        Some(match *track {
            Track::Root | Track::Place(Place::SharedNotes) => return None,
            Track::Process => Track::Root,
            Track::Place(Place::Thread(thread)) if lane > 0 => Track::thread(thread),
            Track::Ranges(RangeTrack { thread, over: None, .. })
            | Track::Place(Place::Samples(thread)) => Track::thread(thread),
            Track::Stream(device, stream)
            | Track::Place(Place::Stream(device, stream, _))
            | Track::Ranges(RangeTrack { over: Some((device, stream)), .. }) => {
                self.group_of(device, stream)
            }
            Track::Place(Place::Device(device, _))
            | Track::MoreStreams(device)
            | Track::GpuCounters(device)
            | Track::Memory(device, _) => Track::Device(device),
            Track::GpuCounter(device, _) => Track::GpuCounters(device),
            Track::Counter(_) => Track::Counters,
            Track::Place(Place::Overhead(_)) => Track::Place(Place::Notes),
            Track::Place(Place::Thread(_) | Place::Process(_) | Place::Notes)
            | Track::Device(_)
            | Track::Counters => Track::Process,
        })
    }

    fn group_of(&mut self, device: DeviceId, stream: StreamId) -> Track {
        let first = self.first_streams.entry(device).or_default();
        if first.len() < FIRST_STREAMS && !first.contains(&stream) {
            first.push(stream);
        }
        if first.contains(&stream) { Track::Device(device) } else { Track::MoreStreams(device) }
    }

    /// Returns the state of `track`. Finding a known one takes one lookup and clones nothing.
    #[inline]
    fn state(&mut self, track: &Track) -> &mut TrackState {
        let hash = FxBuildHasher.hash_one(track);
        if self.states.len() >= MAX_TRACKS
            && self.states.find(hash, |(known, _)| known == track).is_none()
        {
            self.states.clear();
        }
        let entry = self.states.entry(
            hash,
            |(known, _)| known == track,
            |(known, _)| FxBuildHasher.hash_one(known),
        );
        &mut entry.or_insert_with(|| (track.clone(), TrackState::default())).into_mut().1
    }
}
