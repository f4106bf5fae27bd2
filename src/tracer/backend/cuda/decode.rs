//! Translates CUPTI's activity records into ours.

use rustc_hash::FxHashMap;

use super::cupti::Version;
use super::gpu::GpuProperties;
use super::graph_sampling::{self, GraphSizes, MARKER_BYTES};
use super::layout::{Layouts, RecordField, RecordView, kind};
use super::leak::KernelCounts;
use super::older_graphs::OlderGraphs;
use crate::trace::activity::memory::{MemoryChange, MemoryEvent};
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Dependency, DeviceId, EventId, GraphNames,
    GraphNode, HostEvent, Interval, KernelCache, LaunchConfig, Name, NameCache, Nanos, Place,
    Queue, Role, SharedArgs, Slice, StreamId, ThreadId, Timing, Work, WorkKind, transfer,
};
use crate::tracer::backend::record::Malformed;
use crate::tracer::backend::registry::FunctionRegistry;
use crate::tracer::backend::{CollectionSettings, Graphs, HostCalls};

/// The cache of transfers' names and args is emptied when it grows past this size.
const MAX_TRANSFER_SHAPES: usize = 1024;

type Decoded<T = ()> = Result<T, Malformed>;

/// The kind of flush in which CUPTI is delivering records. In a forced flush, work that has no end
/// time has not finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    /// CUPTI delivers only the buffers whose work has all finished.
    Plain,
    /// The recording goes on, so unfinished work cannot be drawn as lasting until the end. It is
    /// counted as lost.
    ForcedMidway,
    /// The recording is ending, so unfinished work is kept, and lasts until that end.
    ForcedAtEnd,
    /// The work of all the recording's launches has been delivered. So any unfinished work was
    /// launched after the recording, and is left out.
    ForcedAfterEnd,
}

/// What the decoder has counted since the last flush took these counts.
#[derive(Default)]
pub struct DecodeCounts {
    pub kernels: KernelCounts,
    /// The number of graph nodes that were left out, because they may never have run.
    pub untimed_nodes: u64,
    pub lost_in_flight: u64,
    /// The sizes are counted only if graphs are sampled.
    pub graph_sizes: GraphSizes,
}

/// Decodes the records of one session. It caches names and args, so that a kernel that repeats
/// allocates nothing.
pub struct Decoder {
    version: Version,
    samples_graphs: bool,
    gpus: Vec<GpuProperties>,
    /// The calls to keep, indexed by id. The first list is for the driver, and the second for the
    /// runtime.
    calls: [Vec<Option<(Name, Role)>>; 2],
    /// Calls that gpufetto itself makes on this thread are left out.
    pub own_thread: Option<ThreadId>,
    pub flush: Flush,
    pub older_graphs: OlderGraphs,
    pub counts: DecodeCounts,
    /// How far the records' clock is ahead of the trace's.
    pub clock_lead: Nanos,
    kernels: KernelCache,
    graph_names: GraphNames,
    transfers: FxHashMap<(WorkKind, [u32; 3]), (Name, SharedArgs)>,
    names: NameCache,
}

impl Decoder {
    pub fn new(
        version: Version,
        registries: [&FunctionRegistry; 2],
        collection: &CollectionSettings,
    ) -> Self {
        let calls = registries.map(|registry| {
            let uses_records = collection.host_calls == HostCalls::Records;
            let call = |(id, is_wanted)| match registry.get(id) {
                Some(function) if is_wanted && uses_records => {
                    Some((function.call.name.clone(), function.call.role))
                }
                _ => None,
            };
            (0..).zip(registry.wanted(collection)).map(call).collect()
        });
        Self {
            version,
            samples_graphs: collection.graphs == Graphs::Sampled,
            gpus: Vec::new(),
            calls,
            own_thread: None,
            flush: Flush::Plain,
            older_graphs: OlderGraphs::default(),
            counts: DecodeCounts::default(),
            clock_lead: 0,
            kernels: KernelCache::default(),
            graph_names: GraphNames::default(),
            transfers: FxHashMap::default(),
            names: NameCache::default(),
        }
    }

    pub fn set_gpus(&mut self, gpus: Vec<GpuProperties>) {
        self.gpus = gpus;
        self.kernels = KernelCache::default();
    }

    /// Appends the activities in `record` to `out`. `string` reads the text at an address that the
    /// record holds.
    #[inline]
    pub fn decode<'a>(
        &mut self,
        record: &[u8],
        layouts: &Layouts,
        string: impl Fn(u64) -> &'a [u8],
        out: &mut Vec<Activity>,
    ) -> Decoded {
        let (kind, record) = layouts.open(record)?;
        let mut activity = match kind {
            kind::KERNEL => Some(self.kernel(record, string(record.u64(RecordField::Symbol)?))?),
            kind::COPY => Some(self.copy(record, None)?),
            kind::PEER_COPY => {
                let source = record.u32(RecordField::SourceDevice)?;
                Some(
                    self.copy(record, Some([source, record.u32(RecordField::DestinationDevice)?]))?,
                )
            }
            kind::FILL => Some(self.fill(record)?),
            kind::WHOLE_GRAPH => Some(self.whole_graph(record)?),
            kind::DRIVER_CALL => self.call(record, 0)?,
            kind::RUNTIME_CALL => self.call(record, 1)?,
            kind::OVERHEAD => self.overhead(record)?,
            kind::SYNCHRONIZATION => synchronization(record)?,
            kind::EVENT => {
                if let Some(mark) = self.event_on_device(record)? {
                    out.push(mark);
                }
                Some(event_record(record)?)
            }
            kind::MEMORY => self.allocation(record)?,
            _ => return Err(Malformed),
        };
        if self.samples_graphs
            && let Some(Activity::Work(work)) = activity
        {
            activity = self.apply_sampling(work, record)?.map(Activity::Work);
        }
        match activity {
            Some(Activity::Work(work)) if !self.count_and_keep(&work) => {}
            Some(activity) => out.push(activity),
            None => {}
        }
        Ok(())
    }

    /// Leaves out the markers and the nodes of an unsampled replay, and returns the replay in place
    /// of its last marker. Any other work is returned as it is.
    fn apply_sampling(&mut self, work: Work, record: RecordView) -> Decoded<Option<Work>> {
        let Some(sampling) = graph_sampling::get() else { return Ok(Some(work)) };
        if let Some(node) = work.graph {
            if sampling.replays().hides_nodes_of(record.u32(RecordField::Correlation)?) {
                return Ok(None);
            }
            self.counts.graph_sizes.add_node(node.graph, work.correlation);
        } else if work.kind == WorkKind::Fill && work.bytes == Some(MARKER_BYTES) {
            let mut replays = sampling.replays();
            if let Some((marker, launch)) = replays.marker_with(record.u32(RecordField::FillValue)?)
            {
                let Some(replay) = replays.add(marker, launch, &work) else { return Ok(None) };
                let name = self.graph_names.get(replay.graph);
                return Ok(Some(Work {
                    timing: replay.timing,
                    correlation: Some(correlation(launch)),
                    context: work.context,
                    graph: Some(GraphNode::whole(replay.graph)),
                    ..Work::new(WorkKind::Kernel, name, replay.time, work.device, work.stream)
                }));
            }
        }
        Ok(Some(work))
    }

    /// Counts `work`, and returns whether it goes into the trace.
    #[inline]
    fn count_and_keep(&mut self, work: &Work) -> bool {
        let (is_node, is_kernel) = (work.graph.is_some(), work.kind == WorkKind::Kernel);
        self.counts.kernels.graph_nodes += u64::from(is_node);
        self.counts.kernels.launched += u64::from(is_kernel && !is_node);
        let is_of_older_graph =
            work.graph.is_some_and(|node| node.node != 0 && self.older_graphs.note(node));
        if work.timing != Timing::Unfinished {
            true
        } else if self.flush == Flush::ForcedAfterEnd {
            false
        } else if is_of_older_graph && work.time.start == 0 {
            // The node may be in a branch that was not taken.
            self.counts.untimed_nodes += 1;
            false
        } else {
            self.counts.lost_in_flight += u64::from(self.flush == Flush::ForcedMidway);
            self.flush == Flush::ForcedAtEnd
        }
    }

    /// Reads a time, and converts it to the trace's clock. A time of 0 means that there is none,
    /// and stays 0.
    #[inline]
    fn time(&self, record: RecordView, field: RecordField) -> Decoded<Nanos> {
        Ok(record.u64(field)?.saturating_sub(self.clock_lead))
    }

    #[inline]
    fn interval(&self, record: RecordView) -> Decoded<Interval> {
        Ok(Interval::new(
            self.time(record, RecordField::Start)?,
            self.time(record, RecordField::End)?,
        ))
    }

    /// Reads the fields that all work has, including a graph that is traced whole.
    #[inline]
    fn common_work(&self, record: RecordView, kind: WorkKind, name: Name) -> Decoded<Work> {
        let time = self.interval(record)?;
        let is_running = self.flush != Flush::Plain && time.end == 0;
        let (device, stream) =
            (device(record.u32(RecordField::Device)?), record.u32(RecordField::Stream)?);
        let graph = record.u32(RecordField::Graph)?;
        let call = record.u32(RecordField::Correlation)?;
        Ok(Work {
            timing: if is_running { Timing::Unfinished } else { Timing::Measured },
            correlation: if call == 0 { None } else { Some(correlation(call)) },
            context: record.u32(RecordField::Context)?,
            graph: if graph == 0 { None } else { Some(GraphNode::whole(graph)) },
            ..Work::new(kind, name, time, device, stream_id(stream))
        })
    }

    /// Reads the fields that kernels, copies and fills share.
    #[inline]
    fn work(
        &self,
        record: RecordView,
        kind: WorkKind,
        name: Name,
        args: SharedArgs,
    ) -> Decoded<Work> {
        const COPY_CHANNEL: u32 = 2;
        let mut work = self.common_work(record, kind, name)?;
        work.queue =
            match (record.u32(RecordField::Channel)?, record.u32(RecordField::ChannelType)?) {
                (_, 0) => Queue::Unknown,
                (channel, COPY_CHANNEL) => Queue::Copy(channel),
                (channel, _) => Queue::Compute(channel),
            };
        if let Some(graph) = &mut work.graph {
            graph.node = record.u64(RecordField::Node)?;
        }
        work.args.shared = Some(args);
        Ok(work)
    }

    #[inline]
    fn kernel(&mut self, record: RecordView, symbol: &[u8]) -> Decoded<Activity> {
        use RecordField::*;
        let launch = LaunchConfig {
            grid: [record.u32(GridX)?, record.u32(GridY)?, record.u32(GridZ)?],
            block: [record.u32(BlockX)?, record.u32(BlockY)?, record.u32(BlockZ)?],
            registers_per_thread: Some(record.u16(Registers)?.into()),
            static_shared_bytes: Some(record.u32(StaticShared)?),
            dynamic_shared_bytes: Some(record.u32(DynamicShared)?),
        };
        let ordinal = record.u32(Device)?;
        let shared = record.u32(SharedConfigured)?;
        let variant = u64::from(ordinal) << 32 | u64::from(shared);
        let kernel = self.kernels.get(symbol, Some(launch), variant, |args| {
            args.push(Arg::new("shared_mem_config_size", shared));
            if let Some(gpu) = self.gpus.iter().find(|gpu| gpu.device.id.ordinal == ordinal) {
                gpu.append_args(&launch, args);
            }
        });
        self.work(record, WorkKind::Kernel, kernel.name, kernel.args).map(Activity::Work)
    }

    /// Decodes the replay of a graph that is traced whole. It is placed on the GPU of its first
    /// node, or of its last node if the first runs on the host.
    fn whole_graph(&mut self, record: RecordView) -> Decoded<Activity> {
        const HOST: u32 = i32::MAX.cast_unsigned();
        let name = self.graph_names.get(record.u32(RecordField::Graph)?);
        let mut work = self.common_work(record, WorkKind::Kernel, name)?;
        if work.device.ordinal == HOST {
            work.device = device(record.u32(RecordField::EndDevice)?);
            work.context = record.u32(RecordField::EndContext)?;
        }
        if work.device.ordinal == HOST {
            // Both ends run on the host, and CUPTI does not say which GPU ran the nodes between
            // them.
            work.timing = Timing::Untimed;
        }
        Ok(Activity::Work(work))
    }

    /// Decodes a copy. For a copy between GPUs, `peers` has the source and the destination.
    fn copy(&mut self, record: RecordView, peers: Option<[u32; 2]>) -> Decoded<Activity> {
        let direction = transfer::direction(record.u8(RecordField::Subtype)?);
        let (source, destination) =
            (record.u8(RecordField::SourceMemory)?, record.u8(RecordField::Memory)?);
        let [from, to] = peers.unwrap_or([u32::MAX; 2]);
        let key = [u16::from_le_bytes([source, destination]).into(), from, to];
        self.transfer(record, WorkKind::Copy(direction), key, || {
            let args = match peers {
                Some(_) => {
                    vec![Arg::new("source_device", from), Arg::new("destination_device", to)]
                }
                None => Vec::new(),
            };
            (transfer::copy_name(direction, source.into(), destination.into()), args)
        })
    }

    fn fill(&mut self, record: RecordView) -> Decoded<Activity> {
        let (value, memory) =
            (record.u32(RecordField::FillValue)?, record.u16(RecordField::Memory)?);
        self.transfer(record, WorkKind::Fill, [memory.into(), value, 0], || {
            (transfer::fill_name(memory), vec![Arg::new("value", value)])
        })
    }

    /// Decodes a copy or a fill. `describe` makes its name and args, which are cached under `key`.
    fn transfer(
        &mut self,
        record: RecordView,
        kind: WorkKind,
        key: [u32; 3],
        describe: impl FnOnce() -> (String, Vec<Arg>),
    ) -> Decoded<Activity> {
        if self.transfers.len() > MAX_TRANSFER_SHAPES {
            self.transfers.clear();
        }
        let shape = self.transfers.entry((kind, key)).or_insert_with(|| {
            let (name, args) = describe();
            (name.into(), args.into())
        });
        let (name, args) = shape.clone();
        let bytes = Some(record.u64(RecordField::Bytes)?);
        Ok(Activity::Work(Work { bytes, ..self.work(record, kind, name, args)? }))
    }

    fn call(&self, record: RecordView, domain: usize) -> Decoded<Option<Activity>> {
        let thread = ThreadId(record.u32(RecordField::Thread)?);
        let Some(Some((name, role))) =
            self.calls[domain].get(record.u32(RecordField::Subtype)? as usize)
        else {
            return Ok(None);
        };
        let call = Call {
            correlation: Some(correlation(record.u32(RecordField::Correlation)?)),
            status: if *role == Role::Other { 0 } else { record.u32(RecordField::Status)? },
            ..Call::new(name.clone(), *role, thread, self.interval(record)?)
        };
        if self.own_thread == Some(thread) {
            return Ok(None);
        }
        Ok(Some(Activity::Host(HostEvent::Call(call))))
    }

    fn overhead(&mut self, record: RecordView) -> Decoded<Option<Activity>> {
        let kind = record.u32(RecordField::Subtype)?;
        let name = match (kind >> 16, kind & 0xffff) {
            (0, 1) => "Driver compiler",
            // This kind is the flushing of buffers. We cause it and not the program, and it goes on
            // after the program's work has ended.
            (1, 0) => return Ok(None),
            (2, 0) => "Instrumentation",
            (3, 0) => "Resource",
            (4, 0) => "Module loading",
            (5, 0) => "Lazy function loading",
            (6, 0) => "Command buffer full",
            (7, 0) => "Buffer request",
            (8, 0) => "Unified memory setup",
            _ => "Unknown overhead",
        };
        let place = Place::Overhead(self.names.get(b"CUPTI overhead"));
        let time = self.interval(record)?;
        let name = self.names.get(name.as_bytes());
        Ok(Some(Activity::Host(HostEvent::Slice(Slice::new(place, time, name, Args::default())))))
    }

    /// Returns a mark for the time at which the GPU reached an event, if CUPTI was asked for such
    /// times.
    fn event_on_device(&mut self, record: RecordView) -> Decoded<Option<Activity>> {
        if self.version < Version::CUDA_12_8 || record.u64(RecordField::Start)? == 0 {
            return Ok(None);
        }
        let args = vec![
            Arg::new("on_stream", record.u32(RecordField::Stream)?),
            Arg::new("correlation", record.u32(RecordField::Correlation)?),
        ];
        Ok(Some(Activity::Host(HostEvent::Mark {
            place: Place::Device(
                device(record.u32(RecordField::Device)?),
                self.names.get(b"Events"),
            ),
            time: self.time(record, RecordField::Start)?,
            name: self.names.get(b"Event reached"),
            category: None,
            args: args.into(),
        })))
    }

    fn allocation(&self, record: RecordView) -> Decoded<Option<Activity>> {
        let (address, bytes) = (record.u64(RecordField::Address)?, record.u64(RecordField::Bytes)?);
        if i64::try_from(bytes).is_err() {
            return Err(Malformed);
        }
        if bytes == MARKER_BYTES
            && graph_sampling::get().is_some_and(|sampling| sampling.is_marker_memory(address))
        {
            return Ok(None);
        }
        let device = device(record.u32(RecordField::Device)?);
        let call = Some(correlation(record.u32(RecordField::Correlation)?));
        let memory = transfer::memory_kind(record.u16(RecordField::Memory)?);
        let on_device = matches!(memory, "Device" | "Array");
        let change = match record.u32(RecordField::Subtype)? {
            1 if on_device => MemoryChange::Allocated { device, address, bytes, call },
            2 if on_device => MemoryChange::Freed { address, block: Some((device, bytes)), call },
            _ => return Ok(None),
        };
        let time = self.time(record, RecordField::Start)?;
        let event = MemoryEvent { time, thread: None, stack: None, change };
        Ok(Some(Activity::Host(HostEvent::Memory(event))))
    }
}

fn event_record(record: RecordView) -> Decoded<Activity> {
    let event = EventId(record.u32(RecordField::Event)?.into());
    let stream = stream_id(record.u32(RecordField::Stream)?);
    let call = correlation(record.u32(RecordField::Correlation)?);
    Ok(Activity::Dependency(call, Dependency::RecordEvent { event, stream }))
}

fn synchronization(record: RecordView) -> Decoded<Option<Activity>> {
    let event = EventId(record.u32(RecordField::Event)?.into());
    let stream = stream_id(record.u32(RecordField::Stream)?);
    let dependency = match record.u32(RecordField::Subtype)? {
        1 => Dependency::SynchronizeEvent(event),
        2 => Dependency::StreamWaitEvent { stream, event },
        3 => Dependency::SynchronizeStream(stream),
        4 => Dependency::SynchronizeContext {
            api: Api::Cuda,
            context: record.u32(RecordField::Context)?,
        },
        _ => return Ok(None),
    };
    Ok(Some(Activity::Dependency(correlation(record.u32(RecordField::Correlation)?), dependency)))
}

pub fn correlation(id: u32) -> CorrelationId {
    CorrelationId::new(Api::Cuda, id.into())
}

pub fn stream_id(id: u32) -> StreamId {
    StreamId::new(Api::Cuda, id.into())
}

pub fn device(ordinal: u32) -> DeviceId {
    DeviceId { api: Api::Cuda, ordinal }
}
