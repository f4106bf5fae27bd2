//! What is known about the traced process: its GPUs, and its names for things.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt;

use prost::Message;

use crate::trace::activity::{Api, Device, DeviceId, Name, Process, StreamId, ThreadId};
use crate::trace::correlate::Recent;
use crate::trace::proto::GpuInfo;
use crate::trace::proto::gpu_info::{Gpu, gpu::KeyValue};

/// `GpuInfo` is a dense list, so a wild index must not be allowed to size it.
const MAX_LISTED_GPUS: u32 = 1 << 16;

/// What a stream or a GPU is called, as in "Stream 7 nccl".
pub struct Title<'a> {
    noun: &'static str,
    number: u64,
    label: Option<&'a str>,
}

impl fmt::Display for Title<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.noun, self.number)?;
        self.label.map_or(Ok(()), |label| write!(f, " {label}"))
    }
}

pub struct Subject {
    pub process: Process,
    devices: BTreeMap<DeviceId, Device>,
    encoded_gpu_info: OnceCell<Option<Vec<u8>>>,
    thread_names: Recent<ThreadId, Name, 4096>,
    thread_labels: Recent<ThreadId, Name, 4096>,
    launchers: Recent<ThreadId, (), 4096>,
    stream_labels: Recent<StreamId, Name, 4096>,
    joined_mid_run: Vec<Api>,
}

impl Subject {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            devices: BTreeMap::new(),
            encoded_gpu_info: OnceCell::new(),
            thread_names: Recent::default(),
            thread_labels: Recent::default(),
            launchers: Recent::default(),
            stream_labels: Recent::default(),
            joined_mid_run: Vec::new(),
        }
    }

    pub fn add_device(&mut self, device: Device) {
        self.devices.insert(device.id, device);
        self.encoded_gpu_info.take();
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

    #[inline]
    pub fn note_launcher(&mut self, thread: ThreadId) {
        if !self.launches(thread) {
            self.launchers.insert(thread, ());
        }
    }

    /// The main thread is taken to, since it often opens a range long before its first launch.
    #[inline]
    pub fn launches(&self, thread: ThreadId) -> bool {
        thread.0 == self.process.pid || self.launchers.get(&thread).is_some()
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

    pub fn stream_title(&self, stream: StreamId) -> Title<'_> {
        Title { noun: "Stream", number: stream.number, label: self.stream_label(stream) }
    }

    /// The number that the GPU has in the whole trace.
    pub fn gpu_index(&self, id: DeviceId) -> u32 {
        self.devices.get(&id).map_or(id.ordinal, |device| device.machine_index)
    }

    /// The number that the process has for the GPU.
    pub fn process_index(&self, id: DeviceId) -> u32 {
        self.devices.get(&id).map_or(id.ordinal, |device| device.process_index)
    }

    pub fn device_title(&self, id: DeviceId) -> Title<'_> {
        let label = self.devices.get(&id).and_then(model_of);
        Title { noun: "GPU", number: self.gpu_index(id).into(), label }
    }

    pub fn encoded_gpu_info(&self) -> Option<&[u8]> {
        let encode = || self.gpu_info().map(|info| info.encode_to_vec());
        self.encoded_gpu_info.get_or_init(encode).as_deref()
    }

    /// Entries for GPUs that this process does not see are empty, which leaves
    /// what other processes say about them intact.
    fn gpu_info(&self) -> Option<GpuInfo> {
        let listed =
            || self.devices.values().filter(|device| device.machine_index < MAX_LISTED_GPUS);
        let last = listed().map(|device| device.machine_index).max()?;
        let mut gpus = vec![Gpu::default(); last as usize + 1];
        for device in listed() {
            let properties = device.properties.iter().cloned();
            gpus[device.machine_index as usize] = Gpu {
                // The UI labels GPUs with this alone, and most machines have several of one model.
                name: model_of(device).map(|model| format!("{model} #{}", device.machine_index)),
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

fn model_of(device: &Device) -> Option<&str> {
    Some(&*device.name).filter(|name| !name.is_empty())
}
