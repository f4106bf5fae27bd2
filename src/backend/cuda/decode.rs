//! CUPTI's activity records to ours.

use rustc_hash::FxHashMap;

use super::cupti::Version;
use super::gpu::Gpu;
use super::layout::{self, WorkLayout, kind};
use crate::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Dependency, DeviceId, EventId, GraphNode,
    HostEvent, KernelCache, Launch, Name, NameCache, Place, Queue, Role, SharedArgs, Slice,
    StreamId, ThreadId, Timing, Work, WorkKind, transfer,
};
use crate::backend::record::{Malformed, Record};
use crate::backend::registry::Registry;
use crate::backend::{Collection, HostCalls};

const MAX_TRANSFER_SHAPES: usize = 1024;

type Decoded<T = ()> = Result<T, Malformed>;

pub struct Decoder {
    version: Version,
    gpus: Vec<Gpu>,
    /// The calls to record, by id: the driver's, then the runtime's.
    calls: [Vec<Option<(Name, Role)>>; 2],
    /// Calls that gpufetto itself makes on this thread are left out.
    pub own_thread: Option<ThreadId>,
    /// During a forced flush, work without an end is still running.
    pub forced: bool,
    kernels: KernelCache,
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
            forced: false,
            kernels: KernelCache::default(),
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
        string: impl Fn(u64) -> &'a [u8],
        out: &mut Vec<Activity>,
    ) -> Decoded {
        let record = Record(record);
        let activity = match record.u32(0)? {
            kind::KERNEL => Some(self.kernel(record, string(record.u64(layout::kernel::NAME)?))?),
            kind::COPY => Some(self.copy(record, &layout::TRANSFER, None)?),
            kind::PEER_COPY => {
                let source = record.u32(layout::transfer::SOURCE_DEVICE)?;
                let destination = record.u32(layout::transfer::DESTINATION_DEVICE)?;
                Some(self.copy(record, &layout::PEER_COPY, Some([source, destination]))?)
            }
            kind::FILL => Some(self.fill(record)?),
            kind::DRIVER_CALL => self.call(record, 0)?,
            kind::RUNTIME_CALL => self.call(record, 1)?,
            kind::OVERHEAD => self.overhead(record)?,
            kind::SYNCHRONIZATION => synchronization(record)?,
            kind::EVENT => {
                out.extend(self.event_on_device(record)?);
                Some(event_record(record)?)
            }
            kind::MEMORY => allocation(record)?,
            _ => return Err(Malformed),
        };
        out.extend(activity);
        Ok(())
    }

    #[inline]
    fn work(
        &self,
        record: Record,
        at: &WorkLayout,
        kind: WorkKind,
        name: Name,
        args: SharedArgs,
    ) -> Decoded<Work> {
        const COPY_CHANNEL: u32 = 2;
        let time = record.interval(at.time)?;
        let [ordinal, context, stream] = record.dimensions(at.place)?;
        let graph = record.u32(at.graph)?;
        let node = record.u64(at.graph_node)?;
        let queue = match (record.u32(at.channel)?, record.u32(at.channel + 4)?) {
            (_, 0) => Queue::Unknown,
            (channel, COPY_CHANNEL) => Queue::Copy(channel),
            (channel, _) => Queue::Compute(channel),
        };
        Ok(Work {
            kind,
            name,
            time,
            timing: if self.forced && time.end == 0 {
                Timing::Unfinished
            } else {
                Timing::Measured
            },
            correlation: Some(record.u32(at.correlation)?).filter(|&id| id != 0).map(correlation),
            device: device(ordinal),
            context,
            stream: stream_id(stream),
            queue,
            graph: (graph != 0).then_some(GraphNode { graph, node }),
            bytes: None,
            args: args.into(),
        })
    }

    #[inline]
    fn kernel(&mut self, record: Record, symbol: &[u8]) -> Decoded<Activity> {
        use layout::kernel::*;
        let launch = Launch {
            grid: record.dimensions(GRID)?,
            block: record.dimensions(BLOCK)?,
            registers_per_thread: Some(record.u16(REGISTERS)?.into()),
            static_shared_bytes: Some(record.u32(STATIC_SHARED)?),
            dynamic_shared_bytes: Some(record.u32(DYNAMIC_SHARED)?),
        };
        let ordinal = record.u32(layout::KERNEL.place)?;
        let shared = record.u32(SHARED_CONFIGURED)?;
        let variant = u64::from(ordinal) << 32 | u64::from(shared);
        let kernel = self.kernels.get(symbol, Some(launch), variant, |args| {
            args.push(Arg::new("shared_mem_config_size", shared));
            if let Some(gpu) = self.gpus.iter().find(|gpu| gpu.device.id.ordinal == ordinal) {
                gpu.append_args(&launch, args);
            }
        });
        self.work(record, &layout::KERNEL, WorkKind::Kernel, kernel.name, kernel.args)
            .map(Activity::Work)
    }

    fn copy(
        &mut self,
        record: Record,
        at: &WorkLayout,
        peers: Option<[u32; 2]>,
    ) -> Decoded<Activity> {
        let [copy_kind, source, destination] = record.array(layout::transfer::KINDS)?;
        let direction = transfer::direction(copy_kind);
        let [from, to] = peers.unwrap_or([u32::MAX; 2]);
        let key = [u16::from_le_bytes([source, destination]).into(), from, to];
        self.transfer(record, at, WorkKind::Copy(direction), key, || {
            let peers = peers
                .map(|_| [Arg::new("source_device", from), Arg::new("destination_device", to)]);
            let name = transfer::copy_name(direction, source.into(), destination.into());
            (name, peers.into_iter().flatten().collect())
        })
    }

    fn fill(&mut self, record: Record) -> Decoded<Activity> {
        let value = record.u32(layout::transfer::FILL_VALUE)?;
        let memory = record.u16(layout::transfer::FILL_MEMORY)?;
        self.transfer(record, &layout::TRANSFER, WorkKind::Fill, [memory.into(), value, 0], || {
            (transfer::fill_name(memory), vec![Arg::new("value", value)])
        })
    }

    fn transfer(
        &mut self,
        record: Record,
        at: &WorkLayout,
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
        let bytes = Some(record.u64(layout::transfer::BYTES)?);
        Ok(Activity::Work(Work { bytes, ..self.work(record, at, kind, name, args)? }))
    }

    fn call(&self, record: Record, domain: usize) -> Decoded<Option<Activity>> {
        use layout::call::*;
        let thread = ThreadId(record.u32(THREAD)?);
        let Some(Some((name, role))) = self.calls[domain].get(record.u32(ID)? as usize) else {
            return Ok(None);
        };
        let call = Call {
            correlation: Some(correlation(record.u32(CORRELATION)?)),
            status: if *role == Role::Other { 0 } else { record.u32(STATUS)? },
            ..Call::new(name.clone(), *role, thread, record.interval(TIME)?)
        };
        Ok((self.own_thread != Some(thread)).then_some(Activity::Host(HostEvent::Call(call))))
    }

    fn overhead(&mut self, record: Record) -> Decoded<Option<Activity>> {
        let kind = record.u32(layout::overhead::KIND)?;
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
        let time = record.interval(layout::overhead::TIME)?;
        let name = self.names.get(name.as_bytes());
        Ok(Some(Activity::Host(HostEvent::Slice(Slice::new(place, time, name, Args::default())))))
    }

    /// When the GPU reached an event, if it was asked to say.
    fn event_on_device(&mut self, record: Record) -> Decoded<Option<Activity>> {
        use layout::event::*;
        if self.version < Version::CUDA_12_8 || record.u64(DEVICE_TIME)? == 0 {
            return Ok(None);
        }
        let args = vec![
            Arg::new("on_stream", record.u32(STREAM)?),
            Arg::new("correlation", record.u32(CORRELATION)?),
        ];
        Ok(Some(Activity::Host(HostEvent::Mark {
            place: Place::Device(device(record.u32(DEVICE)?), self.names.get(b"Events")),
            time: record.u64(DEVICE_TIME)?,
            name: self.names.get(b"Event reached"),
            category: None,
            args: args.into(),
        })))
    }
}

fn event_record(record: Record) -> Decoded<Activity> {
    use layout::event::*;
    let event = EventId(record.u32(ID)?.into());
    let stream = stream_id(record.u32(STREAM)?);
    let call = correlation(record.u32(CORRELATION)?);
    Ok(Activity::Dependency(call, Dependency::RecordEvent { event, stream }))
}

fn synchronization(record: Record) -> Decoded<Option<Activity>> {
    use layout::synchronization::*;
    let event = EventId(record.u32(EVENT)?.into());
    let stream = stream_id(record.u32(STREAM)?);
    let dependency = match record.u32(TYPE)? {
        1 => Dependency::SynchronizeEvent(event),
        2 => Dependency::StreamWaitEvent { stream, event },
        3 => Dependency::SynchronizeStream(stream),
        4 => Dependency::SynchronizeContext { api: Api::Cuda, context: record.u32(CONTEXT)? },
        _ => return Ok(None),
    };
    Ok(Some(Activity::Dependency(correlation(record.u32(CORRELATION)?), dependency)))
}

fn allocation(record: Record) -> Decoded<Option<Activity>> {
    use layout::memory::*;
    let size = i64::try_from(record.u64(BYTES)?).map_err(|_| Malformed)?;
    let on_device = matches!(transfer::memory_kind(record.u16(KIND)?), "Device" | "Array");
    let bytes = match record.u32(OPERATION)? {
        1 if on_device => size,
        2 if on_device => -size,
        _ => return Ok(None),
    };
    let time = record.u64(TIME)?;
    let device = device(record.u32(DEVICE)?);
    Ok(Some(Activity::Host(HostEvent::Allocation { time, device, bytes })))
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
