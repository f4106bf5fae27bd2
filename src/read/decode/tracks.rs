//! What each track stands for, from its place in the tree and its name.
//! The tree is drawn in the encoder's `tracks`. A parent is always described before its child.

use rustc_hash::FxHashMap;

use super::shape::stream_of;
use super::subject::Subject;
use super::wire::{Damage, Decoded};
use crate::trace::activity::{DeviceId, Fact, GpuCounter, Name, Numbers, Place, ThreadId};
use crate::trace::correlate::RangeTrack;
use crate::trace::encode::titles;
use crate::trace::proto::TrackDescriptor;

#[derive(Default)]
pub struct Tracks(FxHashMap<u64, KnownTrack>);

pub struct KnownTrack {
    pub holds: Holds,
    /// The row that it is, for a range that begins on it.
    pub ranges: Option<RangeTrack>,
    /// The names of its open ranges, or None for those that were left out.
    pub open: Vec<Option<Name>>,
    /// Tells its row of ranges from all others. A trace does not keep the original number.
    lane: u32,
}

#[derive(Clone)]
pub enum Holds {
    /// Only other tracks of the process.
    ProcessTracks,
    DeviceTracks(DeviceId),
    Slices(Place),
    /// A stream's work, in the `track-event` layout.
    Work,
    Counter(Name),
    GpuCounter(DeviceId, GpuCounter),
    Memory(DeviceId),
}

impl Tracks {
    #[inline]
    pub fn get(&mut self, uuid: u64) -> Decoded<&mut KnownTrack> {
        self.0.get_mut(&uuid).ok_or(Damage("it is on a track that no earlier packet described"))
    }

    pub fn describe(
        &mut self,
        track: &TrackDescriptor,
        subject: &mut Subject,
        numbers: &mut Numbers,
    ) {
        let known = self.0.remove(&track.uuid());
        let (lane, open) =
            known.map_or((self.0.len() as u32 + 1, Vec::new()), |known| (known.lane, known.open));
        let parent = track.parent_uuid.and_then(|uuid| self.0.get(&uuid));
        let (holds, ranges) = match &track.thread {
            Some(described) => {
                let thread = ThreadId(numbers.numbered_task(described.tid() as u32));
                let launches = track.sibling_order_rank == Some(titles::LAUNCHER_POSITION);
                subject.describe_thread(thread, described.thread_name.as_deref(), launches);
                let ranges = RangeTrack { thread, domain: None, lane: 0, over: None };
                (Holds::Slices(Place::Thread(thread)), Some(ranges))
            }
            None => classify(track, parent.map(|parent| &parent.holds), lane, subject),
        };
        self.0.insert(track.uuid(), KnownTrack { holds, ranges, open, lane });
    }
}

fn classify(
    track: &TrackDescriptor,
    parent: Option<&Holds>,
    lane: u32,
    subject: &mut Subject,
) -> (Holds, Option<RangeTrack>) {
    let name = track.name();
    let holds = match parent {
        _ if track.process.is_some() => Holds::ProcessTracks,
        Some(&Holds::DeviceTracks(device)) => return under_device(track, device, lane, subject),
        _ if track.counter.is_some() => Holds::Counter(name.into()),
        Some(&Holds::Slices(Place::Thread(thread))) => {
            let domain = (name != titles::RANGES).then(|| name.into());
            let ranges = RangeTrack { thread, domain, lane, over: None };
            return (Holds::Slices(Place::Thread(thread)), Some(ranges));
        }
        Some(Holds::Slices(Place::Notes)) => Holds::Slices(Place::Overhead(name.into())),
        Some(Holds::ProcessTracks) => match number_after("GPU ", name) {
            Some(gpu) => Holds::DeviceTracks(subject.device(gpu as u32)),
            None if name == titles::NOTES => Holds::Slices(Place::Notes),
            None => Holds::Slices(Place::Process(name.into())),
        },
        _ => Holds::Slices(Place::SharedNotes),
    };
    (holds, None)
}

fn under_device(
    track: &TrackDescriptor,
    device: DeviceId,
    lane: u32,
    subject: &mut Subject,
) -> (Holds, Option<RangeTrack>) {
    let name = track.name();
    let holds = match number_after("Stream ", name) {
        _ if track.counter.is_some() => {
            if name == titles::MEMORY_SINCE_START {
                subject.learn(Fact::JoinedMidRun(device.api));
            }
            GpuCounter::titled(name)
                .map_or(Holds::Memory(device), |counter| Holds::GpuCounter(device, counter))
        }
        _ if track.sibling_merge_behavior.is_some() => Holds::Work,
        Some(number) => {
            let stream = stream_of(device, number);
            let domain = name.strip_suffix(')').and_then(|name| name.rsplit_once(" ranges ("));
            let domain = domain.map(|(_, domain)| domain.into());
            // Which thread's ranges these are is not in the trace, and changes nothing on screen.
            let ranges =
                RangeTrack { thread: ThreadId(0), domain, lane, over: Some((device, stream)) };
            return (Holds::Slices(Place::Stream(device, stream, name.into())), Some(ranges));
        }
        None if name == titles::MORE_STREAMS => Holds::DeviceTracks(device),
        None if name == titles::GAUGES && track.child_ordering.is_some() => {
            Holds::DeviceTracks(device)
        }
        None => Holds::Slices(Place::Device(device, name.into())),
    };
    (holds, None)
}

/// The 7 of "Stream 7 nccl".
fn number_after(noun: &str, name: &str) -> Option<u64> {
    name.strip_prefix(noun)?.split(' ').next()?.parse().ok()
}
