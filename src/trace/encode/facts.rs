//! What is known about the traced process: its GPUs, and its names for things.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fmt;

use prost::Message;

use super::limits::{
    MAX_DESCRIBED_GPU_INDEX, MAX_DESCRIBED_GPUS, MAX_NAME_BYTES, MAX_PROPERTY_BYTES, cut_to,
};
use super::wire::FieldWriter;
use crate::trace::activity::{Api, Device, DeviceId, Name, Process, StreamId, ThreadId};
use crate::trace::correlate::Recent;
use crate::trace::proto::field::gpu_info;
use crate::trace::proto::gpu_info::{Gpu, gpu::KeyValue};

/// What a stream or a GPU is called, as in "Stream 7 nccl".
pub struct NumberedTitle<'a> {
    noun: &'static str,
    number: u64,
    label: Option<&'a str>,
}

impl fmt::Display for NumberedTitle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.noun, self.number)?;
        self.label.map_or(Ok(()), |label| write!(f, " {label}"))
    }
}

/// The facts that the encoder has learned, from which it makes titles, descriptors and args.
pub struct ProcessFacts {
    pub process: Process,
    devices: BTreeMap<DeviceId, Device>,
    /// The number and the encoded entry of each GPU that the process's `GpuInfo` describes.
    gpu_entries: BTreeMap<DeviceId, (u32, Vec<u8>)>,
    encoded_gpu_info: OnceCell<Vec<u8>>,
    thread_names: Recent<ThreadId, Name, 4096>,
    thread_labels: Recent<ThreadId, Name, 4096>,
    launchers: Recent<ThreadId, (), 4096>,
    stream_labels: Recent<StreamId, Name, 4096>,
    joined_mid_run: Vec<Api>,
}

impl ProcessFacts {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            devices: BTreeMap::new(),
            gpu_entries: BTreeMap::new(),
            encoded_gpu_info: OnceCell::new(),
            thread_names: Recent::default(),
            thread_labels: Recent::default(),
            launchers: Recent::default(),
            stream_labels: Recent::default(),
            joined_mid_run: Vec::new(),
        }
    }

    /// Adds or replaces a GPU. Returns whether that changes the process's `GpuInfo`.
    pub fn add_device(&mut self, device: &Device) -> bool {
        self.devices.insert(device.id, device.clone());
        let before = self.gpu_entries.remove(&device.id);
        if device.machine_index < MAX_DESCRIBED_GPU_INDEX
            && self.gpu_entries.len() < MAX_DESCRIBED_GPUS
        {
            let entry = gpu_entry(device).encode_to_vec();
            self.gpu_entries.insert(device.id, (device.machine_index, entry));
        }
        let is_changed = before.as_ref() != self.gpu_entries.get(&device.id);
        if is_changed {
            self.encoded_gpu_info.take();
        }
        is_changed
    }

    /// Sets the system's name for a thread. Returns whether the name is new.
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

    /// Returns whether `thread` launches work. The main thread is assumed to, since it often opens
    /// a range long before its first launch.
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

    pub fn stream_title(&self, stream: StreamId) -> NumberedTitle<'_> {
        NumberedTitle { noun: "Stream", number: stream.number, label: self.stream_label(stream) }
    }

    /// Returns the number that the GPU has in the whole trace.
    pub fn gpu_index(&self, id: DeviceId) -> u32 {
        self.devices.get(&id).map_or(id.ordinal, |device| device.machine_index)
    }

    /// Returns the number that the process has for the GPU.
    pub fn process_index(&self, id: DeviceId) -> u32 {
        self.devices.get(&id).map_or(id.ordinal, |device| device.process_index)
    }

    pub fn device_title(&self, id: DeviceId) -> NumberedTitle<'_> {
        let label = self.devices.get(&id).and_then(model_of);
        NumberedTitle { noun: "GPU", number: self.gpu_index(id).into(), label }
    }

    /// Returns the process's encoded `GpuInfo`, which is empty if it describes no GPU.
    pub fn encoded_gpu_info(&self) -> &[u8] {
        self.encoded_gpu_info.get_or_init(|| self.encode_gpu_info())
    }

    /// A GPU's place in the list is its number. The entries for GPUs that this process does not
    /// see are empty, which leaves intact what other processes say about them.
    fn encode_gpu_info(&self) -> Vec<u8> {
        let entries = self.gpu_entries.values().map(|(index, entry)| (*index, entry));
        let mut info = Vec::new();
        let mut next_index = 0;
        for (index, entry) in BTreeMap::from_iter(entries) {
            for _ in next_index..index {
                FieldWriter(&mut info).bytes(gpu_info::GPUS, &[]);
            }
            FieldWriter(&mut info).bytes(gpu_info::GPUS, entry);
            next_index = index + 1;
        }
        info
    }
}

fn gpu_entry(device: &Device) -> Gpu {
    let short = |name: &str| cut_to(name, MAX_NAME_BYTES).to_owned();
    let mut extra_info = Vec::new();
    let mut room = MAX_PROPERTY_BYTES;
    for (key, value) in &device.properties {
        let property = KeyValue { key: Some(key.clone()), value: Some(value.clone()) };
        if let Some(left) = room.checked_sub(property.encoded_len()) {
            room = left;
            extra_info.push(property);
        }
    }
    let model = model_of(device).map(short);
    Gpu {
        // The UI labels a GPU with this alone, and most machines have several of one model.
        name: model.as_ref().map(|model| format!("{model} #{}", device.machine_index)),
        gpufetto_model: model,
        vendor: Some(short(&device.vendor)),
        architecture: device.architecture.as_deref().map(short),
        uuid: device.identity().uuid().map(Vec::from),
        pci_bdf: device.pci.map(|address| address.to_string()),
        extra_info,
    }
}

fn model_of(device: &Device) -> Option<&str> {
    if device.name.is_empty() { None } else { Some(&device.name) }
}
