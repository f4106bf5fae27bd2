//! A track is read back by the kind that is written on it, whatever its title says.

use gpufetto::command_line::model::{GpuCounter, Interval, Layout, Process, RowsBy};
use gpufetto::test_support::readers::{Placement, decode, for_each_packet};
use gpufetto::test_support::records::{
    Api, Args, CorrelationId, CounterSample, Device, DeviceId, Fact, MemoryCounter, Numbers, Place,
    Queue, Slice, StreamId, ThreadId, Work, WorkKind,
};
use gpufetto::test_support::sinks::{Trace, TracePacket, gpufetto_track::Kind};
use gpufetto::test_support::stages::{
    Anchor, Item, Pipeline, RangeTrack, RecordingId, Recordings, Style, WorkId, WorkLinks,
};
use prost::Message;
use serde_json::json;

use crate::support::kineto::{launch, plain_file};
use crate::support::*;

const GPU: DeviceId = DeviceId { api: Api::Cuda, ordinal: 3 };
const STREAM: StreamId = StreamId { api: Api::Cuda, scope: 3, number: 7 };
const THREAD: ThreadId = ThreadId(101);
const LAYOUTS: [Layout; 2] = [Layout::Gpu, Layout::TrackEvent];

/// Returns a trace that has a track of nearly every kind.
fn sample_trace(layout: Layout) -> Vec<u8> {
    let (name, host) = ("python (rank 5)".to_owned(), Some("node-a".to_owned()));
    let process = Process { pid: 100, name, host, rank: Some(5), labels: Vec::new() };
    let style = Style { layout, rows: RowsBy::Queues };
    let mut pipeline = Pipeline::new(Vec::new(), style, process);
    pipeline.learn(&Fact::Device(Device::new(GPU, "H100".to_owned(), "NVIDIA").into()));
    pipeline.learn(&Fact::JoinedMidRun(Api::Cuda));
    pipeline.learn(&Fact::Launcher(THREAD));

    let (time, args) = (Interval::new(10, 20), &Args::default());
    for place in [
        Place::Thread(THREAD),
        Place::Process("loader".into()),
        Place::Device(GPU, "scopes".into()),
        Place::Stream(GPU, STREAM, "Stream 7 waits".into()),
        Place::Overhead("CUPTI".into()),
    ] {
        pipeline.emit(Item::Slice(&Slice::new(place, time, "slice".into(), Args::default())));
    }
    for over in [None, Some((GPU, STREAM))] {
        for domain in [None, Some("NCCL".into())] {
            let track = &RangeTrack { thread: THREAD, domain, lane: 1, over };
            pipeline.emit(Item::RangeBegin { track, time: 30, name: "range", args });
            pipeline.emit(Item::RangeEnd { track, time: 40, name: "range", args });
        }
    }
    let work = Work::new(WorkKind::Kernel, "kernel".into(), time, GPU, STREAM);
    let links = WorkLinks::new(WorkId { correlation: CorrelationId::ours(1), index: 0 });
    pipeline.emit(Item::Work(&Work { queue: Queue::Copy(2), ..work }, links));
    pipeline.emit(Item::Counter { time: 50, name: &"loss".into(), value: 1.0 });
    pipeline.emit(Item::Memory { time: 50, device: GPU, counter: MemoryCounter::Held, bytes: 64 });
    let sample = CounterSample { time: 50, device: GPU, counter: GpuCounter::Power, value: 300.0 };
    pipeline.emit(Item::CounterSample(sample));
    std::mem::take(pipeline.sink())
}

/// A line for each process, fact and item that the decoder hands on.
#[derive(Default)]
struct Lines(Vec<String>);

impl Recordings for Lines {
    fn open(&mut self, process: Process) -> RecordingId {
        self.0.push(format!("process {:?} {:?} {:?}", process.rank, process.host, process.labels));
        RecordingId(0)
    }

    fn learn(&mut self, _: RecordingId, fact: &Fact) {
        self.0.push(match fact {
            Fact::Device(device) => format!("GPU {} is {}", device.machine_index, device.name),
            other => format!("{other:?}"),
        });
    }

    fn emit(&mut self, _: RecordingId, item: Item<'_>) -> Option<Anchor> {
        self.0.push(match item {
            Item::Slice(slice) => format!("slice {:?}", slice.place),
            Item::RangeBegin { track, .. } | Item::RangeEnd { track, .. } => {
                format!("range {:?} {:?}", track.domain, track.over.ok_or(track.thread))
            }
            Item::Work(work, _) => format!("work {:?}", work.queue),
            Item::Counter { name, .. } => format!("counter {name}"),
            Item::Memory { device, .. } => format!("memory {}", device.ordinal),
            Item::CounterSample(sample) => format!("sample {:?}", sample.counter),
            _ => panic!("the sample has no other kind of item"),
        });
        Some(Anchor::default())
    }
}

fn lines(mut trace: &[u8]) -> Vec<String> {
    let mut lines = Lines::default();
    decode(&mut trace, Placement::AsRecorded, &mut Numbers::default(), &mut lines).unwrap();
    lines.0
}

/// Returns `trace` with each packet changed by `edit`. The others keep the order of their fields.
fn edited(mut trace: &[u8], edit: impl Fn(&mut TracePacket)) -> Vec<u8> {
    let mut out = Vec::new();
    for_each_packet(&mut trace, |bytes| {
        let original = TracePacket::decode(bytes).unwrap();
        let mut packet = original.clone();
        edit(&mut packet);
        if packet == original {
            prost::encoding::bytes::encode(1, &bytes.to_vec(), &mut out);
        } else {
            out.extend(Trace { packet: vec![packet] }.encode_to_vec());
        }
        Ok(())
    })
    .unwrap();
    out
}

/// Makes a packet what it was before kinds were written.
fn remove_kinds(packet: &mut TracePacket) {
    if let Some(track) = &mut packet.track_descriptor {
        let own_name = track.gpufetto_track.take().and_then(|kind| kind.thread_name);
        if let (Some(thread), Some(name)) = (&mut track.thread, own_name) {
            thread.thread_name = Some(name);
        }
    }
    for gpu in packet.gpu_info.iter_mut().flat_map(|info| &mut info.gpus) {
        gpu.gpufetto_model = None;
    }
    let Some(interned) = &mut packet.interned_data else { return };
    for row in &mut interned.gpu_specifications {
        row.gpufetto_row = None;
    }
    for entry in &mut interned.gpu_counter_descriptors {
        entry.counter_descriptor.as_mut().unwrap().specs[0].gpufetto_counter = None;
    }
}

/// Changes every title but those that are the names of a program's own tracks.
fn change_titles(packet: &mut TracePacket) {
    let title = || Some("GPU 9 Stream 9 (rank 9)".to_owned());
    if let Some(track) = &mut packet.track_descriptor {
        use Kind::*;
        let kind = track.gpufetto_track.as_ref().unwrap().kind();
        if !matches!(kind, ProcessSlices | GpuSlices | StreamSlices | Overhead | Counter) {
            track.name = title();
        }
        track.sibling_order_rank = None;
        if let Some(process) = &mut track.process {
            process.process_name = title();
            process.process_labels.clear();
        }
    }
    for gpu in packet.gpu_info.iter_mut().flat_map(|info| &mut info.gpus) {
        gpu.name = title();
    }
    let Some(interned) = &mut packet.interned_data else { return };
    for row in &mut interned.gpu_specifications {
        row.name = title();
    }
    for entry in &mut interned.gpu_counter_descriptors {
        entry.counter_descriptor.as_mut().unwrap().specs[0].name = title();
    }
}

#[test]
fn titles_make_no_difference_to_what_is_read() {
    for layout in LAYOUTS {
        let trace = sample_trace(layout);
        let read = lines(&trace);
        for line in [
            r#"process Some(5) Some("node-a") []"#,
            "GPU 3 is H100",
            "Launcher(ThreadId(101))",
            "JoinedMidRun(Cuda)",
            r#"slice Overhead("CUPTI")"#,
            r#"range Some("NCCL") Err(ThreadId(101))"#,
            "counter loss",
            "memory 3",
            "sample Power",
        ] {
            assert!(read.iter().any(|found| found == line), "{line} is not in {read:#?}");
        }
        assert_eq!(read.contains(&"work Copy(2)".to_owned()), layout == Layout::Gpu);
        assert_eq!(lines(&edited(&trace, change_titles)), read);
    }
}

#[test]
fn a_trace_without_kinds_is_read_by_its_titles() {
    for layout in LAYOUTS {
        let trace = sample_trace(layout);
        let older = edited(&trace, remove_kinds);
        assert!(older.len() < trace.len());
        assert_eq!(lines(&older), lines(&trace));
    }
}

#[test]
fn the_kinds_and_counters_of_a_later_release_are_skipped() {
    let make_later = |packet: &mut TracePacket| {
        let track = packet.track_descriptor.as_mut();
        if let Some(kind) = track.and_then(|track| track.gpufetto_track.as_mut()) {
            if matches!(kind.kind(), Kind::GpuMemory | Kind::ProcessSlices) {
                kind.kind = Some(99);
            }
            kind.counter = Some("later".to_owned());
        }
        for entry in packet.interned_data.iter_mut().flat_map(|it| &mut it.gpu_counter_descriptors)
        {
            let spec = &mut entry.counter_descriptor.as_mut().unwrap().specs[0];
            spec.gpufetto_counter = Some("later".to_owned());
        }
    };
    for layout in LAYOUTS {
        let trace = sample_trace(layout);
        let mut expected = lines(&trace);
        let skipped =
            [r#"slice Process("loader")"#, "JoinedMidRun(Cuda)", "memory 3", "sample Power"];
        expected.retain(|line| !skipped.contains(&line.as_str()));
        assert_eq!(lines(&edited(&trace, make_later)), expected);
    }
}

#[test]
fn a_track_that_is_named_like_a_gpu_is_read_back_with_or_without_its_kind() {
    let slice =
        json!({"ph": "X", "name": "x", "pid": "GPU 4 stats", "tid": "a", "ts": 9, "dur": 5});
    let lab = Lab::new();
    lab.convert_bytes(plain_file(launch("k", 1, 100).into_iter().chain([slice])));
    let trace = lab.read("out.pftrace");
    for trace in [edited(&trace, remove_kinds), trace] {
        lab.write("in.pftrace", trace);
        let (records, _) = lab.convert("in.pftrace");
        assert_eq!((records.count_slices("x"), records.work_names()), (1, vec!["k"]));
        assert_eq!(lab.report("in.pftrace")["gpus"].rows().len(), 1);
    }
}
