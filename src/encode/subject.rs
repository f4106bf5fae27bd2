//! What is known about the traced process: its GPUs, and its names for things.

use std::collections::BTreeMap;

use crate::activity::{Api, Device, DeviceId, Name, StreamId, ThreadId};
use crate::correlate::Recent;
use crate::proto::GpuInfo;
use crate::proto::gpu_info::{Gpu, gpu::KeyValue};

/// `GpuInfo` is a dense list, so a wild index must not be allowed to size it.
const MAX_LISTED_GPUS: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub labels: Vec<String>,
}

pub struct Subject {
    pub process: Process,
    devices: BTreeMap<DeviceId, Device>,
    thread_names: Recent<ThreadId, Name, 4096>,
    thread_labels: Recent<ThreadId, Name, 4096>,
    stream_labels: Recent<StreamId, Name, 4096>,
    joined_mid_run: Vec<Api>,
}

impl Subject {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            devices: BTreeMap::new(),
            thread_names: Recent::default(),
            thread_labels: Recent::default(),
            stream_labels: Recent::default(),
            joined_mid_run: Vec::new(),
        }
    }

    pub fn add_device(&mut self, device: Device) {
        self.devices.insert(device.id, device);
    }

    /// Returns whether the name is new.
    pub fn name_thread(&mut self, thread: ThreadId, name: &Name) -> bool {
        let changed = self.thread_names.get(&thread) != Some(name);
        self.thread_names.insert(thread, name.clone());
        changed
    }

    pub fn label_thread(&mut self, thread: ThreadId, label: Name) {
        self.thread_labels.insert(thread, label);
    }

    pub fn label_stream(&mut self, stream: StreamId, label: Name) {
        self.stream_labels.insert(stream, label);
    }

    pub fn set_joined_mid_run(&mut self, api: Api) {
        if !self.joined_mid_run(api) {
            self.joined_mid_run.push(api);
        }
    }

    pub fn joined_mid_run(&self, api: Api) -> bool {
        self.joined_mid_run.contains(&api)
    }

    pub fn thread_name(&self, thread: ThreadId) -> Option<&str> {
        self.thread_labels
            .get(&thread)
            .or_else(|| self.thread_names.get(&thread))
            .map(|name| &**name)
    }

    pub fn stream_label(&self, stream: StreamId) -> Option<&str> {
        self.stream_labels.get(&stream).map(|label| &**label)
    }

    pub fn stream_title(&self, stream: StreamId) -> String {
        match self.stream_label(stream) {
            Some(label) => format!("Stream {} {label}", stream.number),
            None => format!("Stream {}", stream.number),
        }
    }

    /// The number that the GPU has in the whole trace.
    pub fn gpu_index(&self, id: DeviceId) -> u32 {
        self.devices.get(&id).map_or(id.ordinal, |device| device.machine_index)
    }

    pub fn device_title(&self, id: DeviceId) -> String {
        match self.devices.get(&id) {
            Some(device) => format!("GPU {} {}", device.machine_index, device.name),
            None => format!("GPU {}", id.ordinal),
        }
    }

    /// Entries for GPUs that this process does not see are empty, which leaves
    /// what other processes say about them intact.
    pub fn gpu_info(&self) -> Option<GpuInfo> {
        let listed =
            || self.devices.values().filter(|device| device.machine_index < MAX_LISTED_GPUS);
        let last = listed().map(|device| device.machine_index).max()?;
        let mut gpus = vec![Gpu::default(); last as usize + 1];
        for device in listed() {
            let properties = device.properties.iter().cloned();
            gpus[device.machine_index as usize] = Gpu {
                // The UI labels GPUs with this alone, and most machines have several of one model.
                name: Some(format!("{} #{}", device.name, device.machine_index)),
                vendor: Some(device.vendor.clone()),
                architecture: device.architecture.clone(),
                uuid: device.uuid.map(Vec::from),
                pci_bdf: device.pci.map(|address| address.to_string()),
                extra_info: Vec::from_iter(
                    properties.map(|(key, value)| KeyValue { key: Some(key), value: Some(value) }),
                ),
            };
        }
        Some(GpuInfo { gpus })
    }
}
