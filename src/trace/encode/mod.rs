//! Encodes correlated records as `TracePacket`s, in either layout.

mod args;
mod callstacks;
mod descriptor;
mod facts;
mod gpu_counter;
mod heap_profiles;
mod host_sample;
mod ids;
mod intern;
mod lanes;
pub mod limits;
mod memory;
mod module_symbols;
#[cfg(feature = "cli")]
pub mod overlay;
mod render_stage;
mod rows;
mod sequence;
mod shape;
mod snapshot;
pub mod titles;
mod track_event;
mod track_kind;
mod tracks;
mod wire;

use std::collections::VecDeque;

pub use args::full_name_in;
pub use ids::correlation_in;
pub use module_symbols::encode_symbols;
pub use rows::RowsBy;
pub use sequence::{GPU_CLOCK, HOST_CLOCK};

use crate::trace::activity::snapshot::Snapshot;
use crate::trace::activity::{
    Args, Count, CounterSample, Counts, Device, Fact, NameCache, Nanos, Place, Process, ThreadId,
    Work, category,
};
use crate::trace::correlate::{Anchor, Item, RangeTrack, Timeline, WorkLinks};
use crate::trace::proto::field::{generic_kernel_task_rename_event as rename, trace_packet};
use crate::trace::sink::Sink;
use callstacks::Callstacks;
use facts::ProcessFacts;
use gpu_counter::DescribedCounters;
use heap_profiles::HeapProfiles;
use ids::TraceIds;
use render_stage::RenderStages;
use sequence::{Sequence, Stamp};
use shape::{ArgsShape, ShapeCache, WorkShape};
use track_event::Label;
use tracks::{Track, Tracks};

/// How GPU work is written. Both layouts have the same slices, args and arrows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// Work uses Perfetto's own GPU model, which needs Perfetto 55 or later.
    #[default]
    Gpu,
    /// Work goes on plain tracks, which any version can show.
    TrackEvent,
}

/// Returns the packets of a recording that holds only `snapshot`.
pub fn encode_snapshot(process: Process, snapshot: &Snapshot, style: Style) -> Vec<u8> {
    let mut encoder = Encoder::new(Vec::new(), style, process, crate::os::random(), None);
    encoder.annotate(Item::Snapshot(snapshot));
    encoder.sink
}

/// All that the user chooses about how a trace looks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub layout: Layout,
    /// What a row stands for. This matters only in the `gpu` layout.
    pub rows: RowsBy,
}

/// Writes the items of one recording to a sink, as one packet sequence.
pub struct Encoder<S> {
    pub sink: S,
    layout: Layout,
    facts: ProcessFacts,
    sequence: Sequence,
    ids: TraceIds,
    tracks: Tracks,
    /// The main thread's track, which its events need not name.
    default_track: u64,
    render_stages: RenderStages,
    gpu_counters: DescribedCounters,
    shapes: ShapeCache<WorkShape>,
    shared_args: ShapeCache<ArgsShape>,
    short_names: NameCache,
    callstacks: Callstacks,
    heap_profiles: HeapProfiles,
    work_starts: WorkStarts,
    /// The ends of ranges that the sink had no room for. They are written first once it has room,
    /// since later ranges would otherwise seem to lie inside the ranges that they end.
    owed_ends: VecDeque<(RangeTrack, Nanos)>,
    counts: Counts,
}

/// The times before which all work started that has been written in the `track-event` layout.
#[derive(Default)]
struct WorkStarts {
    so_far: Nanos,
    /// This is what `so_far` was when the current segment began.
    before_segment: Nanos,
}

impl<S: Sink> Encoder<S> {
    /// `random` makes this recording's ids differ from those of every other. If `earlier` is the
    /// `random` of an earlier recording, this one goes on that one's tracks.
    pub fn new(sink: S, style: Style, process: Process, random: u64, earlier: Option<u64>) -> Self {
        let tracks = Tracks::new(earlier.unwrap_or(random));
        Self {
            layout: style.layout,
            sequence: Sequence::new(sink.medium(), random.rotate_left(32)),
            sink,
            ids: TraceIds::new(random),
            default_track: tracks.uuid(&Track::thread(ThreadId(process.pid)), 0),
            tracks,
            render_stages: RenderStages::new(style.rows, process.pid),
            gpu_counters: DescribedCounters::default(),
            facts: ProcessFacts::new(process),
            shapes: ShapeCache::default(),
            shared_args: ShapeCache::default(),
            short_names: NameCache::default(),
            callstacks: Callstacks::default(),
            heap_profiles: HeapProfiles::default(),
            work_starts: WorkStarts::default(),
            owed_ends: VecDeque::new(),
            counts: Counts::default(),
        }
    }

    /// Returns how many records the sink took, and how many it refused.
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// Sends all interned state again, so that what follows stands alone.
    pub fn start_afresh(&mut self) {
        self.sequence.invalidate();
    }

    /// Makes the next items the preface of a segment. Returns false if the sink cannot begin one.
    pub fn begin_preface(&mut self) -> bool {
        let has_begun = self.write_owed_ends() && self.sink.begin_preface();
        if has_begun {
            self.start_afresh();
        }
        has_begun
    }

    /// Ends the preface, and makes the next items a segment that stands alone.
    pub fn begin_segment(&mut self) {
        self.sink.begin_segment();
        self.start_afresh();
        self.heap_profiles.forget_peaks();
        self.work_starts.before_segment = self.work_starts.so_far;
    }

    /// Flags in the trace that records were lost before they got here.
    pub fn note_loss(&mut self) {
        self.sequence.note_loss();
    }

    pub fn knows_thread(&self, thread: ThreadId) -> bool {
        self.facts.thread_name(thread).is_some()
    }

    pub fn process(&self) -> &Process {
        &self.facts.process
    }

    /// Has `thread` listed before the threads that launch nothing, unless its track is described
    /// already.
    #[inline]
    pub fn note_launcher(&mut self, thread: ThreadId) {
        self.facts.note_launcher(thread);
    }

    /// Writes the process's name as a rename by the kernel. Perfetto prefers the system's name for
    /// a process to the one in its descriptor, and takes the latest of the system's names. A rename
    /// counts as one of those, and leaves the command line as it is.
    pub fn restate_process_name(&mut self, time: Nanos) {
        if !self.make_ready(time) {
            return;
        }
        let process = &self.facts.process;
        self.sequence.packet(Stamp::Absolute(time), |packet, _| {
            packet.nested(trace_packet::GENERIC_KERNEL_TASK_RENAME_EVENT, |fields| {
                fields.varint(rename::TID, process.pid.into());
                fields.text(rename::COMM, &process.name);
            });
        });
        self.sequence.commit(&mut self.sink, 0);
    }

    pub fn learn(&mut self, fact: &Fact) {
        match *fact {
            Fact::Device(ref device) => self.learn_device(device),
            Fact::ThreadName(thread, ref name) => {
                if self.facts.name_thread(thread, name) {
                    self.tracks.rename(&Track::thread(thread));
                }
            }
            Fact::ThreadLabel(thread, ref label) => {
                self.facts.label_thread(thread, label.clone());
                self.tracks.rename(&Track::thread(thread));
            }
            Fact::StreamLabel(stream, ref label) => {
                self.facts.label_stream(stream, label.clone());
                self.start_afresh();
            }
            Fact::JoinedMidRun(api) => self.facts.set_joined_mid_run(api),
            Fact::Launcher(thread) => self.note_launcher(thread),
            Fact::WorkWasOnTracks => {
                self.layout = Layout::TrackEvent;
                self.start_afresh();
            }
            Fact::RowsWereQueues => self.render_stages.rows.by = RowsBy::Queues,
            Fact::Notice(_) => {}
        }
    }

    fn learn_device(&mut self, device: &Device) {
        let is_renumbered = self.facts.gpu_index(device.id) != device.machine_index;
        if self.facts.add_device(device) {
            self.start_afresh();
            return;
        }
        // A fresh start would repeat the whole `GpuInfo`, once for each of the process's GPUs.
        // So only what names this GPU is written again.
        self.shapes.clear();
        if is_renumbered {
            self.tracks.forget_descriptors();
        } else {
            self.tracks.rename(&Track::Device(device.id));
        }
    }

    /// Writes an item of gpufetto's own, which does not count as a record. Returns whether the sink
    /// took it.
    pub fn annotate(&mut self, item: Item<'_>) -> bool {
        self.write_owed_ends();
        self.write(item, 0).is_some()
    }

    /// Writes as many of the owed ends as the sink takes. Returns whether none is left.
    fn write_owed_ends(&mut self) -> bool {
        while let Some((track, time)) = self.owed_ends.pop_front() {
            let end = Item::RangeEnd { track: &track, time, name: "", args: &Args::default() };
            if self.write(end, 0).is_none() {
                self.owed_ends.push_front((track, time));
                return false;
            }
        }
        true
    }

    #[inline]
    fn write(&mut self, item: Item<'_>, records: u64) -> Option<Anchor> {
        if !self.make_ready(item.time().start) {
            return None;
        }
        let anchor = self.encode(item);
        if self.sequence.commit(&mut self.sink, records) { Some(anchor) } else { None }
    }

    /// Starts afresh at `time` if that is due. Returns false if the sink is full, so that encoding
    /// is not worthwhile.
    #[inline]
    fn make_ready(&mut self, time: Nanos) -> bool {
        // Without this, each refused record would pay for a fresh start.
        if self.sink.is_full() {
            self.sequence.note_loss();
            return false;
        }
        if self.sequence.needs_fresh_start() {
            self.write_fresh_start(time);
        }
        true
    }

    #[cold]
    fn write_fresh_start(&mut self, time: Nanos) {
        self.render_stages.clear();
        self.gpu_counters.clear();
        self.shapes.clear();
        self.shared_args.clear();
        self.callstacks.clear();
        self.heap_profiles.packets = 0;
        self.tracks.forget_descriptors();
        self.sequence.start_afresh(time, self.default_track);
        let info = self.facts.encoded_gpu_info();
        if !info.is_empty() {
            self.sequence
                .packet(Stamp::None, |packet, _| packet.bytes(trace_packet::GPU_INFO, info));
        }
    }

    #[inline]
    fn encode(&mut self, item: Item<'_>) -> Anchor {
        match item {
            Item::Work(work, links) => return self.work(work, &links),
            Item::Call(call, links) => self.call(call, &links),
            Item::Slice(slice) => self.slice(slice),
            Item::Mark { place, time, name, category, args } => {
                self.mark(place, time, Label::new(name, category, args));
            }
            Item::GraphPart { thread, time, name, stack, gpu_time } => {
                let args = &Args::default();
                let label = Label::new(name, Some(category::GRAPH_PART), args);
                let label = Label { stack: Some((stack, gpu_time)), ..label };
                self.mark(&Place::Thread(thread), time, label);
            }
            Item::LateWork { thread, time, last, stack, gpu_time } => {
                self.late_work(thread, time, last, stack.map(|stack| (stack, gpu_time)));
            }
            Item::Resumed { thread, time, awaited } => self.resumed(thread, time, awaited),
            Item::RangeBegin { track, time, name, args } => {
                let category =
                    Some(if track.over.is_some() { category::GPU_RANGE } else { category::RANGE });
                self.begin_range(track, time, Label::new(name, category, args));
            }
            Item::RangeEnd { track, time, args, .. } => self.end_range(track, time, args),
            Item::Counter { time, name, value } => {
                self.counter(&Track::Counter(name.clone()), time, value);
            }
            Item::Memory { time, device, counter, bytes } => {
                self.counter(&Track::Memory(device, counter), time, bytes as f64);
            }
            Item::MemoryProfile(profile) => self.memory_profile(profile),
            Item::CounterSample(sample) => self.counter_sample(sample),
            Item::HostSample(sample) => self.host_sample(sample),
            Item::Snapshot(snapshot) => self.snapshot(snapshot),
        }
        Anchor::default()
    }

    fn counter_sample(&mut self, sample: CounterSample) {
        let CounterSample { time, device, counter, value } = sample;
        match self.layout {
            Layout::Gpu => {
                // Readers assign all that a sequence holds to its process, so that has to be
                // described first.
                self.first_lane(&Track::Process, time);
                self.gpu_counters.write(sample, self.facts.gpu_index(device), &mut self.sequence);
            }
            Layout::TrackEvent => self.counter(&Track::GpuCounter(device, counter), time, value),
        }
    }

    #[inline]
    fn work(&mut self, work: &Work, links: &WorkLinks<'_>) -> Anchor {
        let id = self.ids.of_work(links.id);
        let track = match self.layout {
            Layout::Gpu => {
                if self.render_stages.is_empty() {
                    // Render stages name the process by its pid alone.
                    self.first_lane(&Track::Process, work.time.start);
                }
                let Self { render_stages, facts, shapes, sequence, .. } = self;
                render_stages.write(work, links, id, facts, shapes, sequence);
                0
            }
            Layout::TrackEvent => self.work_on_stream(work, links, id),
        };
        Anchor { id, track, time: work.time }
    }
}

impl<S: Sink> Timeline for Encoder<S> {
    #[inline]
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        let records = u64::from(item.is_counted());
        let is_host_sample = matches!(item, Item::HostSample(_));
        let profile = if let Item::MemoryProfile(profile) = item { Some(profile) } else { None };
        let mut range_end = None;
        if let Item::RangeEnd { track, time, .. } = item {
            range_end = Some((track, time));
        }
        let anchor = if self.write_owed_ends() { self.write(item, records) } else { None };
        if let (None, Some((track, time))) = (anchor, range_end) {
            self.owed_ends.push_back((track.clone(), time));
        }
        let outcome = if anchor.is_some() { Count::Written } else { Count::LostInSink };
        self.counts[outcome] += records;
        if is_host_sample && anchor.is_none() {
            self.counts[Count::DroppedSamples] += 1;
        }
        if let Some(profile) = profile {
            self.consider_heap_profile(profile);
        }
        anchor
    }
}
