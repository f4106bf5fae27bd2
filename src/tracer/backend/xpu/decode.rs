//! Translates PTI's view records into activities. From PTI 0.12 to 1.2, records have only gained
//! fields at their ends, so the same offsets work for all those releases.

use super::gpus::GpusAndQueues;
use super::handles;
use super::in_flight::{LaunchInFlight, LaunchesInFlight};
use super::pti::API_GROUPS;
use crate::trace::activity::{
    Activity, Api, Arg, Args, Call, CorrelationId, Dependency, Direction, EventId, HostEvent,
    Interval, KernelCache, Name, NameCache, Place, Role, Slice, ThreadId, Timing, Work, WorkKind,
};
use crate::tracer::backend::CollectionSettings;
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::backend::registry::FunctionRegistry;

/// The values of `pti_view_kind`.
pub mod kind {
    pub const KERNEL: u32 = 1;
    pub const DRIVER_CALL: u32 = 3;
    pub const OVERHEAD: u32 = 5;
    pub const RUNTIME_CALL: u32 = 6;
    pub const EXTERNAL_ID: u32 = 7;
    pub const COPY: u32 = 8;
    pub const FILL: u32 = 9;
    pub const PEER_COPY: u32 = 10;
    pub const SYNCHRONIZATION: u32 = 11;
}

/// The values of `pti_view_synchronization_type`.
mod wait {
    pub const EXECUTION_BARRIER: u32 = 1;
    pub const MEMORY_BARRIER: u32 = 2;
    pub const EVENT: u32 = 4;
    pub const QUEUE: u32 = 6;
    pub const DEVICE: u32 = 7;
}

/// The offsets, in one kind of record, of the fields that all kinds of GPU work have.
struct WorkOffsets {
    queue: usize,
    name: usize,
    pci: usize,
    uuid: usize,
    correlation: usize,
    time: usize,
    bytes: Option<usize>,
}

const KERNEL: WorkOffsets =
    WorkOffsets { queue: 8, name: 24, pci: 64, uuid: 80, correlation: 56, time: 104, bytes: None };
const COPY: WorkOffsets = WorkOffsets {
    queue: 16,
    name: 32,
    pci: 40,
    uuid: 56,
    correlation: 80,
    time: 96,
    bytes: Some(120),
};
const PEER_COPY: WorkOffsets = WorkOffsets {
    queue: 16,
    name: 32,
    pci: 40,
    uuid: 72,
    correlation: 112,
    time: 128,
    bytes: Some(152),
};
const FILL: WorkOffsets = WorkOffsets {
    queue: 8,
    name: 24,
    pci: 32,
    uuid: 48,
    correlation: 72,
    time: 88,
    bytes: Some(112),
};

const SYNCHRONIZATIONS: [&str; 8] = [
    "Unknown synchronization",
    "Execution barrier",
    "Memory barrier",
    "Fence wait",
    "Event wait",
    "Command list wait",
    "Command queue wait",
    "Device wait",
];
const OVERHEADS: [&str; 6] =
    ["Unknown overhead", "Unknown overhead", "Resource", "Buffer flush", "Driver", "Collection"];
const MAX_EXTERNAL_IDS: usize = 64;

type Decoded<T = ()> = Result<T, Malformed>;

/// What the decoder needs to know about a function of Level Zero or SYCL.
#[derive(Clone)]
struct ApiFunction {
    name: Name,
    role: Role,
    is_wanted: bool,
    /// Whether the module `handles` logs the command list and event of each call.
    is_watched: bool,
}

/// Decodes the records of one session.
pub struct Decoder {
    pub in_flight: LaunchesInFlight,
    /// Our worker thread, whose own calls to Level Zero are left out of the trace.
    pub own_thread: Option<ThreadId>,
    /// The functions of each of the [`API_GROUPS`], indexed by their ids.
    functions: Vec<Vec<Option<ApiFunction>>>,
    gpus: GpusAndQueues,
    /// External ids that await their call, with its correlation id. They arrive just before it.
    external_ids: Vec<(u32, Arg)>,
    kernels: KernelCache,
    names: NameCache,
}

impl Decoder {
    pub fn new(registries: &[FunctionRegistry], collection: &CollectionSettings) -> Self {
        let functions = registries.iter().map(|registry| {
            let describe = |(id, is_wanted)| {
                let call = &registry.get(id)?.call;
                let is_watched = handles::is_watched(&call.name);
                Some(ApiFunction {
                    name: call.name.clone(),
                    role: call.role,
                    is_wanted,
                    is_watched,
                })
            };
            (0..).zip(registry.wanted(collection)).map(describe).collect()
        });
        Self {
            in_flight: LaunchesInFlight::default(),
            own_thread: None,
            functions: functions.collect(),
            gpus: GpusAndQueues::new(),
            external_ids: Vec::new(),
            kernels: KernelCache::default(),
            names: NameCache::default(),
        }
    }

    /// Appends what `record` says to `out`. `string` reads the text at an address in it.
    pub fn decode<'a>(
        &mut self,
        record: &[u8],
        string: impl Fn(u64) -> &'a [u8],
        out: &mut Vec<Activity>,
    ) -> Decoded {
        let record = RecordBytes(record);
        let (kind, layout) = match record.u32(0)? {
            kind::KERNEL => (WorkKind::Kernel, &KERNEL),
            kind::COPY => (WorkKind::Copy(direction(record.u32(4)?)), &COPY),
            kind::PEER_COPY => (WorkKind::Copy(Direction::PeerToPeer), &PEER_COPY),
            kind::FILL => (WorkKind::Fill, &FILL),
            kind::DRIVER_CALL | kind::RUNTIME_CALL => return self.call(record, out),
            kind::SYNCHRONIZATION => return self.synchronization(record, out),
            kind::EXTERNAL_ID => return self.external_id(record),
            kind::OVERHEAD => return self.overhead(record, out),
            _ => return Err(Malformed),
        };
        let name = string(record.u64(layout.name)?);
        let (name, args) = match kind {
            WorkKind::Kernel => {
                let kernel = self.kernels.get(name, None, 0, |_| {});
                (kernel.name, kernel.args.into())
            }
            _ => (self.names.get(name), Args::default()),
        };
        let device =
            self.gpus.device(record.array(layout.pci)?, record.array(layout.uuid)?, out)?;
        let (stream, device) = self.gpus.queue(record.u64(layout.queue)?, device);
        let number = record.u32(layout.correlation)?;
        self.in_flight.on_work(number);
        let work = Work {
            correlation: correlation(number),
            bytes: layout.bytes.map(|offset| record.u64(offset)).transpose()?,
            args,
            ..Work::new(kind, name, record.interval(layout.time)?, device, stream)
        };
        self.gpus.submit(work, out);
        Ok(())
    }

    /// Appends a placeholder for each launch whose work PTI has not reported.
    pub fn give_up_on_work_in_flight(&mut self, out: &mut Vec<Activity>) {
        self.gpus.release_held_work(out);
        for (number, launch) in self.in_flight.take_all() {
            let name = self.names.get(format!("(unfinished {})", launch.kind.name()).as_bytes());
            let (stream, device) = self.gpus.queue(launch.list, None);
            out.push(Activity::Work(Work {
                correlation: correlation(number),
                timing: Timing::Unfinished,
                ..Work::new(launch.kind, name, Interval::new(0, 0), device, stream)
            }));
        }
    }

    fn function(&self, group: u32, id: u32) -> Option<&ApiFunction> {
        let group = API_GROUPS.iter().position(|&known| known == group)?;
        self.functions.get(group)?.get(id as usize)?.as_ref()
    }

    fn call(&mut self, record: RecordBytes, out: &mut Vec<Activity>) -> Decoded {
        let time = record.interval(8)?;
        let group = record.u32(24)?;
        let id = record.u32(28)?;
        let thread = ThreadId(record.u32(36)?);
        let number = record.u32(40)?;
        // For a SYCL call, PTI 0.17 leaves here whatever was on its stack.
        let status = if record.u32(0)? == kind::DRIVER_CALL { record.u32(44)? } else { 0 };
        let external_ids = self.external_ids.extract_if(.., |(call, _)| *call == number);
        let args = Vec::from_iter(external_ids.map(|(_, arg)| arg)).into();
        // A call that PTI cannot name may still be a launch, which its correlation id will show.
        let function = self.function(group, id).cloned().unwrap_or_else(|| ApiFunction {
            name: self.names.get(b"(unnamed call)"),
            role: Role::Other,
            is_wanted: true,
            is_watched: false,
        });
        let call = Call {
            correlation: correlation(number),
            status,
            args,
            ..Call::new(function.name, function.role, thread, time)
        };
        if function.is_watched {
            self.follow_handles(&call, number, out);
        }
        if !function.is_wanted || self.own_thread == Some(thread) {
            return Ok(());
        }
        // PTI gives no thread for a SYCL memory call that launches nothing, such as an allocation.
        let event = if thread.0 == 0 {
            let place = Place::Process(self.names.get(b"SYCL calls of unknown threads"));
            HostEvent::Slice(Slice::new(place, time, call.name, call.args))
        } else {
            HostEvent::Call(call)
        };
        out.push(Activity::Host(event));
        Ok(())
    }

    /// Notes what a call on a command list launched, signalled or waited for.
    fn follow_handles(&mut self, call: &Call, number: u32, out: &mut Vec<Activity>) {
        let handles = handles::take(call.thread, call.time);
        if call.status != 0 {
            return;
        }
        if let Some(kind) = launched_by(call) {
            let list = handles.map_or(0, |handles| handles.list);
            self.in_flight.on_launch(number, LaunchInFlight { kind, at: call.time.start, list });
        }
        let (Some(handles), Some(correlation)) = (handles, call.correlation) else { return };
        let dependency = if call.role == Role::SynchronizeStream {
            Dependency::SynchronizeStream(self.gpus.queue(handles.list, None).0)
        } else if handles.event != 0 {
            let stream = self.gpus.queue(handles.list, None).0;
            Dependency::RecordEvent { event: EventId(handles.event), stream }
        } else {
            return;
        };
        // The dependency is a record of its own and not a field of the call, because an enclosing
        // SYCL call has the same correlation id, and the work is attributed to that one.
        out.push(Activity::Dependency(correlation, dependency));
    }

    fn external_id(&mut self, record: RecordBytes) -> Decoded {
        let name = match record.u32(16)? {
            custom @ 3..=5 => format!("external_id_{}", custom - 2),
            _ => "external_id".to_owned(),
        };
        if self.external_ids.len() == MAX_EXTERNAL_IDS {
            self.external_ids.remove(0);
        }
        self.external_ids.push((record.u32(4)?, Arg::new(&name, record.u64(8)?)));
        Ok(())
    }

    fn synchronization(&mut self, record: RecordBytes, out: &mut Vec<Activity>) -> Decoded {
        let kind = record.u32(4)?;
        let queue = record.u64(16)?;
        let event = record.u64(24)?;
        let time = record.interval(32)?;
        let thread = ThreadId(record.u32(48)?);
        let correlation = correlation(record.u32(52)?);
        let mut args = vec![
            Arg::new("context_handle", record.u64(8)?),
            Arg::new("queue_handle", queue),
            Arg::new("event_handle", event),
            Arg::new("wait_events", record.u32(56)?),
            Arg::new("return_code", record.u32(60)?),
        ];
        if let Some(function) = self.function(record.u32(68)?, record.u32(64)?) {
            args.push(Arg::new("api", function.name.clone()));
        }
        let name = self
            .names
            .get(SYNCHRONIZATIONS.get(kind as usize).unwrap_or(&SYNCHRONIZATIONS[0]).as_bytes());
        if matches!(kind, wait::EXECUTION_BARRIER | wait::MEMORY_BARRIER) {
            let (stream, device) = self.gpus.queue(queue, None);
            let barrier = Work::new(WorkKind::Barrier, name, time, device, stream);
            self.gpus.submit(Work { correlation, args: args.into(), ..barrier }, out);
            return Ok(());
        }
        // The record of a wait for a command list names no queue, so `follow_handles` handles it.
        let dependency = match kind {
            wait::EVENT => Some(Dependency::SynchronizeEvent(EventId(event))),
            wait::QUEUE => Some(Dependency::SynchronizeStream(self.gpus.queue(queue, None).0)),
            // The record does not name the device, so it is known only if there is just one.
            wait::DEVICE if self.gpus.count() == 1 => {
                Some(Dependency::SynchronizeContext { api: Api::LevelZero, context: 0 })
            }
            _ => None,
        };
        if let (Some(call), Some(dependency)) = (correlation, dependency) {
            out.push(Activity::Dependency(call, dependency));
        }
        out.push(Activity::Host(HostEvent::Slice(Slice::new(
            Place::Thread(thread),
            time,
            name,
            args.into(),
        ))));
        Ok(())
    }

    fn overhead(&mut self, record: RecordBytes, out: &mut Vec<Activity>) -> Decoded {
        let name = self
            .names
            .get(OVERHEADS.get(record.u32(48)? as usize).unwrap_or(&OVERHEADS[0]).as_bytes());
        // PTI sums many short costs into one record.
        let args = vec![Arg::new("count", record.u64(32)?), Arg::new("total_ns", record.u64(40)?)];
        let place = Place::Overhead(self.names.get(b"PTI overhead"));
        out.push(Activity::Host(HostEvent::Slice(Slice::new(
            place,
            record.interval(8)?,
            name,
            args.into(),
        ))));
        Ok(())
    }
}

fn launched_by(call: &Call) -> Option<WorkKind> {
    match call.role {
        Role::LaunchKernel => Some(WorkKind::Kernel),
        Role::Transfer if call.name.ends_with("Fill") => Some(WorkKind::Fill),
        Role::Transfer => Some(WorkKind::Copy(Direction::Unknown)),
        _ => None,
    }
}

/// Decodes a `pti_view_memcpy_type`, which is 4 × source + destination. Each of those is 0 for
/// unknown, 1 for host, 2 for device, or 3 for shared memory.
fn direction(copy_type: u32) -> Direction {
    const ON_DEVICE: u32 = 2;
    match (copy_type / 4 >= ON_DEVICE, copy_type % 4 >= ON_DEVICE) {
        _ if copy_type > 15 => Direction::Unknown,
        (false, false) => Direction::HostToHost,
        (false, true) => Direction::HostToDevice,
        (true, false) => Direction::DeviceToHost,
        (true, true) => Direction::DeviceToDevice,
    }
}

fn correlation(id: u32) -> Option<CorrelationId> {
    if id == 0 { None } else { Some(CorrelationId::new(Api::LevelZero, id.into())) }
}
