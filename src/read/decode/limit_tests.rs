//! Checks that small files which inflate to very much are refused, and that our own never are.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use prost::Message;

use super::file::Placement;
use super::round_trip::encoded;
use super::trace::decode;
use crate::trace::activity::{
    Api, Arg, Args, CorrelationId, Device, DeviceId, Fact, Interval, Numbers, Place, Process,
    Slice, StreamId, Value, Work, WorkKind,
};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings, WorkId, WorkLinks};
use crate::trace::encode::limits::{
    MAX_DESCRIBED_GPUS, MAX_LISTED_ARGS, MAX_NAME_BYTES, MAX_TEXT_BYTES,
};
use crate::trace::encode::{Layout, Style};
use crate::trace::pipeline::Pipeline;
use crate::trace::proto::gpu_info::Gpu;
use crate::trace::proto::{
    AddressSymbols, DebugAnnotation, DebugAnnotationName, EventName, Frame, GpuInfo, InternedData,
    InternedString, Line, Mapping, ModuleSymbols, ProcessDescriptor, Trace, TracePacket,
    TrackDescriptor, TrackEvent, track_event,
};

/// Keeps the slices and the work that it is given, and the names of the GPUs.
#[derive(Default)]
struct Kept {
    slices: Vec<Slice>,
    works: Vec<Work>,
    gpu_names: Vec<String>,
}

impl Recordings for Kept {
    fn open(&mut self, _: Process) -> RecordingId {
        RecordingId(0)
    }

    fn learn(&mut self, _: RecordingId, fact: &Fact) {
        if let Fact::Device(device) = fact {
            self.gpu_names.push(device.name.clone());
        }
    }

    fn emit(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        if let Item::Slice(slice) = item {
            self.slices.push(slice.clone());
        } else if let Item::Work(work, _) = item {
            self.works.push(work.clone());
        }
        None
    }
}

fn read(mut file: &[u8]) -> Result<Kept, String> {
    let mut kept = Kept::default();
    let result = decode(&mut file, Placement::AsRecorded, &mut Numbers::default(), &mut kept);
    result.map(|_| kept).map_err(|error| error.to_string())
}

/// Returns the packet that starts one of our sequences.
fn fresh_start() -> TracePacket {
    Trace::decode(&encoded(&[], Style::default())[..]).unwrap().packet.remove(0)
}

/// Returns the error for a file that has a fresh start, and then `packets` compressed `repeats`
/// times over. A packet that names no sequence goes on the one that was started.
fn refusal(packets: impl IntoIterator<Item = TracePacket>, repeats: usize) -> String {
    let start = fresh_start();
    let mut packets = Vec::from_iter(packets);
    for packet in &mut packets {
        let sequence = &mut packet.trusted_packet_sequence_id;
        *sequence = sequence.or(start.trusted_packet_sequence_id);
    }
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::default());
    deflater.write_all(&Trace { packet: packets }.encode_to_vec()).unwrap();
    let compressed_packets = Some(deflater.finish().unwrap());
    let mut packet = vec![TracePacket { compressed_packets, ..TracePacket::default() }; repeats];
    packet.insert(0, start);
    read(&Trace { packet }.encode_to_vec()).err().expect("a refusal")
}

fn interning(interned: InternedData) -> TracePacket {
    TracePacket { interned_data: Some(interned), ..TracePacket::default() }
}

#[test]
fn an_event_with_too_many_args_is_refused() {
    let name = DebugAnnotationName { iid: Some(1), name: Some("a".to_owned()) };
    let arg = DebugAnnotation { name_iid: Some(1), uint_value: Some(0), ..Default::default() };
    let event = TrackEvent {
        r#type: Some(track_event::Type::SliceEnd.into()),
        debug_annotations: vec![arg; 5000],
        ..TrackEvent::default()
    };
    let names = InternedData { debug_annotation_names: vec![name], ..InternedData::default() };
    let packet = TracePacket { track_event: Some(event), ..interning(names) };
    assert!(refusal([packet], 1).contains("limit of 4,096 args"));
}

#[test]
fn more_native_addresses_or_names_of_them_than_the_size_of_the_file_allows_are_refused() {
    let text = |text: &str| vec![InternedString { iid: Some(1), str: Some(text.into()) }];
    let frame = |offset| Frame {
        iid: Some(1),
        function_name_id: Some(1),
        mapping_id: Some(1),
        rel_pc: Some(offset),
        ..Frame::default()
    };
    let path = "/".repeat(4000);
    let module =
        Mapping { iid: Some(1), build_id: Some(1), path_string_ids: vec![1], ..Mapping::default() };
    let tables = interning(InternedData {
        function_names: text("f"),
        build_ids: text("id"),
        mapping_paths: text(&path),
        mappings: vec![module],
        ..InternedData::default()
    });
    let frames = |count| {
        interning(InternedData { frames: (0..count).map(frame).collect(), ..Default::default() })
    };

    let lines = vec![Line::default(); 100_000];
    let address_symbols = vec![AddressSymbols { address: Some(0), lines }];
    let symbols = ModuleSymbols { path: Some(path), build_id: Some("id".into()), address_symbols };
    let symbols = TracePacket {
        trusted_packet_sequence_id: Some(0),
        module_symbols: Some(symbols),
        ..TracePacket::default()
    };

    let many_addresses = refusal([tables.clone(), frames(50_000)], 1);
    for error in [many_addresses, refusal([tables, frames(1), symbols], 20)] {
        assert!(error.contains("limit on memory for a trace"), "{error}");
    }
}

#[test]
fn a_huge_descriptor_is_refused() {
    let process_labels = vec![String::new(); 600_000];
    let process = Some(ProcessDescriptor { process_labels, ..ProcessDescriptor::default() });
    let track_descriptor = Some(TrackDescriptor { process, ..TrackDescriptor::default() });
    let packet = TracePacket { track_descriptor, ..TracePacket::default() };
    assert!(refusal([packet], 1).contains("limit of 1 MiB"));
}

#[test]
fn more_names_gpus_or_sequences_than_the_size_of_the_file_allows_are_refused() {
    let name = EventName { iid: Some(1), name: Some("n".repeat(16 << 10)) };
    let names = interning(InternedData { event_names: vec![name; 100], ..Default::default() });

    let gpus = vec![Gpu { vendor: Some(String::new()), ..Gpu::default() }; 300_000];
    let gpus = TracePacket { gpu_info: Some(GpuInfo { gpus }), ..TracePacket::default() };

    let start = fresh_start();
    let start_of = |id| TracePacket { trusted_packet_sequence_id: Some(id), ..start.clone() };
    let sequences = (2..40_000).map(start_of);

    for error in [refusal([names], 400), refusal([gpus], 1), refusal(sequences, 1)] {
        assert!(error.contains("limit on memory for a trace"), "{error}");
    }
}

fn pipeline(layout: Layout, process: Process) -> Pipeline<Vec<u8>> {
    Pipeline::new(Vec::new(), Style { layout, ..Style::default() }, process)
}

fn emit_work(pipeline: &mut Pipeline<Vec<u8>>, work: &Work) {
    let links = WorkLinks::new(WorkId { correlation: CorrelationId::ours(1), index: 0 });
    pipeline.emit(Item::Work(work, links));
}

fn kernel_on(ordinal: u32) -> Work {
    let (device, stream) = (DeviceId { api: Api::Cuda, ordinal }, StreamId::new(Api::Cuda, 7));
    Work::new(WorkKind::Kernel, "kernel".into(), Interval::new(1, 2), device, stream)
}

#[test]
fn the_encoder_cuts_what_the_decoder_would_refuse() {
    let long = "é".repeat(1 << 20);
    let nested = ["launch.".repeat(20), format!("launch.{}", "x".repeat(300))];
    let mut many = vec![Arg::new("text", &*long), Arg::new(&nested[0], 1), Arg::new(&nested[1], 2)];
    many.extend(vec![Arg::new("number", 3); 5000]);
    let args = Args { shared: Some(many.clone().into()), own: many.into() };
    for layout in [Layout::Gpu, Layout::TrackEvent] {
        let process = Process {
            pid: 1,
            name: long.clone(),
            host: Some(long.clone()),
            rank: None,
            labels: vec!["l".repeat(MAX_NAME_BYTES); 40],
        };
        let mut pipeline = pipeline(layout, process);
        let work = Work { name: (*long).into(), args: args.clone(), ..kernel_on(0) };
        let properties = vec![("key".to_owned(), "v".repeat(1000)); 2000];
        let device = Device { properties, ..Device::new(work.device, long.clone(), &long) };
        pipeline.learn(&Fact::Device(device.into()));
        emit_work(&mut pipeline, &work);
        let place = Place::Process(work.name.clone());
        pipeline.emit(Item::Slice(&Slice::new(place, work.time, work.name.clone(), args.clone())));

        let kept = read(pipeline.sink()).unwrap();
        let (work, slice) = (&kept.works[0], &kept.slices[0]);
        assert_eq!([work.name.len(), slice.name.len()], [MAX_NAME_BYTES; 2]);
        for args in [&work.args, &slice.args] {
            assert_eq!(args.iter().count(), 2 * MAX_LISTED_ARGS);
            assert!(args.get("text") == Some(&Value::from(&long[..MAX_TEXT_BYTES])));
            assert!(nested.iter().all(|name| args.get(name).is_some()));
        }
    }
}

#[test]
fn a_trace_grows_in_step_with_its_gpus() {
    const GPUS: u32 = 10_000;
    let mut pipeline = pipeline(Layout::Gpu, Process { pid: 1, ..Process::default() });
    for work in (0..GPUS).map(kernel_on) {
        pipeline.learn(&Fact::Device(Device::new(work.device, "H100".into(), "NVIDIA").into()));
        emit_work(&mut pipeline, &work);
    }
    assert!(pipeline.sink().len() < 400 * GPUS as usize);
    let kept = read(pipeline.sink()).unwrap();
    assert!(kept.works.iter().map(|work| work.device.ordinal).eq(0..GPUS));
    assert!(kept.gpu_names.iter().filter(|name| *name == "H100").count() >= MAX_DESCRIBED_GPUS);
}
