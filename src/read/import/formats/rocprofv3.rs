//! The JSON of AMD's rocprofv3, which has one object for each process.
//!
//! A process has its records in sections, such as `kernel_dispatch`, and tables of the names,
//! kernels and agents that the records refer to by number.

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;
use serde_json::Value;

use crate::read::import::document::model::{
    Document, EventKind, FileEvent, GpuDescription, WorkDetails,
};
use crate::read::import::document::store::{PackedArgs, Scalar, Store, TextId, pack};
use crate::read::import::interface::ReadError;
use crate::read::import::json::numbers::whole_from_value;
use crate::read::import::json::scanner::{JsonToken, ScanError, ScanResult, Scanner};
use crate::read::import::json::stream::JsonStream;
use crate::read::import::limits::{self, MAX_ARGS, bounded_text};
use crate::trace::activity::{Api, Direction, LaunchConfig, PciAddress, Queue, Role, WorkKind};

/// These args differ from one event to the next.
const VARYING_ARGS: [&str; 3] = ["correlation", "dispatch_id", "bytes"];
/// These fields give an event its time, name, id or launch size, and are not kept as args.
const TYPED_FIELDS: [&str; 8] =
    ["size", "kind", "start_timestamp", "end_timestamp", "x", "y", "z", "internal"];
const GPU_AGENT_TYPE: u64 = 2;
/// An entry of a table is parsed whole, which takes many times its size in memory.
const MAX_ENTRY_BYTES: usize = 4 << 20;
/// The path of a field is copied for each field below it, so its length has a limit too.
const MAX_PATH_BYTES: usize = 256;

/// Builds the document of one process.
pub struct ProcessReader {
    document: Document,
    store: Store,
    /// Records refer to tables that may come after them, so they wait here. Each entry is a
    /// record's section, and the offset in `fields` at which its fields are packed.
    records: Vec<(TextId, usize)>,
    fields: Vec<u8>,
    pid: u64,
    program: Option<TextId>,
    kernels: FxHashMap<u64, KernelSymbol>,
    /// This has the ordinal of each GPU, by the handle of its agent.
    gpus: FxHashMap<u64, u32>,
    /// This has the names of operations, by a record's `kind` and `operation`.
    operations: FxHashMap<(u64, u64), (TextId, Role)>,
    /// This has ROCTx's messages, by correlation id.
    markers: FxHashMap<u64, TextId>,
    /// This caches the direction that each name of a copy gives.
    directions: FxHashMap<TextId, Direction>,
}

/// An entry of the table of kernels.
#[derive(Clone, Copy, Default)]
struct KernelSymbol {
    mangled: Option<TextId>,
    readable: TextId,
    registers: Option<u32>,
}

impl ProcessReader {
    pub fn new() -> Self {
        Self {
            document: Document::default(),
            store: Store::new(VARYING_ARGS),
            records: Vec::new(),
            fields: Vec::new(),
            pid: 0,
            program: None,
            kernels: FxHashMap::default(),
            gpus: FxHashMap::default(),
            operations: FxHashMap::default(),
            markers: FxHashMap::default(),
            directions: FxHashMap::default(),
        }
    }

    pub fn read(&mut self, stream: &mut JsonStream<'_>) -> Result<(), ReadError> {
        stream.object(|stream, key| match key {
            b"buffer_records" => stream.object(|stream, section| {
                let section = self.store.intern(section);
                stream.array(|stream| stream.scan(|scanner| self.hold_record(section, scanner)))
            }),
            b"metadata" => read_entry(stream).map(|metadata| self.add_metadata(&metadata)),
            b"kernel_symbols" => read_table(stream, |symbol| self.add_kernel(symbol)),
            b"agents" => stream.array(|stream| {
                self.add_agent(&read_entry(stream)?);
                limits::GPUS.check(self.document.header.gpus.len())
            }),
            b"strings" => stream.object(|stream, key| match key {
                b"buffer_records" => {
                    let mut kind = 0;
                    read_table(stream, |names| {
                        self.add_operations(kind, names);
                        kind += 1;
                    })
                }
                b"marker_api" => read_table(stream, |marker| self.add_marker(marker)),
                _ => stream.skip(),
            }),
            _ => stream.skip(),
        })
    }

    fn add_metadata(&mut self, metadata: &Value) {
        self.pid = whole_from_value(&metadata["pid"]).unwrap_or(0);
        if let Some(command) = metadata["command"][0].as_str() {
            self.program = Some(self.store.intern(command.rsplit('/').next().unwrap_or(command)));
        }
        let header = &mut self.document.header;
        header.add_metadata(&mut self.store, b"rocprofv3", metadata.to_string().as_bytes());
        if let Some(host) = metadata["node"]["hostname"].as_str() {
            header.host = Some(bounded_text(host.as_bytes()));
            header.add_metadata(&mut self.store, b"host_name", host.as_bytes());
        }
    }

    fn add_kernel(&mut self, symbol: &Value) {
        let Some(id) = whole_from_value(&symbol["kernel_id"]) else { return };
        let mut name = |key: &str| {
            let name = symbol[key].as_str().map(|name| name.strip_suffix(".kd").unwrap_or(name));
            name.filter(|name| !name.is_empty()).map(|name| self.store.intern(name))
        };
        let mangled = name("kernel_name");
        let readable = name("formatted_kernel_name").or(mangled).unwrap_or_default();
        let registers = whole_from_value(&symbol["arch_vgpr_count"]).map(|count| count as u32);
        self.kernels.insert(id, KernelSymbol { mangled, readable, registers });
    }

    /// GPUs are numbered in the order of the list, without the CPUs between them.
    fn add_agent(&mut self, agent: &Value) {
        let number = |key: &str| whole_from_value(&agent[key]);
        if number("type") != Some(GPU_AGENT_TYPE) {
            return;
        }
        let ordinal = self.document.header.gpus.len() as u32;
        if let Some(handle) = whole_from_value(&agent["id"]["handle"]) {
            self.gpus.entry(handle).or_insert(ordinal);
        }
        let text = |key: &str| Some(bounded_text(agent[key].as_str()?.as_bytes()).to_string());
        let [domain, location] =
            ["domain", "location_id"].map(|key| number(key).unwrap_or(0) as u32);
        let properties = [("numSms", "cu_count"), ("warpSize", "wave_front_size")]
            .into_iter()
            .filter_map(|(property, key)| Some((property.to_owned(), number(key)?.to_string())));
        let gpu = GpuDescription {
            name: text("product_name").unwrap_or_default(),
            architecture: text("name"),
            pci: Some(PciAddress::from_location(domain, location)),
            properties: properties.collect(),
        };
        self.document.header.add_gpu(Some(ordinal), gpu);
    }

    fn add_operations(&mut self, kind: u64, names: &Value) {
        for (name, operation) in names["operations"].as_array().into_iter().flatten().zip(0..) {
            if let Some(name) = name.as_str().filter(|name| !name.is_empty()) {
                self.operations
                    .insert((kind, operation), (self.store.intern(name), Role::of(name)));
            }
        }
    }

    fn add_marker(&mut self, marker: &Value) {
        if let (Some(id), Some(message)) =
            (whole_from_value(&marker["key"]), marker["value"].as_str())
        {
            self.markers.insert(id, self.store.intern(message));
        }
    }

    fn hold_record(&mut self, section: TextId, scanner: &mut Scanner<'_>) -> ScanResult<()> {
        let mut leaves = Vec::new();
        flatten(scanner, &mut Vec::new(), &mut leaves)?;
        self.records.push((section, self.fields.len()));
        for (path, token) in leaves {
            pack(self.store.intern(path), self.store.scalar(scanner, token), &mut self.fields);
        }
        self.fields.push(0);
        Ok(())
    }

    /// Turns the records into events, now that all tables have been read.
    pub fn finish(mut self) -> (Document, Store) {
        self.document.header.api = Some(Api::Hip);
        let pid = self.store.intern(self.pid.to_string());
        let process = self.document.add_group(pid);
        self.document.group_mut(process).name = self.program;
        let fields = std::mem::take(&mut self.fields);
        let mut arg_names = FxHashMap::default();
        for (section, offset) in std::mem::take(&mut self.records) {
            let fields = PackedArgs(&fields[offset..]);
            let mut event = self.event(section, fields, pid);
            let mut args = Vec::new();
            if let Some(id) = event.correlation {
                args.push((self.store.intern("correlation"), Scalar::Uint(id.get())));
            }
            for (path, value) in fields {
                let name =
                    || arg_name(&self.store.text(path).clone()).map(|name| self.store.intern(name));
                if let Some(name) = *arg_names.entry(path).or_insert_with(name) {
                    args.push((name, value));
                }
            }
            event.args = self.store.add_args(&args);
            self.document.events.push(event);
        }
        (self.document, self.store)
    }

    /// Returns a record's event without its args. Work is on the track of the thread behind it.
    fn event(&mut self, section: TextId, fields: PackedArgs<'_>, pid: TextId) -> FileEvent {
        let store = &self.store;
        let number = |path: &str| store.number(fields.get(store.find(path)?)?);
        let gpu = |path| self.gpus.get(&number(path)?).copied();
        let operation = number("kind").zip(number("operation"));
        let operation = operation.and_then(|operation| self.operations.get(&operation));
        let (mut name, role) = operation.copied().unwrap_or((section, Role::Other));
        let correlation = number("correlation_id.internal");
        let queue = number("dispatch_info.queue_id.handle");
        // Before ROCm 7 there is no stream, and the queue is the nearest thing to one.
        let stream = number("stream_id.handle").or(queue).unwrap_or(0);

        let kind = match &**store.text(section) {
            "kernel_dispatch" => {
                let kernel = number("dispatch_info.kernel_id").and_then(|id| self.kernels.get(&id));
                let kernel = kernel.copied().unwrap_or_default();
                name = kernel.readable;
                let sizes = |field: &str| {
                    let size = |axis| number(&format!("dispatch_info.{field}.{axis}"));
                    ["x", "y", "z"].map(|axis| size(axis).unwrap_or(1) as u32)
                };
                let launch =
                    LaunchConfig::from_threads(sizes("grid_size"), sizes("workgroup_size"));
                let shared_bytes = number("dispatch_info.group_segment_size");
                let device = gpu("dispatch_info.agent_id.handle").unwrap_or(0);
                self.document.add_work(WorkDetails {
                    queue: queue.map_or(Queue::Unknown, |queue| Queue::Compute(queue as u32)),
                    launch: Some(LaunchConfig {
                        registers_per_thread: kernel.registers,
                        static_shared_bytes: shared_bytes.map(|bytes| bytes as u32),
                        ..launch
                    }),
                    symbol: kernel.mangled,
                    ..WorkDetails::new(WorkKind::Kernel, device, stream)
                })
            }
            "memory_copy" => {
                let device = gpu("src_agent_id.handle").or(gpu("dst_agent_id.handle")).unwrap_or(0);
                let direction = || Direction::in_name(store.text(name));
                let kind = WorkKind::Copy(*self.directions.entry(name).or_insert_with(direction));
                let details = WorkDetails::new(kind, device, stream);
                self.document.add_work(WorkDetails { bytes: number("bytes"), ..details })
            }
            "hip_api" | "hsa_api" => EventKind::Call(role),
            "marker_api" => {
                name = correlation.and_then(|id| self.markers.get(&id).copied()).unwrap_or(name);
                EventKind::Slice
            }
            _ => EventKind::Slice,
        };
        let start = number("start_timestamp").unwrap_or(0).min(i64::MAX as u64);
        let duration = number("end_timestamp").unwrap_or(0).saturating_sub(start);
        let tid = number("thread_id").unwrap_or(0).to_string();
        let track = self.document.add_track(pid, self.store.intern(tid));
        FileEvent {
            kind,
            correlation: correlation.and_then(NonZeroU64::new),
            category: section,
            ..FileEvent::slice(name, track, start.cast_signed(), duration)
        }
    }
}

/// Returns the name of the arg for a field, such as `agent_id` for `dispatch_info.agent_id.handle`.
fn arg_name(path: &str) -> Option<&str> {
    let path = path.strip_suffix(".handle").unwrap_or(path);
    path.rsplit('.').next().filter(|leaf| !TYPED_FIELDS.contains(leaf))
}

/// Calls `add` with each entry of a table.
fn read_table(stream: &mut JsonStream<'_>, mut add: impl FnMut(&Value)) -> Result<(), ReadError> {
    stream.array(|stream| read_entry(stream).map(|entry| add(&entry)))
}

/// Parses a small value whose members are looked up by key.
fn read_entry(stream: &mut JsonStream<'_>) -> Result<Value, ReadError> {
    let text = stream.text()?;
    if text.len() > MAX_ENTRY_BYTES {
        let mib = MAX_ENTRY_BYTES >> 20;
        let refusal = format!("an entry in a table of rocprofv3 is over the limit of {mib} MiB");
        return Err(ReadError::Unsupported(refusal));
    }
    let text = String::from_utf8_lossy(&text).replace(|c: char| c.is_ascii_control(), " ");
    serde_json::from_str(&text).map_err(|error| {
        ReadError::Unsupported(format!("a table of rocprofv3 is damaged: {error}"))
    })
}

/// Lists the values in an object and in the objects within it, each with its dotted path.
fn flatten(
    scanner: &mut Scanner<'_>,
    path: &mut Vec<u8>,
    leaves: &mut Vec<(Vec<u8>, JsonToken)>,
) -> ScanResult<()> {
    let outer_length = path.len();
    scanner.object(|scanner, key| {
        path.truncate(outer_length);
        path.extend_from_slice(&scanner.text(key));
        if path.len() > MAX_PATH_BYTES {
            let cause =
                format!("the path of this field is over the limit of {MAX_PATH_BYTES} bytes");
            return Err(ScanError::Invalid(key.start, cause.into()));
        }
        if scanner.peek()? == b'{' {
            path.push(b'.');
            return flatten(scanner, path, leaves);
        }
        let value = scanner.value()?;
        // More fields than an event can have args are kept, so that the store notices and warns.
        if leaves.len() < 2 * MAX_ARGS {
            leaves.push((path.clone(), value));
        }
        Ok(())
    })
}
