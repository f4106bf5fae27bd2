//! What each track of a recording holds, according to the kind on its descriptor.

use rustc_hash::FxHashMap;

use super::facts::DecodedFacts;
use super::legacy_titles::{self, ParentTrack};
use super::limits::{MemoryBudget, cost, name_cut_to};
use super::shape::stream_of;
use super::wire::{Damage, Decoded};
use crate::trace::activity::memory::MemoryCounter;
use crate::trace::activity::{DeviceId, Fact, GpuCounter, Name, Numbers, Place, ThreadId};
use crate::trace::correlate::RangeTrack;
use crate::trace::encode::limits::MAX_NAME_BYTES;
use crate::trace::proto::gpufetto_track::Kind;
use crate::trace::proto::{GpufettoTrack, TrackDescriptor};

/// The tracks that one recording has described, by their uuids.
#[derive(Default)]
pub struct KnownTracks(FxHashMap<u64, KnownTrack>);

/// A track that has been described, with the ranges that are open on it.
pub struct KnownTrack {
    pub content: TrackContent,
    /// The row that a range belongs to if it begins on this track.
    pub ranges: Option<RangeTrack>,
    /// The names of the open ranges. An entry is `None` if the consumer left that range out.
    pub open: Vec<Option<Name>>,
    /// Tells this track's row of ranges from all others. A trace does not keep the original number.
    lane: u32,
    as_parent: ParentTrack,
    /// How much of the memory budget has been charged for this track.
    charged: usize,
}

/// What the events on a track stand for.
#[derive(Clone)]
pub enum TrackContent {
    /// The track has no events, only other tracks.
    Tracks,
    Slices(Place),
    /// The track has a stream's work, in the `track-event` layout.
    Work,
    Counter(Name),
    GpuCounter(DeviceId, GpuCounter),
    Memory(DeviceId, MemoryCounter),
    /// A later release added this kind of track or counter, so its events are skipped.
    Unknown,
}

impl KnownTracks {
    #[inline]
    pub fn get(&mut self, uuid: u64) -> Decoded<&mut KnownTrack> {
        self.0.get_mut(&uuid).ok_or(Damage("it is on a track that no earlier packet described"))
    }

    /// Returns the kind that is written on `track`, or works it out if the trace is older than
    /// kinds. A parent is always described before its children.
    pub fn kind_of(&self, track: &TrackDescriptor) -> GpufettoTrack {
        track.gpufetto_track.clone().unwrap_or_else(|| {
            let parent = track.parent_uuid.and_then(|uuid| self.0.get(&uuid));
            legacy_titles::track_kind(
                track,
                parent.map(|known| known.as_parent).unwrap_or_default(),
            )
        })
    }

    /// Adds a track, or updates one that was described before.
    pub fn describe(
        &mut self,
        track: &TrackDescriptor,
        kind: &GpufettoTrack,
        facts: &mut DecodedFacts,
        numbers: &mut Numbers,
        budget: &mut MemoryBudget,
    ) -> Decoded {
        let (lane, open) = match self.0.remove(&track.uuid()) {
            Some(known) => {
                budget.refund(known.charged);
                (known.lane, known.open)
            }
            None => (self.0.len() as u32 + 1, Vec::new()),
        };
        let charged = cost::TRACK + track.name().len() + kind.domain().len();
        budget.charge(charged)?;
        let (content, ranges) = contents_of(track, kind, lane, facts, numbers);
        let as_parent = ParentTrack::new(track, kind);
        self.0.insert(track.uuid(), KnownTrack { content, ranges, open, lane, as_parent, charged });
        Ok(())
    }
}

/// Returns what a track holds and the row of its ranges, and tells `facts` what else it learns.
fn contents_of(
    track: &TrackDescriptor,
    kind: &GpufettoTrack,
    lane: u32,
    facts: &mut DecodedFacts,
    numbers: &mut Numbers,
) -> (TrackContent, Option<RangeTrack>) {
    let name_of = |text: &str| name_cut_to(text.as_bytes(), MAX_NAME_BYTES);
    let (name, domain) = (name_of(track.name()), kind.domain.as_deref().map(name_of));
    let mut ranges = None;
    let content = match kind.kind() {
        Kind::Unspecified => TrackContent::Unknown,
        Kind::Group | Kind::Process => TrackContent::Tracks,
        Kind::Thread => {
            let thread = ThreadId(numbers.numbered_task(kind.tid()));
            let shown = track.thread.as_ref().and_then(|own| own.thread_name.as_deref());
            if let Some(name) = kind.thread_name.as_deref().or(shown).filter(|it| !it.is_empty()) {
                facts.learn(Fact::ThreadName(thread, name_of(name)));
            }
            if kind.is_launcher() {
                facts.learn(Fact::Launcher(thread));
            }
            ranges = Some(RangeTrack { thread, domain: None, lane: 0, over: None });
            TrackContent::Slices(Place::Thread(thread))
        }
        Kind::ThreadLane | Kind::ThreadRanges => {
            let thread = ThreadId(numbers.numbered_task(kind.tid()));
            ranges = Some(RangeTrack { thread, domain, lane, over: None });
            TrackContent::Slices(Place::Thread(thread))
        }
        Kind::ThreadSamples => {
            TrackContent::Slices(Place::Samples(ThreadId(numbers.numbered_task(kind.tid()))))
        }
        Kind::ProcessSlices => TrackContent::Slices(Place::Process(name)),
        Kind::Gpu => {
            facts.device(kind.gpu());
            TrackContent::Tracks
        }
        Kind::GpuSlices => TrackContent::Slices(Place::Device(facts.device(kind.gpu()), name)),
        Kind::StreamWork => TrackContent::Work,
        Kind::StreamSlices | Kind::StreamRanges => {
            let device = facts.device(kind.gpu());
            let stream = stream_of(device, kind.stream());
            // The trace does not say which thread's ranges these are, and nothing shown needs it.
            let thread = ThreadId(0);
            ranges = Some(RangeTrack { thread, domain, lane, over: Some((device, stream)) });
            TrackContent::Slices(Place::Stream(device, stream, name))
        }
        Kind::Counter => TrackContent::Counter(name),
        Kind::GpuCounter => match GpuCounter::with_key(kind.counter()) {
            Some(counter) => TrackContent::GpuCounter(facts.device(kind.gpu()), counter),
            None => TrackContent::Unknown,
        },
        Kind::GpuMemory => {
            let device = facts.device(kind.gpu());
            if kind.is_since_start() {
                facts.learn(Fact::JoinedMidRun(device.api));
            }
            TrackContent::Memory(device, MemoryCounter::Held)
        }
        Kind::PytorchAllocated => {
            TrackContent::Memory(facts.device(kind.gpu()), MemoryCounter::PyTorchAllocated)
        }
        Kind::PytorchReserved => {
            TrackContent::Memory(facts.device(kind.gpu()), MemoryCounter::PyTorchReserved)
        }
        Kind::Notes => TrackContent::Slices(Place::Notes),
        Kind::SharedNotes => TrackContent::Slices(Place::SharedNotes),
        Kind::Overhead => TrackContent::Slices(Place::Overhead(name)),
    };
    (content, ranges)
}
