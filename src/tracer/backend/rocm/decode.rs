//! Translates the SDK's dispatch and copy records into GPU work. The fields that we read have the
//! same offsets in every release from ROCm 6.2 on, and each record starts with its size.

use super::agent::Agent;
use super::sdk::record_kind;
use super::symbols::KernelSymbol;
use super::tag::{self, LaunchTag};
use crate::trace::activity::{
    Api, Arg, CorrelationId, Direction, KernelCache, LaunchConfig, Name, NameCache, Queue,
    StreamId, Work, WorkKind,
};
use crate::tracer::backend::record::{Malformed, RecordBytes};

// These are the offsets of the fields that both kinds of record have.
const OPERATION: usize = 12;
const CORRELATION: usize = 16;
const TAG: usize = 24;
const TIME: usize = 40;

mod dispatch {
    pub const AGENT: usize = 64;
    pub const QUEUE: usize = 72;
    pub const KERNEL: usize = 80;
    pub const SCRATCH_BYTES: usize = 96;
    pub const SHARED_BYTES: usize = 100;
    pub const WORKGROUP: usize = 104;
    pub const GRID: usize = 116;
}

mod copy {
    pub const DESTINATION: usize = 56;
    pub const SOURCE: usize = 64;
    pub const BYTES: usize = 72;
}

/// The stream of work that no HIP call launched is unknown. Such work is shown on a stream whose
/// number is this plus the number of its hardware queue.
const NO_STREAM: u64 = 1_000_000;

pub(super) fn epoch(record: RecordBytes) -> Result<u8, Malformed> {
    record.u64(TAG).map(tag::epoch)
}

/// Decodes records, and caches the names and arguments that repeat from one to the next.
pub struct Decoder {
    gpus: Vec<Agent>,
    kernels: KernelCache,
    names: NameCache,
}

impl Decoder {
    pub fn new(gpus: Vec<Agent>) -> Self {
        Self { gpus, kernels: KernelCache::default(), names: NameCache::default() }
    }

    /// Decodes one record. `symbol` looks a kernel up by its id.
    pub fn decode(
        &mut self,
        kind: u32,
        record: &[u8],
        symbol: impl Fn(u64) -> Option<KernelSymbol>,
    ) -> Result<Work, Malformed> {
        let record = RecordBytes(record);
        match kind {
            record_kind::DISPATCH => self.dispatch(record, symbol(record.u64(dispatch::KERNEL)?)),
            record_kind::COPY => self.copy(record),
            _ => Err(Malformed),
        }
    }

    fn dispatch(
        &mut self,
        record: RecordBytes,
        symbol: Option<KernelSymbol>,
    ) -> Result<Work, Malformed> {
        let gpu = self
            .gpus
            .iter()
            .position(|gpu| Ok(gpu.handle) == record.u64(dispatch::AGENT))
            .ok_or(Malformed)?;
        let launch = LaunchConfig {
            registers_per_thread: symbol.as_ref().map(|symbol| symbol.registers),
            static_shared_bytes: Some(record.u32(dispatch::SHARED_BYTES)?),
            ..LaunchConfig::from_threads(
                record.dimensions(dispatch::GRID)?,
                record.dimensions(dispatch::WORKGROUP)?,
            )
        };
        let scratch = record.u32(dispatch::SCRATCH_BYTES)?;
        let name = symbol.as_ref().map_or(&[][..], |symbol| &symbol.name);
        let kernel =
            self.kernels.get(name, Some(launch), (gpu as u64) << 32 | u64::from(scratch), |args| {
                args.push(Arg::new("local_mem_per_thread", scratch));
                if let Some(architecture) = self.gpus[gpu].device.architecture.as_deref() {
                    args.push(Arg::new("arch", architecture));
                }
            });
        let queue = Queue::Compute(record.u64(dispatch::QUEUE)? as u32);
        Ok(Work {
            args: kernel.args.into(),
            ..self.work(record, WorkKind::Kernel, kernel.name, gpu, queue)?
        })
    }

    fn copy(&mut self, record: RecordBytes) -> Result<Work, Malformed> {
        let gpu_at = |offset| self.gpus.iter().position(|gpu| Ok(gpu.handle) == record.u64(offset));
        let source = gpu_at(copy::SOURCE);
        let destination = gpu_at(copy::DESTINATION);
        let (direction, name): (_, &[u8]) = match record.u32(OPERATION)? {
            1 => (Direction::HostToHost, b"Memcpy HtoH"),
            2 => (Direction::HostToDevice, b"Memcpy HtoD"),
            3 => (Direction::DeviceToHost, b"Memcpy DtoH"),
            4 if source != destination => (Direction::PeerToPeer, b"Memcpy PtoP"),
            4 => (Direction::DeviceToDevice, b"Memcpy DtoD"),
            _ => (Direction::Unknown, b"Memcpy"),
        };
        let name = self.names.get(name);
        let gpu = source.or(destination).unwrap_or(0);
        let work = self.work(record, WorkKind::Copy(direction), name, gpu, Queue::Copy(0))?;
        Ok(Work { bytes: Some(record.u64(copy::BYTES)?), ..work })
    }

    fn work(
        &self,
        record: RecordBytes,
        kind: WorkKind,
        name: Name,
        gpu: usize,
        queue: Queue,
    ) -> Result<Work, Malformed> {
        let tag = LaunchTag::unpack(record.u64(TAG)?);
        let device = self.gpus.get(gpu).ok_or(Malformed)?.device.id;
        let stream = tag.map(LaunchTag::stream_id).unwrap_or_else(|| match queue {
            Queue::Compute(number) => StreamId::new(Api::Hip, NO_STREAM + u64::from(number)),
            _ => StreamId::new(Api::Hip, NO_STREAM),
        });
        let correlation = match record.u64(CORRELATION)? {
            0 => None,
            id => Some(CorrelationId::new(Api::Hip, id)),
        };
        Ok(Work {
            correlation,
            context: tag.map_or(u32::MAX, |tag| tag.device),
            graph: tag.and_then(LaunchTag::graph_node),
            queue,
            ..Work::new(kind, name, record.interval(TIME)?, device, stream)
        })
    }
}
