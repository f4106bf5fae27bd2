//! Numbers the GPUs and the queues that PTI's records mention, and knows which GPU each queue is on.

use rustc_hash::FxHashMap;

use crate::os::gpu_numbering::GpuNumbering;
use crate::trace::activity::{Activity, Api, Device, DeviceId, Fact, PciAddress, StreamId, Work};
use crate::tracer::backend::record::Malformed;

const MAX_DEVICES: usize = 256;
const MAX_QUEUES: usize = 16 << 10;
const MAX_HELD_WORK: usize = 4 << 10;

/// The GPUs and the queues of one session.
pub struct GpusAndQueues {
    numbering: GpuNumbering,
    /// The PCI address and UUID of each device seen so far, indexed by the ordinal that we gave it.
    devices: Vec<([u8; 16], [u8; 16])>,
    /// Maps each queue's handle to the stream number that we gave it, and its device's ordinal.
    queues: FxHashMap<u64, (u64, u32)>,
    queues_seen: u64,
    /// This work came before any record named a GPU. Written at once, it would make one up.
    held_work: Vec<Work>,
}

impl GpusAndQueues {
    pub fn new() -> Self {
        Self {
            numbering: GpuNumbering::read(),
            devices: Vec::new(),
            queues: FxHashMap::default(),
            queues_seen: 0,
            held_work: Vec::new(),
        }
    }

    /// Returns how many GPUs the records have named.
    pub fn count(&self) -> usize {
        self.devices.len()
    }

    /// Returns the device that a record names, and appends its description the first time.
    ///
    /// A copy or a fill names the device that owns the memory. If only the host's memory takes
    /// part, the UUID is zero, and this returns `None`.
    pub fn device(
        &mut self,
        address: [u8; 16],
        uuid: [u8; 16],
        out: &mut Vec<Activity>,
    ) -> Result<Option<DeviceId>, Malformed> {
        if uuid == [0; 16] {
            return Ok(None);
        }
        if let Some(known) = self.devices.iter().position(|&device| device == (address, uuid)) {
            return Ok(Some(device_id(known as u32)));
        }
        if self.devices.len() == MAX_DEVICES {
            return Err(Malformed);
        }
        let id = device_id(self.devices.len() as u32);
        self.devices.push((address, uuid));
        let text = address.split(|&byte| byte == 0).next().unwrap_or_default();
        let mut device = Device {
            pci: PciAddress::parse(&String::from_utf8_lossy(text)),
            uuid: Some(uuid),
            ..Device::new(id, "Intel GPU".to_owned(), "Intel")
        };
        if let Some(tile) = device.identity().intel_tile() {
            device.name += &format!(" tile {tile}");
        }
        self.numbering.assign(&mut device);
        out.push(Activity::Fact(Fact::Device(Box::new(device))));
        self.release_held_work(out);
        Ok(Some(id))
    }

    /// Returns the stream and the device of a queue. Some records, such as those of barriers, name
    /// no device. They get the one that the queue was last seen with, or else the process's first.
    pub fn queue(&mut self, handle: u64, device: Option<DeviceId>) -> (StreamId, DeviceId) {
        if self.queues.len() == MAX_QUEUES && !self.queues.contains_key(&handle) {
            self.queues.clear();
        }
        let (number, ordinal) = self.queues.entry(handle).or_insert_with(|| {
            self.queues_seen += 1;
            (self.queues_seen, 0)
        });
        *ordinal = device.map_or(*ordinal, |device| device.ordinal);
        (StreamId::new(Api::LevelZero, *number), device_id(*ordinal))
    }

    /// Appends `work`, or holds it until the process's first GPU is known.
    #[inline]
    pub fn submit(&mut self, work: Work, out: &mut Vec<Activity>) {
        if self.devices.is_empty() && self.held_work.len() < MAX_HELD_WORK {
            self.held_work.push(work);
        } else {
            out.push(Activity::Work(work));
        }
    }

    pub fn release_held_work(&mut self, out: &mut Vec<Activity>) {
        out.extend(self.held_work.drain(..).map(Activity::Work));
    }
}

fn device_id(ordinal: u32) -> DeviceId {
    DeviceId { api: Api::LevelZero, ordinal }
}
