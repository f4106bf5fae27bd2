//! The typed events, tracks and GPUs of one trace in memory.

use std::num::NonZeroU64;
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::store::{ArgsId, Store, TextId};
use crate::read::import::limits::{MAX_ARGS, MAX_ARGS_BYTES};
use crate::trace::activity::memory::MemoryChange;
use crate::trace::activity::{
    Api, Collective, Dependency, LaunchConfig, Name, PciAddress, Queue, Role, WorkKind,
};

/// One trace in memory. Its strings and args are in a [`Store`].
#[derive(Default)]
pub struct Document {
    pub header: DocumentHeader,
    /// The events are in the order of the file.
    pub events: Vec<FileEvent>,
    /// These are the ends of the file's own arrows that have not been put on events yet.
    pub flow_ends: Vec<FlowEnd>,
    /// This has the ids of the arrows of each slice that has some, by the slice's index.
    pub flows: FxHashMap<u32, SmallVec<[u64; 1]>>,
    /// This says what a call recorded or waited for, by the call's correlation id.
    pub dependencies: FxHashMap<u64, Dependency>,
    /// This has what an instant says of a GPU's memory, by the instant's index.
    pub memory_changes: FxHashMap<u32, MemoryChange>,
    /// The key is the pid as the file spells it.
    pub groups: IndexMap<TextId, TrackGroup, FxBuildHasher>,
    /// The key is the pid and the tid as the file spells them.
    pub tracks: IndexMap<(TextId, TextId), FileTrack, FxBuildHasher>,
    work_details: IndexSet<WorkDetails, FxBuildHasher>,
    collectives: Vec<Collective>,
}

/// What a file says about a whole trace.
#[derive(Clone, Default)]
pub struct DocumentHeader {
    /// Adding this to an event's time gives nanoseconds since 1970, if there is a wall clock.
    pub base_time: i64,
    pub has_wall_clock: bool,
    pub is_cut_short: bool,
    /// The trace is taken to be CUDA's if nothing in it tells.
    pub api: Option<Api>,
    pub host: Option<Name>,
    pub rank: Option<u32>,
    /// The job has this many ranks.
    pub world_size: Option<u32>,
    /// The key is the GPU's ordinal, if the file gives it. A GPU that is not listed is taken to be
    /// the same model as the first.
    pub gpus: Rc<IndexMap<Option<u32>, GpuDescription>>,
    /// These keys and values are only shown, in a note at the start of the trace.
    pub metadata: Vec<(Name, Name)>,
    pub metadata_bytes: usize,
    /// This is shown too, but it describes one rank, so the parts of a merged file do not get it.
    pub rank_metadata: Option<(Name, Name)>,
}

/// What a file says about one GPU.
#[derive(Clone, Default)]
pub struct GpuDescription {
    pub name: String,
    pub architecture: Option<String>,
    pub pci: Option<PciAddress>,
    pub properties: Vec<(String, String)>,
}

/// One event, with its time on the file's own clock.
#[derive(Clone, Copy, Debug)]
pub struct FileEvent {
    pub kind: EventKind,
    pub start: i64,
    pub duration: u64,
    /// A call and the work that it caused have the same id.
    pub correlation: Option<NonZeroU64>,
    pub name: TextId,
    pub category: TextId,
    pub track: TrackIndex,
    pub args: ArgsId,
}

/// What an event stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// A kernel, a copy, a fill or a barrier on a GPU.
    Work(WorkIndex),
    /// A call of the GPU's runtime or driver.
    Call(Role),
    /// A slice on a GPU's track that shows what a call waited for.
    Wait,
    /// Anything else that has a duration.
    Slice,
    Instant,
    /// A sample of one counter for each of the event's args.
    Counter,
}

/// What a piece of GPU work is, and where it ran. Equal details are stored once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkDetails {
    pub kind: WorkKind,
    pub device: u32,
    pub stream: u64,
    pub queue: Queue,
    /// This is how much a copy or a fill moved.
    pub bytes: Option<u64>,
    pub launch: Option<LaunchConfig>,
    /// This is a kernel's mangled name, if the file has it beside the readable one.
    pub symbol: Option<TextId>,
    pub collective: Option<CollectiveIndex>,
}

/// The start of one of the file's own arrows, or a later point of it.
#[derive(Clone, Copy, Debug)]
pub struct FlowEnd {
    /// All ends of one arrow have the same id.
    pub id: u64,
    pub is_start: bool,
    pub time: i64,
    pub name: TextId,
    pub category: TextId,
    pub track: TrackIndex,
    pub args: ArgsId,
    /// This many events come before it in the file.
    pub events_before: u32,
}

/// The tracks that have one pid. They are a process, a GPU, or only a heading in a viewer.
#[derive(Clone, Copy, Default)]
pub struct TrackGroup {
    /// This is the file's pid, without any label of a rank.
    pub pid: TextId,
    pub name: Option<TextId>,
    pub label: Option<TextId>,
    /// The group has a GPU's events. It is still a process if it has calls too, because a
    /// program's pid in a container can be as small as a GPU's.
    pub has_gpu_events: bool,
    pub merged_rank: Option<MergedRank>,
}

/// Which of the ranks in a merged file a group belongs to.
#[derive(Clone, Copy)]
pub struct MergedRank {
    /// The groups of one rank have the same label.
    pub label: TextId,
    pub rank: Option<u32>,
}

/// A thread, a stream, or any other row of events.
#[derive(Clone, Copy)]
pub struct FileTrack {
    pub group: GroupIndex,
    pub tid: TextId,
    pub name: Option<TextId>,
    /// If the name repeats the tid, this is the name without it.
    pub name_without_tid: Option<TextId>,
    /// If the group is a GPU, the track's events other than work are drawn on this GPU and row.
    pub gpu: u32,
    pub gpu_row: GpuTrackKind,
}

/// Where the events on a GPU's track are drawn, unless they are work.
#[derive(Clone, Copy)]
pub enum GpuTrackKind {
    BesideStream(u64),
    Named(TextId),
    WholeGpu,
}

/// The position of a group of tracks in its [`Document`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupIndex(pub u32);

/// The position of a track in its [`Document`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TrackIndex(pub u32);

/// The position of a piece of GPU work's details in its [`Document`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkIndex(u32);

/// The position of a collective's details in its [`Document`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CollectiveIndex(u32);

impl Document {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.flow_ends.is_empty()
    }

    /// Returns the group of a pid, adding it if it is new.
    pub fn add_group(&mut self, pid: TextId) -> GroupIndex {
        let entry = self.groups.entry(pid);
        let index = GroupIndex(entry.index() as u32);
        entry.or_insert(TrackGroup { pid, ..TrackGroup::default() });
        index
    }

    /// Returns the track of a pid and a tid, adding it if it is new.
    #[inline]
    pub fn add_track(&mut self, pid: TextId, tid: TextId) -> TrackIndex {
        if let Some(index) = self.tracks.get_index_of(&(pid, tid)) {
            return TrackIndex(index as u32);
        }
        let track = FileTrack {
            group: self.add_group(pid),
            tid,
            name: None,
            name_without_tid: None,
            gpu: 0,
            gpu_row: GpuTrackKind::WholeGpu,
        };
        TrackIndex(self.tracks.insert_full((pid, tid), track).0 as u32)
    }

    /// Returns the kind for an event that is work with these details.
    pub fn add_work(&mut self, details: WorkDetails) -> EventKind {
        EventKind::Work(WorkIndex(self.work_details.insert_full(details).0 as u32))
    }

    pub fn add_collective(&mut self, collective: Collective) -> CollectiveIndex {
        self.collectives.push(collective);
        CollectiveIndex(self.collectives.len() as u32 - 1)
    }

    #[inline]
    pub fn event(&self, index: u32) -> &FileEvent {
        &self.events[index as usize]
    }

    #[inline]
    pub fn track(&self, index: TrackIndex) -> &FileTrack {
        &self.tracks[index.0 as usize]
    }

    pub fn track_mut(&mut self, index: TrackIndex) -> &mut FileTrack {
        &mut self.tracks[index.0 as usize]
    }

    pub fn group(&self, index: GroupIndex) -> &TrackGroup {
        &self.groups[index.0 as usize]
    }

    pub fn group_mut(&mut self, index: GroupIndex) -> &mut TrackGroup {
        &mut self.groups[index.0 as usize]
    }

    #[inline]
    pub fn group_of(&self, event: &FileEvent) -> GroupIndex {
        self.track(event.track).group
    }

    #[inline]
    pub fn work(&self, index: WorkIndex) -> &WorkDetails {
        &self.work_details[index.0 as usize]
    }

    pub fn collective(&self, index: CollectiveIndex) -> &Collective {
        &self.collectives[index.0 as usize]
    }
}

impl DocumentHeader {
    /// Describes a GPU, unless one with its ordinal has been described already.
    pub fn add_gpu(&mut self, ordinal: Option<u32>, gpu: GpuDescription) {
        Rc::make_mut(&mut self.gpus).entry(ordinal).or_insert(gpu);
    }

    /// Adds a key and a value to the note, within the limits on the args of one event.
    pub fn add_metadata(&mut self, store: &mut Store, key: &[u8], value: &[u8]) {
        if self.metadata.len() == MAX_ARGS || self.metadata_bytes > MAX_ARGS_BYTES {
            store.truncations.has_dropped_args = true;
            return;
        }
        let [key, value] = [key, value].map(|text| store.truncations.copy_text(text));
        self.metadata_bytes += key.len() + value.len();
        self.metadata.push((key, value));
    }
}

impl FileEvent {
    /// Returns a slice with no category, no args and no correlation id.
    pub fn slice(name: TextId, track: TrackIndex, start: i64, duration: u64) -> Self {
        Self {
            kind: EventKind::Slice,
            start,
            duration,
            correlation: None,
            name,
            category: TextId::EMPTY,
            track,
            args: ArgsId::default(),
        }
    }

    pub fn end(&self) -> i64 {
        self.start.saturating_add_unsigned(self.duration)
    }

    pub fn is_work(&self) -> bool {
        matches!(self.kind, EventKind::Work(_))
    }

    pub fn is_call(&self) -> bool {
        matches!(self.kind, EventKind::Call(_))
    }

    pub fn is_slice(&self) -> bool {
        self.kind == EventKind::Slice
    }
}

impl WorkDetails {
    pub fn new(kind: WorkKind, device: u32, stream: u64) -> Self {
        Self {
            kind,
            device,
            stream,
            queue: Queue::Unknown,
            bytes: None,
            launch: None,
            symbol: None,
            collective: None,
        }
    }
}
