//! Reads one process of rocprofv3's JSON, and restates it as Kineto would have.

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::document::{Class, Document, FileEvent};
use super::json::{MAX_DEPTH, Scan, Scanner, Token, too_deep, whole_number};
use super::store::{Packed, Scalar, Text, pack};
use super::stream::Stream;
use super::trace::ReadError;
use crate::trace::activity::{Api, Launch, PciAddress};

/// Fields that become an event's time, name or place rather than an arg.
const CONSUMED: [&str; 8] =
    ["size", "kind", "start_timestamp", "end_timestamp", "x", "y", "z", "internal"];

#[derive(Default)]
pub struct Reader {
    document: Document,
    /// Records refer to tables that may come after them, so they wait here:
    /// each one's section, and where its flattened fields are packed.
    records: Vec<(Text, usize)>,
    fields: Vec<u8>,
    tables: serde_json::Map<String, Value>,
    /// Each kernel's symbol and readable name.
    kernels: FxHashMap<u64, (Text, Text, Option<u64>)>,
}

impl Reader {
    pub fn process(&mut self, stream: &mut Stream<'_>) -> Result<(), ReadError> {
        stream.object(|stream, key| match key {
            b"buffer_records" => stream.object(|stream, section| {
                let section = self.document.strings.intern(section);
                stream.array(|stream| stream.scan(|scanner| self.record(section, scanner)))
            }),
            b"kernel_symbols" => {
                stream.array(|stream| table(stream).map(|symbol| self.add_kernel(&symbol)))
            }
            b"metadata" | b"agents" | b"strings" => {
                self.tables.insert(String::from_utf8_lossy(key).into(), table(stream)?);
                Ok(())
            }
            _ => stream.skip(),
        })
    }

    fn add_kernel(&mut self, symbol: &Value) {
        let mut text = |key: &str| {
            let name = symbol[key].as_str().map(|name| name.strip_suffix(".kd").unwrap_or(name));
            name.filter(|name| !name.is_empty())
                .map(|name| self.document.strings.intern(name.as_bytes()))
        };
        let mangled = text("kernel_name").unwrap_or_default();
        let names = (
            mangled,
            text("formatted_kernel_name").unwrap_or(mangled),
            whole_number(&symbol["arch_vgpr_count"]),
        );
        self.kernels.extend(whole_number(&symbol["kernel_id"]).map(|id| (id, names)));
    }

    fn record(&mut self, section: Text, scanner: &mut Scanner<'_>) -> Scan<()> {
        let mut leaves = Vec::new();
        flatten(scanner, &mut Vec::new(), 0, &mut leaves)?;
        self.records.push((section, self.fields.len()));
        for (path, token) in leaves {
            let strings = &mut self.document.strings;
            pack(strings.intern(&path), strings.scalar(scanner, token), &mut self.fields);
        }
        self.fields.push(0);
        Ok(())
    }

    pub fn finish(mut self) -> Document {
        let tables = Value::Object(std::mem::take(&mut self.tables));
        let agents = tables["agents"].as_array().into_iter().flatten();
        let gpus: Vec<_> = agents.filter(|agent| whole_number(&agent["type"]) == Some(2)).collect();
        let pid = whole_number(&tables["metadata"]["pid"]).unwrap_or(0);
        let context = Context {
            pid: self.document.strings.intern(pid.to_string().as_bytes()),
            gpus: gpus.iter().map(|gpu| whole_number(&gpu["id"]["handle"])).collect(),
            strings: &tables["strings"],
            markers: pairs(&tables["strings"]["marker_api"]).collect(),
        };
        let fields = std::mem::take(&mut self.fields);
        for (section, start) in std::mem::take(&mut self.records) {
            self.restate(section, Packed(&fields[start..]), &context);
        }

        let mut document = self.document;
        if let Some(command) = tables["metadata"]["command"][0].as_str() {
            let name = command.rsplit('/').next().unwrap_or(command);
            document.process_names.insert(context.pid, document.strings.intern(name.as_bytes()));
        }
        let devices = gpus.iter().enumerate().map(|(id, gpu)| {
            let number = |key: &str| whole_number(&gpu[key]).unwrap_or(0) as u32;
            let address = PciAddress::from_location(number("domain"), number("location_id"));
            json!({"id": id, "name": gpu["product_name"], "architecture": gpu["name"],
                   "pci": address.to_string(), "numSms": gpu["cu_count"], "warpSize": gpu["wave_front_size"]})
        });
        document.metadata = vec![
            ("deviceProperties".to_owned(), Value::from_iter(devices).to_string()),
            ("rocprofv3".to_owned(), tables["metadata"].to_string()),
        ];
        let host = tables["metadata"]["node"]["hostname"].as_str();
        document.metadata.extend(host.map(|name| ("host_name".to_owned(), name.to_owned())));
        (document.api, document.has_wall_clock) = (Some(Api::Hip), false);
        document
    }

    fn restate(&mut self, section: Text, fields: Packed<'_>, context: &Context<'_>) {
        let strings = &self.document.strings;
        let number = |path: &str| {
            strings.number({ fields }.find(|&(key, _)| **strings.get(key) == *path)?.1)
        };
        let gpu = |path| {
            context.gpus.iter().position(|&handle| handle.is_some() && handle == number(path))
        };
        let sizes = |path: &str| {
            ["x", "y", "z"].map(|axis| number(&format!("{path}.{axis}")).unwrap_or(1) as u32)
        };
        let index = |path| number(path).unwrap_or(u64::MAX) as usize;
        let operation = context.strings["buffer_records"][index("kind")]["operations"]
            [index("operation")]
        .as_str();
        let mut name = operation.unwrap_or(strings.get(section)).to_owned();

        let correlation = number("correlation_id.internal");
        let mut numbers = vec![("correlation", correlation)];
        let mut texts = Vec::new();
        let class = match &**strings.get(section) {
            "kernel_dispatch" => {
                let kernel = number("dispatch_info.kernel_id").and_then(|id| self.kernels.get(&id));
                let &(symbol, readable, registers) =
                    kernel.unwrap_or(&(Text::EMPTY, Text::EMPTY, None));
                name = strings.get(readable).to_string();
                let launch = Launch::from_threads(
                    sizes("dispatch_info.grid_size"),
                    sizes("dispatch_info.workgroup_size"),
                );
                texts.extend([
                    ("grid", json!(launch.grid).to_string()),
                    ("block", json!(launch.block).to_string()),
                ]);
                texts.push(("kernel_name", strings.get(symbol).to_string()));
                numbers
                    .push(("device", gpu("dispatch_info.agent_id.handle").map(|gpu| gpu as u64)));
                numbers.extend([
                    ("queue", number("dispatch_info.queue_id.handle")),
                    ("registers per thread", registers),
                ]);
                numbers.push(("shared memory", number("dispatch_info.group_segment_size")));
                Class::Kernel
            }
            "memory_copy" => {
                let gpu = gpu("src_agent_id.handle").or(gpu("dst_agent_id.handle"));
                numbers.push(("device", gpu.map(|gpu| gpu as u64)));
                Class::Copy
            }
            "hip_api" | "hsa_api" => Class::Call,
            "marker_api" => {
                name = correlation
                    .and_then(|id| context.markers.get(&id))
                    .map_or(name, |&message| message.to_owned());
                Class::Slice
            }
            _ => Class::Slice,
        };
        if class.is_work() {
            // Before ROCm 7 there is no stream, and the queue is the nearest thing.
            numbers.push((
                "stream",
                number("stream_id.handle").or(number("dispatch_info.queue_id.handle")),
            ));
        }
        let start = number("start_timestamp").unwrap_or(0).min(i64::MAX as u64);
        let duration = number("end_timestamp").unwrap_or(0).saturating_sub(start);
        let thread = number("thread_id").unwrap_or(0).to_string();
        let kept = Vec::from_iter(
            fields.filter_map(|(key, value)| Some((arg_name(strings.get(key))?.to_owned(), value))),
        );

        let document = &mut self.document;
        let mut intern = |text: &str| document.strings.intern(text.as_bytes());
        let mut args = Vec::from_iter(
            numbers.iter().filter_map(|&(key, value)| Some((intern(key), Scalar::Uint(value?)))),
        );
        args.extend(texts.iter().map(|(key, value)| (intern(key), Scalar::Text(intern(value)))));
        args.extend(kept.iter().map(|(key, value)| (intern(key), *value)));
        let name = intern(&name);
        let pid = if class.is_work() { intern("GPU") } else { context.pid };
        let tid = intern(&thread);
        let track = document.track((pid, tid));
        let args = document.store_args(&args);
        document.events.push(FileEvent {
            start: start.cast_signed(),
            duration,
            name,
            category: section,
            track,
            args,
            class,
        });
    }
}

struct Context<'a> {
    pid: Text,
    gpus: Vec<Option<u64>>,
    strings: &'a Value,
    /// ROCTx messages by correlation id.
    markers: FxHashMap<u64, &'a str>,
}

fn pairs(list: &Value) -> impl Iterator<Item = (u64, &str)> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(|pair| Some((whole_number(&pair["key"])?, pair["value"].as_str()?)))
}

/// `dispatch_info.agent_id.handle` becomes `agent_id`.
fn arg_name(path: &str) -> Option<&str> {
    let path = path.strip_suffix(".handle").unwrap_or(path);
    path.rsplit('.').next().filter(|leaf| !CONSUMED.contains(leaf))
}

/// A small value that is looked up by key.
fn table(stream: &mut Stream<'_>) -> Result<Value, ReadError> {
    let text = stream.text()?;
    let text = String::from_utf8_lossy(&text).replace(|c: char| c.is_ascii_control(), " ");
    serde_json::from_str(&text).map_err(|error| {
        ReadError::Unsupported(format!("a table of rocprofv3 is damaged: {error}"))
    })
}

/// Lists the values in an object and in those within it, by dotted path.
fn flatten(
    scanner: &mut Scanner<'_>,
    path: &mut Vec<u8>,
    depth: usize,
    leaves: &mut Vec<(Vec<u8>, Token)>,
) -> Scan<()> {
    if depth > MAX_DEPTH {
        return Err(too_deep(scanner.at));
    }
    let outer = path.len();
    scanner.object(|scanner, key| {
        path.truncate(outer);
        path.extend_from_slice(&scanner.text(key));
        if scanner.peek()? == b'{' {
            path.push(b'.');
            return flatten(scanner, path, depth + 1, leaves);
        }
        scanner.value().map(|value| leaves.push((path.clone(), value)))
    })
}
