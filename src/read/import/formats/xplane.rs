//! The `.xplane.pb` of JAX and TensorFlow, which holds one protobuf `XSpace`.
//!
//! A plane is a host or a device, a line is one of its rows, and a stat is an arg. The `xla`
//! module says what the events mean.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use bytes::{Buf, Bytes};
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use rustc_hash::FxHashMap;

use super::xla::{self, EventInterpreter, PlaneKind};
use crate::read::import::document::feed::FileBuilder;
use crate::read::import::document::merged;
use crate::read::import::document::model::{Document, FileEvent, GpuDescription, GpuTrackKind};
use crate::read::import::document::store::{ArgsId, Scalar, Store, TextId};
use crate::read::import::interface::{FileIdentity, ImportedFile, ReadError, ReadWarning};
use crate::read::import::limits::{self, MAX_ARGS, MAX_TEXT_BYTES, bounded_text};
use proto::{
    MapEntry, SpaceField, XEvent, XEventMetadata, XLine, XPlane, XStat, XStatMetadata, x_event,
    x_event_metadata, x_line, x_plane, x_stat,
};

mod proto {
    #![allow(clippy::enum_variant_names, dead_code)]
    include!(concat!(env!("OUT_DIR"), "/xplane.rs"));
}

/// No protobuf message can be larger than this.
const MAX_FILE_BYTES: u64 = 2 << 30;
/// An event can take as little as two bytes, and can have any number of args from its metadata. So
/// that time and memory stay in step with the file, it has a budget, in which an arg costs 1.
const BUDGET_PER_BYTE: usize = 4;
const FREE_BUDGET: usize = (2 << 20) * BUDGET_PER_BYTE;
/// This is the budget of 8 bytes. A real event takes about 12 at the least.
const EVENT_COST: usize = 8 * BUDGET_PER_BYTE;
const ROW_COST: usize = 128 * BUDGET_PER_BYTE;
const MAX_WARNINGS: usize = 16;
/// XLA's export to JSON gives a host this pid. A host that has no pid of its own gets it here
/// too, so that both files of a profile give the same trace.
const DEFAULT_HOST_PID: u64 = 701;

/// Reads a whole `.xplane.pb`.
pub fn read_xplane(input: &mut dyn Read) -> Result<ImportedFile, ReadError> {
    let mut space = Vec::new();
    if input.take(MAX_FILE_BYTES + 1).read_to_end(&mut space)? as u64 > MAX_FILE_BYTES {
        return Err(ReadError::Unsupported("it is over 2 GiB, the limit for an .xplane.pb".into()));
    }
    let space = Bytes::from(space);
    let mut reader = SpaceReader::new(FREE_BUDGET + space.len() * BUDGET_PER_BYTE);
    for_each_item(&space, SpaceField::Planes, |plane| reader.read_plane(&plane))?;
    let SpaceReader { mut document, mut store, profile_start, .. } = reader;
    if document.is_empty() {
        return Err(ReadError::NothingToRead("it has no events".to_owned()));
    }
    // Older releases have times since 1970 on the lines themselves.
    if document.events.iter().all(|event| event.start < profile_start / 2) {
        document.header.base_time = profile_start;
    }
    document.header.has_wall_clock = xla::has_wall_clock(&document);
    for_each_item(&space, SpaceField::Hostnames, |name| {
        if document.header.host.is_none() {
            document.header.host = Some(bounded_text(&name));
            document.header.add_metadata(&mut store, b"host_name", &name);
        }
        Ok(())
    })?;

    let mut builder = FileBuilder::default();
    for field in [SpaceField::Errors, SpaceField::Warnings] {
        for_each_item(&space, field, |text| {
            if builder.file.warnings.len() < MAX_WARNINGS {
                let warning = format!("XLA says: {:.200}", bounded_text(&text));
                builder.file.warnings.push(ReadWarning::MayBeIncomplete(warning));
            }
            Ok(())
        })?;
    }
    drop(space);
    let ranks = merged::split(document, &store)?;
    builder.add(store, ranks)?;
    Ok(builder.finish())
}

/// Returns the host of an uncompressed XSpace, without reading its planes.
pub fn identify_xplane(file: &File) -> FileIdentity {
    FileIdentity { host: first_host_name(file), ..FileIdentity::default() }
}

fn first_host_name(file: &File) -> Option<String> {
    const MAX_FIELDS_TO_SKIP: usize = 4096;
    let mut offset = 0_u64;
    for _ in 0..MAX_FIELDS_TO_SKIP {
        // This has room for a key and a length.
        let mut buffer = [0; 20];
        let filled = file.read_at(&mut buffer, offset).ok()?;
        let mut rest = &buffer[..filled];
        let (field, WireType::LengthDelimited) = decode_key(&mut rest).ok()? else { return None };
        let length = decode_varint(&mut rest).ok()?;
        offset += (filled - rest.len()) as u64;
        if field == SpaceField::Hostnames as u32 {
            let mut name = vec![0; length.min(2 * MAX_TEXT_BYTES as u64) as usize];
            file.read_exact_at(&mut name, offset).ok()?;
            return Some(bounded_text(&name).to_string());
        }
        offset = offset.checked_add(length)?;
    }
    None
}

/// Calls `visit` with each item of a repeated field of `message`.
fn for_each_item(
    message: &Bytes,
    field: impl Into<i32>,
    mut visit: impl FnMut(Bytes) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let (wanted, mut rest) = (field.into().cast_unsigned(), &message[..]);
    while rest.has_remaining() {
        let (field, wire_type) = decode_key(&mut rest).map_err(damaged)?;
        let mut value = rest;
        skip_field(wire_type, field, &mut rest, DecodeContext::default()).map_err(damaged)?;
        if field == wanted && wire_type == WireType::LengthDelimited {
            let length = decode_varint(&mut value).map_err(damaged)?;
            visit(message.slice_ref(&value[..length as usize]))?;
        }
    }
    Ok(())
}

fn decode<M: Message + Default>(message: &Bytes) -> Result<M, ReadError> {
    M::decode(message.clone()).map_err(damaged)
}

fn damaged(error: prost::DecodeError) -> ReadError {
    ReadError::Unsupported(format!("it is an .xplane.pb, but damaged or cut short: {error}"))
}

/// Builds a document from one plane after the other.
struct SpaceReader {
    document: Document,
    store: Store,
    interpreter: EventInterpreter,
    /// This is in nanoseconds since 1970, or 0 if no plane has said it.
    profile_start: i64,
    budget: usize,
    /// These are the current plane's names of stats. A stat's value may refer to one as well.
    stat_names: FxHashMap<i64, TextId>,
    /// This has the name and the common args of each of the current plane's kinds of event.
    event_kinds: FxHashMap<i64, (TextId, ArgsId)>,
    args: Vec<(TextId, Scalar)>,
}

impl SpaceReader {
    fn new(budget: usize) -> Self {
        Self {
            document: Document::default(),
            store: Store::new(xla::VARYING_ARGS),
            interpreter: EventInterpreter::default(),
            profile_start: 0,
            budget,
            stat_names: FxHashMap::default(),
            event_kinds: FxHashMap::default(),
            args: Vec::new(),
        }
    }

    fn spend(&mut self, cost: usize) -> Result<(), ReadError> {
        self.budget = self.budget.checked_sub(cost).ok_or_else(|| {
            let refusal =
                "it has more events and args than the limit for an .xplane.pb of its size";
            ReadError::Unsupported(refusal.to_owned())
        })?;
        Ok(())
    }

    fn read_plane(&mut self, plane: &Bytes) -> Result<(), ReadError> {
        self.spend(ROW_COST)?;
        self.read_metadata(plane)?;
        let name = self.store.intern(decode::<XPlane>(plane)?.name());
        let kind = PlaneKind::of(self.store.text(name));
        self.args.clear();
        self.append_args(plane, x_plane::Field::Stats)?;
        let stats = self.store.add_args(&self.args);
        if let Some(start) = self.store.number_arg(stats, "profile_start_time") {
            self.profile_start = start.cast_signed();
        }
        if let PlaneKind::Gpu(ordinal) = kind {
            self.document.header.add_gpu(Some(ordinal), describe_gpu(&self.store, stats));
            limits::GPUS.check(self.document.header.gpus.len())?;
        }
        // Only the host is a process. The other planes go by their names.
        let mut pid = name;
        if **self.store.text(name) == *xla::HOST_PLANE {
            let number = self.store.number_arg(stats, "process_id").unwrap_or(DEFAULT_HOST_PID);
            pid = self.store.intern(number.to_string());
        }
        let group = self.document.add_group(pid);
        self.document.group_mut(group).name = Some(name);
        for_each_item(plane, x_plane::Field::Lines, |line| self.read_line(&line, pid, kind))
    }

    fn read_metadata(&mut self, plane: &Bytes) -> Result<(), ReadError> {
        self.stat_names = FxHashMap::default();
        for_each_item(plane, x_plane::Field::StatMetadata, |entry| {
            let MapEntry { key, value } = decode(&entry)?;
            let metadata = decode::<XStatMetadata>(&value.unwrap_or_default())?;
            self.stat_names.insert(key.unwrap_or(0), self.store.intern(metadata.name()));
            Ok(())
        })?;
        self.event_kinds = FxHashMap::default();
        for_each_item(plane, x_plane::Field::EventMetadata, |entry| {
            let MapEntry { key, value } = decode(&entry)?;
            let value = value.unwrap_or_default();
            let metadata = decode::<XEventMetadata>(&value)?;
            let name = self.store.intern(shown_name(metadata.display_name(), metadata.name()));
            self.args.clear();
            self.append_args(&value, x_event_metadata::Field::Stats)?;
            self.event_kinds.insert(key.unwrap_or(0), (name, self.store.add_args(&self.args)));
            Ok(())
        })
    }

    fn read_line(
        &mut self,
        message: &Bytes,
        pid: TextId,
        plane: PlaneKind,
    ) -> Result<(), ReadError> {
        self.spend(ROW_COST)?;
        let line = decode::<XLine>(message)?;
        // A host's line has a hash for an id, of which the JSON keeps the low half.
        let tid = self.store.intern((line.id() as u32).to_string());
        let name = self.store.intern(shown_name(line.display_name(), line.name()));
        let track = self.document.add_track(pid, tid);
        self.document.track_mut(track).name = Some(name);
        self.document.track_mut(track).gpu_row = GpuTrackKind::Named(name);
        let row = xla::interpret_track(&mut self.document, &self.store, track, plane);

        for_each_item(message, x_line::Field::Events, |message| {
            let event = decode::<XEvent>(&message)?;
            let (name, common_args) =
                self.event_kinds.get(&event.metadata_id()).copied().unwrap_or_default();
            self.args.clear();
            self.args.extend(self.store.args(common_args));
            self.append_args(&message, x_event::Field::Stats)?;
            self.spend(EVENT_COST + self.args.len())?;
            let nanos = |picos: i64| picos.saturating_add(500).div_euclid(1000);
            let start = line.timestamp_ns().saturating_add(nanos(event.offset_ps()));
            let duration = nanos(event.duration_ps()).max(0).cast_unsigned();
            let args = self.store.add_args(&self.args);
            let slice = FileEvent { args, ..FileEvent::slice(name, track, start, duration) };
            let event = self.interpreter.interpret(&mut self.document, &mut self.store, slice, row);
            self.document.events.push(event);
            Ok(())
        })
    }

    /// Adds a message's stats to `self.args`, except those that hold bytes: they are whole
    /// programs.
    fn append_args(&mut self, message: &Bytes, field: impl Into<i32>) -> Result<(), ReadError> {
        for_each_item(message, field, |stat| {
            // One arg past the limit is kept, so that the store notices and warns.
            if self.args.len() <= MAX_ARGS
                && let Some(arg) = self.arg_from(&decode(&stat)?)
            {
                self.args.push(arg);
            }
            Ok(())
        })
    }

    fn arg_from(&mut self, stat: &XStat) -> Option<(TextId, Scalar)> {
        use x_stat::Value;
        let name =
            *self.stat_names.get(&stat.metadata_id()).filter(|&&name| name != TextId::EMPTY)?;
        let value = match *stat.value.as_ref()? {
            Value::DoubleValue(value) if value.is_finite() => Scalar::Float(value),
            Value::DoubleValue(value) => Scalar::Text(self.store.intern(value.to_string())),
            Value::Uint64Value(value) => Scalar::Uint(value),
            Value::Int64Value(value) => Scalar::from_integer(value.into())?,
            Value::StrValue(ref text) => Scalar::Text(self.store.intern(text)),
            Value::RefValue(id) => Scalar::Text(*self.stat_names.get(&id.cast_signed())?),
        };
        Some((name, value))
    }
}

fn shown_name<'a>(display_name: &'a [u8], name: &'a [u8]) -> &'a [u8] {
    if display_name.is_empty() { name } else { display_name }
}

fn describe_gpu(store: &Store, stats: ArgsId) -> GpuDescription {
    let name = store.text_arg(stats, "gpu_device_name").map_or("", |name| name);
    let mut gpu = GpuDescription { name: name.to_owned(), ..GpuDescription::default() };
    for (property, stat) in [("numSms", "core_count"), ("totalGlobalMem", "memory_size")] {
        if let Some(value) = store.number_arg(stats, stat) {
            gpu.properties.push((property.to_owned(), value.to_string()));
        }
    }
    gpu
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_found_without_reading_the_planes() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/jax/vm.xplane.pb");
        let mut file = File::open(path).unwrap();
        let host = identify_xplane(&file).host;
        assert!(host.is_some());
        assert_eq!(host, read_xplane(&mut file).unwrap().traces[0].summary().host);
    }
}
