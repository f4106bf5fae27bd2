//! What a sequence says about its process and that process's GPUs, as facts for the consumer.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::legacy_titles;
use super::limits::{MemoryBudget, cost, decode_descriptor};
use super::wire::{Decoded, each};
use crate::trace::activity::{
    Api, Device, DeviceId, Fact, Name, Numbers, PciAddress, Process, StreamId,
};
use crate::trace::encode::titles;
use crate::trace::proto::field::gpu_info;
use crate::trace::proto::gpu_info::Gpu;
use crate::trace::proto::{GpufettoTrack, ProcessDescriptor};

/// A sound trace describes only a few tracks between two events, so few facts wait at once.
const USUAL_WAITING_FACTS: usize = 64;

/// What is known about a recording's process, and which of it the consumer has yet to be told.
///
/// The id of a decoded GPU holds the number that the GPU has in the file, since tracks name it by
/// that number alone.
#[derive(Default)]
pub struct DecodedFacts {
    pub process: Option<Process>,
    /// The facts that have been learned and not yet handed on.
    waiting: Vec<Fact>,
    devices: BTreeMap<u32, Device>,
    /// The numbers of the GPUs that have to be handed on, in the order in which they changed.
    changed_devices: IndexSet<u32, FxBuildHasher>,
    /// The latest `GpuInfo`, still encoded. Each fresh start repeats it.
    last_gpu_info: Vec<u8>,
    stream_labels: FxHashMap<StreamId, Name>,
    /// What has been added here since the memory budget was last charged for it.
    uncharged: usize,
}

impl DecodedFacts {
    /// `pid` is the one that the process has outside any container. `machine` names the host for a
    /// process that does not name its own.
    pub fn describe_process(
        &mut self,
        described: ProcessDescriptor,
        kind: GpufettoTrack,
        pid: u32,
        machine: Option<String>,
        numbers: &mut Numbers,
    ) {
        let name = described.process_name.unwrap_or_default();
        let mut labels = described.process_labels;
        if let Some(host) = &kind.host {
            // The encoder writes this label from the host, and would otherwise write it twice.
            let host_label = titles::host_label(host);
            labels.retain(|label| *label != host_label);
        }
        let number = numbers.numbered_task(pid);
        if number != pid {
            labels.push(format!("pid {pid}"));
        }
        let host = kind.host.or(machine);
        let texts = labels.iter().chain(&host).chain([&name]);
        self.uncharged += texts.map(|text| cost::TABLE_ENTRY + text.len()).sum::<usize>();
        self.process = Some(Process { pid: number, rank: kind.rank, name, host, labels });
    }

    /// Reads a `GpuInfo`. If `host` is given, the name of each GPU says that it is on that host.
    pub fn describe_gpus(
        &mut self,
        info: &[u8],
        host: Option<&str>,
        budget: &mut MemoryBudget,
    ) -> Decoded {
        if self.last_gpu_info == info {
            return Ok(());
        }
        budget.refund(self.last_gpu_info.len());
        budget.charge(info.len())?;
        self.last_gpu_info = info.into();
        let mut index = 0;
        each(info, gpu_info::GPUS, |entry| {
            // The list has empty entries for other processes' GPUs.
            if !entry.bytes.is_empty() {
                self.describe_gpu(index, decode_descriptor(entry.bytes)?, host);
                self.charge(budget)?;
            }
            index += 1;
            Ok(())
        })
    }

    fn describe_gpu(&mut self, index: u32, gpu: Gpu, host: Option<&str>) {
        let Some(vendor) = &gpu.vendor else { return };
        let mut model = match &gpu.gpufetto_model {
            Some(model) => model.clone(),
            None => legacy_titles::gpu_model(gpu.name(), index),
        };
        if let Some(host) = host
            && !model.is_empty()
        {
            model += &format!(" on {host}");
        }
        let new = Device::new(DeviceId { api: api_of(vendor), ordinal: index }, model, vendor);
        let known = self.devices.get(&index).unwrap_or(&new);
        let pairs = gpu.extra_info.iter();
        let device = Device {
            id: known.id,
            process_index: known.process_index,
            architecture: gpu.architecture,
            uuid: gpu.uuid.and_then(|uuid| uuid.try_into().ok()),
            pci: gpu.pci_bdf.as_deref().and_then(PciAddress::parse),
            properties: pairs.map(|pair| (pair.key().into(), pair.value().into())).collect(),
            ..new
        };
        self.devices.insert(index, device);
        self.note_changed_device(index);
    }

    /// Returns the id of the GPU with this number, and adds the GPU if nothing has described it.
    pub fn device(&mut self, index: u32) -> DeviceId {
        if let Some(device) = self.devices.get(&index) {
            return device.id;
        }
        let id = DeviceId { api: Api::Custom, ordinal: index };
        self.devices.insert(index, Device::new(id, String::new(), ""));
        self.note_changed_device(index);
        id
    }

    /// Sets the number that the process had for a GPU, which only that GPU's work says.
    pub fn set_ordinal(&mut self, id: DeviceId, ordinal: u32) {
        if let Some(device) = self.devices.get_mut(&id.ordinal)
            && device.process_index != ordinal
        {
            device.process_index = ordinal;
            self.note_changed_device(id.ordinal);
        }
    }

    /// Each change is charged, since the consumer gets a copy of the GPU each time.
    fn note_changed_device(&mut self, index: u32) {
        self.changed_devices.insert(index);
        let Device { name, vendor, architecture, properties, .. } = &self.devices[&index];
        self.uncharged += cost::GPU + name.len() + vendor.len();
        self.uncharged += architecture.as_ref().map_or(0, String::len);
        for (key, value) in properties {
            self.uncharged += cost::ARG + key.len() + value.len();
        }
    }

    pub fn label_stream(&mut self, stream: StreamId, label: Name) {
        if self.stream_labels.insert(stream, label.clone()).as_ref() != Some(&label) {
            self.uncharged += cost::TABLE_ENTRY;
            self.waiting.push(Fact::StreamLabel(stream, label));
        }
    }

    pub fn learn(&mut self, fact: Fact) {
        if self.waiting.len() >= USUAL_WAITING_FACTS {
            self.uncharged += cost::EXCESS_ENTRY;
            if let Fact::ThreadName(_, name) = &fact {
                self.uncharged += name.len();
            }
        }
        self.waiting.push(fact);
    }

    /// Charges `budget` for all that has been added since the last call.
    pub fn charge(&mut self, budget: &mut MemoryBudget) -> Decoded {
        budget.charge(std::mem::take(&mut self.uncharged))
    }

    #[inline]
    pub fn has_new_facts(&self) -> bool {
        !self.waiting.is_empty() || !self.changed_devices.is_empty()
    }

    pub fn take_new_facts(&mut self, numbers: &mut Numbers) -> Vec<Fact> {
        let mut facts = std::mem::take(&mut self.waiting);
        for index in std::mem::take(&mut self.changed_devices) {
            let device = self.devices[&index].clone();
            let machine_index = numbers.gpu(index, device.identity());
            facts.push(Fact::Device(Box::new(Device { machine_index, ..device })));
        }
        facts
    }
}

fn api_of(vendor: &str) -> Api {
    match vendor {
        "NVIDIA" => Api::Cuda,
        "AMD" => Api::Hip,
        "Intel" => Api::LevelZero,
        _ => Api::Custom,
    }
}
