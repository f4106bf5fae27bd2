//! What a sequence says about its process and that process's GPUs, as facts.

use std::collections::BTreeMap;

use prost::Message;
use rustc_hash::FxHashMap;

use super::shape::api_of;
use super::wire::Decoded;
use crate::trace::activity::{
    Api, Device, DeviceId, Fact, Name, Numbers, PciAddress, Process, StreamId, ThreadId,
};
use crate::trace::proto::{GpuInfo, ProcessDescriptor};

/// A decoded GPU's id holds the number that it has in the file, since tracks name it by that alone.
#[derive(Default)]
pub struct Subject {
    pub process: Option<Process>,
    /// What has been learned and not yet handed on.
    facts: Vec<Fact>,
    devices: BTreeMap<u32, Device>,
    changed_devices: Vec<u32>,
    /// Each fresh start repeats it.
    last_gpu_info: Vec<u8>,
    stream_labels: FxHashMap<StreamId, Name>,
}

impl Subject {
    /// `pid` is the one that the process has outside any container.
    pub fn describe_process(
        &mut self,
        described: ProcessDescriptor,
        pid: u32,
        host: Option<&str>,
        numbers: &mut Numbers,
    ) {
        let name = described.process_name.unwrap_or_default();
        let number = numbers.numbered_task(pid);
        let mut labels = described.process_labels;
        let labelled_host = labels.extract_if(.., |label| label.starts_with("host ")).last();
        let host = labelled_host.as_deref().map(|label| &label["host ".len()..]).or(host);
        labels.extend((number != pid).then(|| format!("pid {pid}")));
        self.process = Some(Process {
            pid: number,
            rank: Process::rank_in(&name),
            name,
            host: host.map(str::to_owned),
            labels,
        });
    }

    pub fn describe_thread(&mut self, thread: ThreadId, name: Option<&str>, launches: bool) {
        self.facts.extend(name.map(|name| Fact::ThreadName(thread, name.into())));
        self.facts.extend(launches.then_some(Fact::Launcher(thread)));
    }

    pub fn describe_gpus(&mut self, info: &[u8], host: Option<&str>) -> Decoded {
        if self.last_gpu_info == info {
            return Ok(());
        }
        self.last_gpu_info = info.into();
        for (index, gpu) in (0..).zip(GpuInfo::decode(info)?.gpus) {
            // The list has empty entries for other processes' GPUs.
            let Some(vendor) = gpu.vendor else { continue };
            let model = gpu.name.unwrap_or_default().replace(&format!(" #{index}"), "");
            let new =
                Device::new(DeviceId { api: api_of(&vendor), ordinal: index }, model, &vendor);
            let known = self.devices.get(&index).unwrap_or(&new);
            let pairs = gpu.extra_info.iter();
            let mut device = Device {
                id: known.id,
                process_index: known.process_index,
                architecture: gpu.architecture,
                uuid: gpu.uuid.and_then(|uuid| uuid.try_into().ok()),
                pci: gpu.pci_bdf.as_deref().and_then(PciAddress::parse),
                properties: pairs.map(|pair| (pair.key().into(), pair.value().into())).collect(),
                ..new
            };
            if let Some(host) = host.filter(|_| !device.name.is_empty()) {
                device.name += &format!(" on {host}");
            }
            self.devices.insert(index, device);
            self.changed_devices.push(index);
        }
        Ok(())
    }

    pub fn device(&mut self, index: u32) -> DeviceId {
        let unlisted = || {
            self.changed_devices.push(index);
            Device::new(DeviceId { api: Api::Custom, ordinal: index }, String::new(), "")
        };
        self.devices.entry(index).or_insert_with(unlisted).id
    }

    /// Only a GPU's work says what number the process had for it.
    pub fn set_ordinal(&mut self, id: DeviceId, ordinal: u32) {
        if let Some(device) = self.devices.get_mut(&id.ordinal)
            && device.process_index != ordinal
        {
            device.process_index = ordinal;
            self.changed_devices.push(id.ordinal);
        }
    }

    pub fn label_stream(&mut self, stream: StreamId, label: Name) {
        if self.stream_labels.insert(stream, label.clone()).as_ref() != Some(&label) {
            self.facts.push(Fact::StreamLabel(stream, label));
        }
    }

    pub fn learn(&mut self, fact: Fact) {
        self.facts.push(fact);
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        !self.facts.is_empty() || !self.changed_devices.is_empty()
    }

    pub fn take_news(&mut self, numbers: &mut Numbers) -> Vec<Fact> {
        let mut facts = std::mem::take(&mut self.facts);
        for index in self.changed_devices.drain(..) {
            let device = self.devices[&index].clone();
            let machine_index = numbers.gpu(index, device.uuid.as_ref().map(|uuid| &uuid[..]));
            facts.push(Fact::Device(Box::new(Device { machine_index, ..device })));
        }
        facts
    }
}
