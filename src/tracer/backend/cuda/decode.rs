//! CUPTI's activity records to ours.

use rustc_hash::FxHashMap;

use super::cupti::Version;
use super::gpu::Gpu;
use super::layout::{Field, Fields, Layouts, kind};
use super::leak::Kernels;
use super::older_graphs::OlderGraphs;
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Dependency, DeviceId, EventId, GraphNames,
    GraphNode, HostEvent, Interval, KernelCache, Launch, Name, NameCache, Nanos, Place, Queue,
    Role, SharedArgs, Slice, StreamId, ThreadId, Timing, Work, WorkKind, transfer,
};
use crate::tracer::backend::record::Malformed;
use crate::tracer::backend::registry::Registry;
use crate::tracer::backend::{Collection, HostCalls};

const MAX_TRANSFER_SHAPES: usize = 1024;

type Decoded<T = ()> = Result<T, Malformed>;

/// Why CUPTI is handing records over. In a forced flush, work without an end has not finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    Plain,
    /// The recording goes on, so unfinished work cannot be drawn as lasting until its end.
    ForcedMidway,
    ForcedAtEnd,
}

/// What was decoded since this was last taken.
#[derive(Default)]
pub struct Tally {
    pub kernels: Kernels,
    /// Graph nodes that were left out, because they may never have run.
    pub untimed_nodes: u64,
    pub lost_in_flight: u64,
}

pub struct Decoder {
    version: Version,
    gpus: Vec<Gpu>,
    /// The calls to record, by id: the driver's, then the runtime's.
    calls: [Vec<Option<(Name, Role)>>; 2],
    /// Calls that gpufetto itself makes on this thread are left out.
    pub own_thread: Option<ThreadId>,
    pub flush: Flush,
    pub older_graphs: OlderGraphs,
    pub tally: Tally,
    /// How far the records' clock is ahead of ours.
    pub clock_lead: Nanos,
    kernels: KernelCache,
    graph_names: GraphNames,
    transfers: FxHashMap<(WorkKind, [u32; 3]), (Name, SharedArgs)>,
    names: NameCache,
}

impl Decoder {
    pub fn new(version: Version, registries: [&Registry; 2], collection: &Collection) -> Self {
        let calls = registries.map(|registry| {
            let wanted = (0..).zip(registry.wanted(collection));
            let call =
                |id| registry.get(id).map(|known| (known.call.name.clone(), known.call.role));
            let uses_records = collection.host_calls == HostCalls::Records;
            wanted.map(|(id, wanted)| call(id).filter(|_| wanted && uses_records)).collect()
        });
        Self {
            version,
            gpus: Vec::new(),
            calls,
            own_thread: None,
            flush: Flush::Plain,
            older_graphs: OlderGraphs::default(),
            tally: Tally::default(),
            clock_lead: 0,
            kernels: KernelCache::default(),
            graph_names: GraphNames::default(),
            transfers: FxHashMap::default(),
            names: NameCache::default(),
        }
    }

    pub fn set_gpus(&mut self, gpus: Vec<Gpu>) {
        self.gpus = gpus;
        self.kernels = KernelCache::default();
    }

    /// Appends what `record` says to `out`. `string` reads the text at an address in it.
    #[inline]
    pub fn decode<'a>(
        &mut self,
        record: &[u8],
        layouts: &Layouts,
        string: impl Fn(u64) -> &'a [u8],
        out: &mut Vec<Activity>,
    ) -> Decoded {
        let (kind, record) = layouts.open(record)?;
        let activity = match kind {
            kind::KERNEL => Some(self.kernel(record, string(record.u64(Field::Symbol)?))?),
            kind::COPY => Some(self.copy(record, None)?),
            kind::PEER_COPY => {
                let source = record.u32(Field::SourceDevice)?;
                Some(self.copy(record, Some([source, record.u32(Field::DestinationDevice)?]))?)
            }
            kind::FILL => Some(self.fill(record)?),
            kind::WHOLE_GRAPH => Some(self.whole_graph(record)?),
            kind::DRIVER_CALL => self.call(record, 0)?,
            kind::RUNTIME_CALL => self.call(record, 1)?,
            kind::OVERHEAD => self.overhead(record)?,
            kind::SYNCHRONIZATION => synchronization(record)?,
            kind::EVENT => {
                out.extend(self.event_on_device(record)?);
                Some(event_record(record)?)
            }
            kind::MEMORY => self.allocation(record)?,
            _ => return Err(Malformed),
        };
        match activity {
            Some(Activity::Work(work)) if !self.admit(&work) => {}
            activity => out.extend(activity),
        }
        Ok(())
    }

    /// Counts `work`, and returns whether it goes into the trace.
    #[inline]
    fn admit(&mut self, work: &Work) -> bool {
        let (is_node, is_kernel) = (work.graph.is_some(), work.kind == WorkKind::Kernel);
        self.tally.kernels.graph_nodes += u64::from(is_node);
        self.tally.kernels.launched += u64::from(is_kernel && !is_node);
        let is_of_older_graph = work.graph.is_some_and(|node| self.older_graphs.note(node));
        if work.timing != Timing::Unfinished {
            true
        } else if is_of_older_graph && work.time.start == 0 {
            // It may be in a branch that was not taken.
            self.tally.untimed_nodes += 1;
            false
        } else {
            self.tally.lost_in_flight += u64::from(self.flush == Flush::ForcedMidway);
            self.flush == Flush::ForcedAtEnd
        }
    }

    /// 0, which stands for no time, stays 0.
    #[inline]
    fn time(&self, record: Fields, field: Field) -> Decoded<Nanos> {
        Ok(record.u64(field)?.saturating_sub(self.clock_lead))
    }

    #[inline]
    fn interval(&self, record: Fields) -> Decoded<Interval> {
        Ok(Interval::new(self.time(record, Field::Start)?, self.time(record, Field::End)?))
    }

    /// What a whole graph has in common with other work.
    #[inline]
    fn bare_work(&self, record: Fields, kind: WorkKind, name: Name) -> Decoded<Work> {
        let time = self.interval(record)?;
        let is_running = self.flush != Flush::Plain && time.end == 0;
        let (device, stream) = (device(record.u32(Field::Device)?), record.u32(Field::Stream)?);
        let graph = record.u32(Field::Graph)?;
        Ok(Work {
            timing: if is_running { Timing::Unfinished } else { Timing::Measured },
            correlation: Some(record.u32(Field::Correlation)?)
                .filter(|&id| id != 0)
                .map(correlation),
            context: record.u32(Field::Context)?,
            graph: (graph != 0).then_some(GraphNode::whole(graph)),
            ..Work::new(kind, name, time, device, stream_id(stream))
        })
    }

    #[inline]
    fn work(&self, record: Fields, kind: WorkKind, name: Name, args: SharedArgs) -> Decoded<Work> {
        const COPY_CHANNEL: u32 = 2;
        let mut work = self.bare_work(record, kind, name)?;
        work.queue = match (record.u32(Field::Channel)?, record.u32(Field::ChannelType)?) {
            (_, 0) => Queue::Unknown,
            (channel, COPY_CHANNEL) => Queue::Copy(channel),
            (channel, _) => Queue::Compute(channel),
        };
        if let Some(graph) = &mut work.graph {
            graph.node = record.u64(Field::Node)?;
        }
        work.args.shared = Some(args);
        Ok(work)
    }

    #[inline]
    fn kernel(&mut self, record: Fields, symbol: &[u8]) -> Decoded<Activity> {
        use Field::*;
        let launch = Launch {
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

    /// It goes on the GPU of its first node, or of its last if the first runs on the host.
    fn whole_graph(&mut self, record: Fields) -> Decoded<Activity> {
        const HOST: u32 = i32::MAX.cast_unsigned();
        let name = self.graph_names.get(record.u32(Field::Graph)?);
        let mut work = self.bare_work(record, WorkKind::Kernel, name)?;
        if work.device.ordinal == HOST {
            work.device = device(record.u32(Field::EndDevice)?);
            work.context = record.u32(Field::EndContext)?;
        }
        if work.device.ordinal == HOST {
            // CUPTI does not say which GPU ran the nodes between.
            work.timing = Timing::Untimed;
        }
        Ok(Activity::Work(work))
    }

    fn copy(&mut self, record: Fields, peers: Option<[u32; 2]>) -> Decoded<Activity> {
        let direction = transfer::direction(record.u8(Field::Sort)?);
        let (source, destination) = (record.u8(Field::SourceMemory)?, record.u8(Field::Memory)?);
        let [from, to] = peers.unwrap_or([u32::MAX; 2]);
        let key = [u16::from_le_bytes([source, destination]).into(), from, to];
        self.transfer(record, WorkKind::Copy(direction), key, || {
            let peers = peers
                .map(|_| [Arg::new("source_device", from), Arg::new("destination_device", to)]);
            let name = transfer::copy_name(direction, source.into(), destination.into());
            (name, peers.into_iter().flatten().collect())
        })
    }

    fn fill(&mut self, record: Fields) -> Decoded<Activity> {
        let (value, memory) = (record.u32(Field::FillValue)?, record.u16(Field::Memory)?);
        self.transfer(record, WorkKind::Fill, [memory.into(), value, 0], || {
            (transfer::fill_name(memory), vec![Arg::new("value", value)])
        })
    }

    fn transfer(
        &mut self,
        record: Fields,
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
        let bytes = Some(record.u64(Field::Bytes)?);
        Ok(Activity::Work(Work { bytes, ..self.work(record, kind, name, args)? }))
    }

    fn call(&self, record: Fields, domain: usize) -> Decoded<Option<Activity>> {
        let thread = ThreadId(record.u32(Field::Thread)?);
        let Some(Some((name, role))) = self.calls[domain].get(record.u32(Field::Sort)? as usize)
        else {
            return Ok(None);
        };
        let call = Call {
            correlation: Some(correlation(record.u32(Field::Correlation)?)),
            status: if *role == Role::Other { 0 } else { record.u32(Field::Status)? },
            ..Call::new(name.clone(), *role, thread, self.interval(record)?)
        };
        Ok((self.own_thread != Some(thread)).then_some(Activity::Host(HostEvent::Call(call))))
    }

    fn overhead(&mut self, record: Fields) -> Decoded<Option<Activity>> {
        let kind = record.u32(Field::Sort)?;
        let name = match (kind >> 16, kind & 0xffff) {
            (0, 1) => "Driver compiler",
            // Handing records to us is none of the program's doing, and goes on after its work.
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

    /// When the GPU reached an event, if it was asked to say.
    fn event_on_device(&mut self, record: Fields) -> Decoded<Option<Activity>> {
        if self.version < Version::CUDA_12_8 || record.u64(Field::Start)? == 0 {
            return Ok(None);
        }
        let args = vec![
            Arg::new("on_stream", record.u32(Field::Stream)?),
            Arg::new("correlation", record.u32(Field::Correlation)?),
        ];
        Ok(Some(Activity::Host(HostEvent::Mark {
            place: Place::Device(device(record.u32(Field::Device)?), self.names.get(b"Events")),
            time: self.time(record, Field::Start)?,
            name: self.names.get(b"Event reached"),
            category: None,
            args: args.into(),
        })))
    }

    fn allocation(&self, record: Fields) -> Decoded<Option<Activity>> {
        let size = i64::try_from(record.u64(Field::Bytes)?).map_err(|_| Malformed)?;
        let memory = transfer::memory_kind(record.u16(Field::Memory)?);
        let on_device = matches!(memory, "Device" | "Array");
        let bytes = match record.u32(Field::Sort)? {
            1 if on_device => size,
            2 if on_device => -size,
            _ => return Ok(None),
        };
        let (time, device) = (self.time(record, Field::Start)?, device(record.u32(Field::Device)?));
        Ok(Some(Activity::Host(HostEvent::Allocation { time, device, bytes })))
    }
}

fn event_record(record: Fields) -> Decoded<Activity> {
    let event = EventId(record.u32(Field::Event)?.into());
    let stream = stream_id(record.u32(Field::Stream)?);
    let call = correlation(record.u32(Field::Correlation)?);
    Ok(Activity::Dependency(call, Dependency::RecordEvent { event, stream }))
}

fn synchronization(record: Fields) -> Decoded<Option<Activity>> {
    let event = EventId(record.u32(Field::Event)?.into());
    let stream = stream_id(record.u32(Field::Stream)?);
    let dependency = match record.u32(Field::Sort)? {
        1 => Dependency::SynchronizeEvent(event),
        2 => Dependency::StreamWaitEvent { stream, event },
        3 => Dependency::SynchronizeStream(stream),
        4 => {
            Dependency::SynchronizeContext { api: Api::Cuda, context: record.u32(Field::Context)? }
        }
        _ => return Ok(None),
    };
    Ok(Some(Activity::Dependency(correlation(record.u32(Field::Correlation)?), dependency)))
}

pub fn correlation(id: u32) -> CorrelationId {
    CorrelationId::new(Api::Cuda, id.into())
}

pub fn stream_id(id: u32) -> StreamId {
    StreamId::new(Api::Cuda, id.into())
}

fn device(ordinal: u32) -> DeviceId {
    DeviceId { api: Api::Cuda, ordinal }
}
