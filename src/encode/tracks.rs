//! The tree of tracks: their uuids, names and descriptors.
//!
//! ```text
//! process ─┬─ thread ─┬─ a domain's ranges
//!          │          └─ slices that overlap others of the thread
//!          ├─ GPU ─┬─ stream                  (in the track-event layout)
//!          │       ├─ ranges over a stream
//!          │       └─ memory
//!          └─ named tracks and counters
//! ```

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;

use super::lanes::{Lanes, Nesting};
use super::sequence::Sequence;
use super::subject::Subject;
use crate::activity::{DeviceId, Interval, Name, Nanos, Place, StreamId, ThreadId};
use crate::correlate::RangeTrack;
use crate::proto::counter_descriptor::Unit;
use crate::proto::track_descriptor::SiblingMergeBehavior;
use crate::proto::{
    CounterDescriptor, ProcessDescriptor, ThreadDescriptor, TracePacket, TrackDescriptor,
};

/// Seven bytes on the wire. A million tracks in one trace collide once in a thousand traces.
const UUID_BITS: u32 = 49;
const MAX_TRACKS: usize = 8192;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Track {
    Process,
    Place(Place),
    Device(DeviceId),
    Stream(DeviceId, StreamId),
    Ranges(RangeTrack),
    Counter(Name),
    Memory(DeviceId),
}

impl Track {
    pub fn thread(thread: ThreadId) -> Self {
        Self::Place(Place::Thread(thread))
    }

    /// The default domain's ranges share the thread's track with the calls inside them.
    pub fn ranges(track: &RangeTrack) -> Self {
        match *track {
            RangeTrack { thread, domain: None, lane: 0, over: None } => Self::thread(thread),
            _ => Self::Ranges(track.clone()),
        }
    }
}

pub struct Tracks {
    salt: u64,
    states: FxHashMap<Track, State>,
}

#[derive(Default)]
struct State {
    lanes: Lanes,
    /// The uuids of the lanes described since the last fresh start; 0 for the others.
    uuids: Vec<u64>,
    last_range_time: Nanos,
}

impl Tracks {
    pub fn new(salt: u64) -> Self {
        Self { salt, states: FxHashMap::default() }
    }

    /// Uuids are computed, not counted, so that a forgotten track comes back as itself.
    pub fn uuid(&self, track: &Track, lane: u32) -> u64 {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.salt, track, lane));
        (hash >> (u64::BITS - UUID_BITS)).max(1)
    }

    pub fn forget_descriptors(&mut self) {
        self.states.values_mut().for_each(|state| state.uuids.clear());
    }

    /// Has `track` described again when it is next used.
    pub fn rename(&mut self, track: &Track) {
        if let Some(state) = self.states.get_mut(track) {
            state.uuids.clear();
        }
    }

    /// The uuid of a lane of `track` that can hold a slice over `time`.
    #[inline]
    pub fn place(
        &mut self,
        track: &Track,
        (time, nesting): (Interval, Nesting),
        subject: &Subject,
        sequence: &mut Sequence,
    ) -> u64 {
        let state = self.state(track);
        let lane = state.lanes.place(time, nesting);
        match state.uuids.get(lane as usize) {
            Some(&uuid) if uuid != 0 => uuid,
            _ => self.described(track, lane, subject, sequence),
        }
    }

    /// Keeps the ends of ranges in order, although the work under them may overlap.
    pub fn range_time(&mut self, track: &Track, time: Nanos) -> Nanos {
        let last = &mut self.state(track).last_range_time;
        *last = time.max(*last);
        *last
    }

    /// The uuid of a lane, after writing its descriptor and its ancestors' if need be.
    pub fn described(
        &mut self,
        track: &Track,
        lane: u32,
        subject: &Subject,
        sequence: &mut Sequence,
    ) -> u64 {
        let index = lane as usize;
        if let Some(&uuid) = self.state(track).uuids.get(index).filter(|&&uuid| uuid != 0) {
            return uuid;
        }
        let (parent, mut descriptor) = describe(track, lane, subject);
        let uuid = self.uuid(track, lane);
        descriptor.uuid = Some(uuid);
        descriptor.parent_uuid = parent.map(|parent| self.described(&parent, 0, subject, sequence));
        sequence
            .describe(&TracePacket { track_descriptor: Some(descriptor), ..Default::default() });
        let uuids = &mut self.state(track).uuids;
        uuids.resize(uuids.len().max(index + 1), 0);
        uuids[index] = uuid;
        uuid
    }

    #[inline]
    fn state(&mut self, track: &Track) -> &mut State {
        if self.states.len() >= MAX_TRACKS && !self.states.contains_key(track) {
            self.states.clear();
        }
        self.states.entry(track.clone()).or_default()
    }
}

/// A lane's parent and descriptor.
fn describe(track: &Track, lane: u32, subject: &Subject) -> (Option<Track>, TrackDescriptor) {
    let named = |name: String| TrackDescriptor { name: Some(name), ..Default::default() };
    // A flow event cannot find a slice on a track that Perfetto may merge with others.
    let with_arrows = |name: String| TrackDescriptor {
        sibling_merge_behavior: Some(SiblingMergeBehavior::None.into()),
        ..named(name)
    };
    let counter = |name: &str, unit: Option<Unit>| TrackDescriptor {
        counter: Some(CounterDescriptor { unit: unit.map(Into::into) }),
        ..named(name.to_owned())
    };
    let pid = Some(subject.process.pid.cast_signed());
    let (parent, descriptor) = match *track {
        Track::Process => {
            let process = ProcessDescriptor {
                pid,
                process_name: Some(subject.process.name.clone()),
                process_labels: subject.process.labels.clone(),
            };
            return (None, TrackDescriptor { process: Some(process), ..Default::default() });
        }
        Track::Place(Place::Thread(thread)) if lane == 0 => {
            let thread_name = subject.thread_name(thread).map(str::to_owned);
            let thread = ThreadDescriptor { pid, tid: Some(thread.0.into()), thread_name };
            (Track::Process, TrackDescriptor { thread: Some(thread), ..Default::default() })
        }
        Track::Place(Place::Thread(thread)) => {
            (Track::thread(thread), with_arrows("Overlapping".into()))
        }
        Track::Place(Place::Process(ref name)) => (Track::Process, named(name.to_string())),
        Track::Place(Place::Device(id, ref name)) => (Track::Device(id), named(name.to_string())),
        Track::Device(id) => (Track::Process, named(subject.device_title(id))),
        Track::Stream(id, stream) => (Track::Device(id), with_arrows(subject.stream_title(stream))),
        Track::Ranges(RangeTrack { thread, ref domain, over, .. }) => match (over, domain) {
            (None, _) => {
                (Track::thread(thread), named(domain.as_deref().unwrap_or("Ranges").into()))
            }
            (Some((id, stream)), domain) => {
                let domain = domain.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
                (
                    Track::Device(id),
                    named(format!("{} ranges{domain}", subject.stream_title(stream))),
                )
            }
        },
        Track::Counter(ref name) => (Track::Process, counter(name, None)),
        Track::Memory(id) => {
            let name = match subject.joined_mid_run(id.api) {
                true => "Memory allocated since the trace began",
                false => "Memory allocated",
            };
            (Track::Device(id), counter(name, Some(Unit::SizeBytes)))
        }
    };
    (Some(parent), descriptor)
}
