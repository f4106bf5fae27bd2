//! Reads an `.xplane.pb` into the rows and events that XLA's own export to JSON has.
//!
//! A plane is a host or a device, a line is one of its rows, and a stat is an arg.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::document::{Class, Document, FileEvent};
use super::store::{Scalar, Text};
use super::trace::{FileIdentity, ReadError, ReadWarning};
use proto::{XEvent, XPlane, XSpace, XStat, x_stat::Value};

mod proto {
    #![allow(clippy::enum_variant_names)]
    include!(concat!(env!("OUT_DIR"), "/xplane.rs"));
}

/// What the export to JSON calls any host.
const UNKNOWN_PID: u64 = 701;

pub fn read(bytes: Bytes) -> Result<(Document, Vec<ReadWarning>), ReadError> {
    let space = XSpace::decode(bytes).map_err(damaged)?;
    let mut reader = Reader::default();
    for plane in space.planes {
        reader.plane(&XPlane::decode(plane).map_err(damaged)?)?;
    }
    let Reader { mut document, gpus, started, .. } = reader;
    if document.events.is_empty() {
        return Err(ReadError::NothingToRead("it has no events".to_owned()));
    }
    // Older releases have times since 1970 on the lines themselves.
    if document.events.iter().all(|event| event.start < started / 2) {
        document.base_time = started;
    }
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
    document.metadata.push(("deviceProperties".to_owned(), json!(gpus).to_string()));
    document.metadata.extend(space.hostnames.first().map(|it| ("host_name".to_owned(), text(it))));
    let said = space.errors.iter().chain(&space.warnings);
    Ok((
        document,
        said.map(|it| ReadWarning::MayBeIncomplete(format!("XLA says: {:.200}", text(it))))
            .collect(),
    ))
}

/// Returns the host of an uncompressed XSpace, without reading its planes.
#[allow(dead_code)]
pub fn identify_xplane(file: &File) -> FileIdentity {
    FileIdentity { host: first_host_name(file), ..FileIdentity::default() }
}

fn first_host_name(file: &File) -> Option<String> {
    const HOST_NAMES: u32 = 4;
    const MAX_FIELDS: usize = 4096;
    const MAX_HOST_BYTES: u64 = 4096;
    let mut offset = 0_u64;
    for _ in 0..MAX_FIELDS {
        let mut buffer = [0; 20];
        let filled = file.read_at(&mut buffer, offset).ok()?;
        let mut rest = &buffer[..filled];
        let (field, WireType::LengthDelimited) = decode_key(&mut rest).ok()? else { return None };
        let length = decode_varint(&mut rest).ok()?;
        offset += (filled - rest.len()) as u64;
        if field == HOST_NAMES {
            if length > MAX_HOST_BYTES {
                return None;
            }
            let mut name = vec![0; length as usize];
            file.read_exact_at(&mut name, offset).ok()?;
            return Some(String::from_utf8_lossy(&name).into_owned());
        }
        offset = offset.checked_add(length)?;
    }
    None
}

fn damaged(error: prost::DecodeError) -> ReadError {
    ReadError::Unsupported(format!("it is an .xplane.pb, but damaged or cut short: {error}"))
}

#[derive(Default)]
struct Reader {
    document: Document,
    gpus: Vec<serde_json::Value>,
    /// In nanoseconds since 1970.
    started: i64,
    /// The current plane's names of stats, among which are the texts that stats refer to.
    stat_names: FxHashMap<i64, Text>,
}

impl Reader {
    fn plane(&mut self, plane: &XPlane) -> Result<(), ReadError> {
        let strings = &mut self.document.strings;
        let names = plane.stat_metadata.iter();
        self.stat_names = names.map(|(&id, it)| (id, strings.intern(it.name()))).collect();
        let mut kinds = FxHashMap::default();
        for (id, kind) in &plane.event_metadata {
            let name = Some(kind.display_name()).filter(|it| !it.is_empty());
            let name = self.document.strings.intern(name.unwrap_or(kind.name()));
            kinds.insert(*id, (name, self.args(&kind.stats)));
        }
        let is_host = plane.name() == b"/host:CPU";
        let pid = match self.describe(plane) {
            pid if is_host => self.document.intern(&pid.unwrap_or(UNKNOWN_PID).to_string()),
            _ => self.document.strings.intern(plane.name()),
        };
        let name = self.document.strings.intern(plane.name());
        self.document.process_names.insert(pid, name);

        for line in &plane.lines {
            // A host's line has a hash for an id, of which the JSON keeps the low half.
            let row = (pid, self.document.intern(&(line.id() as u32).to_string()));
            let name = Some(line.display_name()).filter(|it| !it.is_empty());
            let name = self.document.strings.intern(name.unwrap_or(line.name()));
            self.document.thread_names.insert(row, name);
            let track = self.document.track(row);
            for event in &line.events {
                let event = XEvent::decode(event.clone()).map_err(damaged)?;
                let (name, mut args) = kinds.get(&event.metadata_id()).cloned().unwrap_or_default();
                args.extend(self.args(&event.stats));
                let nanos = |picos: i64| picos.saturating_add(500).div_euclid(1000);
                let args = self.document.store_args(&args);
                self.document.events.push(FileEvent {
                    start: line.timestamp_ns().saturating_add(nanos(event.offset_ps())),
                    duration: nanos(event.duration_ps()).max(0).cast_unsigned(),
                    name,
                    category: Text::EMPTY,
                    track,
                    args,
                    class: Class::Slice,
                });
            }
        }
        Ok(())
    }

    /// Notes what the plane says of itself. Returns its pid.
    fn describe(&mut self, plane: &XPlane) -> Option<u64> {
        let args = self.args(&plane.stats);
        let strings = &self.document.strings;
        let stat = |name: &str| Some(args.iter().find(|it| **strings.get(it.0) == *name)?.1);
        let number = |name| strings.number(stat(name)?);
        let text = |name| match stat(name)? {
            Scalar::Text(text) => Some(&**strings.get(text)),
            _ => None,
        };
        self.started = number("profile_start_time").map_or(self.started, u64::cast_signed);
        let name = String::from_utf8_lossy(plane.name());
        if let Some(id) = name.strip_prefix("/device:GPU:").and_then(|id| id.parse::<u32>().ok()) {
            self.gpus.push(json!({"id": id, "name": text("gpu_device_name").unwrap_or_default(),
                "numSms": number("core_count"), "totalGlobalMem": number("memory_size")}));
        }
        number("process_id")
    }

    /// Without those that hold bytes, which are whole programs.
    fn args(&mut self, stats: &[XStat]) -> Vec<(Text, Scalar)> {
        let mut arg = |stat: &XStat| {
            let value = match *stat.value.as_ref()? {
                Value::DoubleValue(value) if value.is_finite() => Scalar::Float(value),
                Value::DoubleValue(value) => Scalar::Text(self.document.intern(&value.to_string())),
                Value::Uint64Value(value) => Scalar::Uint(value),
                Value::Int64Value(value) => Scalar::from_integer(value.into())?,
                Value::StrValue(ref text) => Scalar::Text(self.document.strings.intern(text)),
                Value::RefValue(id) => Scalar::Text(*self.stat_names.get(&id.cast_signed())?),
            };
            Some((*self.stat_names.get(&stat.metadata_id())?, value))
        };
        stats.iter().filter_map(&mut arg).filter(|arg| arg.0 != Text::EMPTY).collect()
    }
}
