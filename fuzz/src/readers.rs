//! Everything that reads bytes from outside, each driven through to the encoder or the analysis.
//! The fuzzer and `tests/properties.rs` share these. None may panic or write a broken packet.

use gpufetto::internal::activity::{Activity, Api, Count, Counts, Device, DeviceId, Process};
use gpufetto::internal::analysis::{Assembly, Collector, Diff, Part, Report, Scope, Side, Tables};
use gpufetto::internal::backend::cuda::{cupti::Version, decode as cuda, layout::WHOLE_RECORDS};
use gpufetto::internal::backend::registry::Registry;
use gpufetto::internal::backend::rocm::{agent::Agent, decode as rocm};
use gpufetto::internal::backend::xpu::decode as xpu;
use gpufetto::internal::backend::{Collection, HostCalls};
use gpufetto::internal::convert::Rewriter;
use gpufetto::internal::encode::{Layout, Style};
use gpufetto::internal::pipeline::Pipeline;
use gpufetto::internal::proto::IpcFrame;
use gpufetto::internal::read::{InputOptions, Inputs};
use gpufetto::internal::report::{page, report_text};
use gpufetto::internal::session::settings::{Author, Settings};
use gpufetto::internal::sink::frame::FrameReader;
use gpufetto::internal::sink::{Full, Medium, Packets, Sink};

pub type Reader = fn(&[u8]);

pub const ALL: [(&str, Reader); 7] = [
    ("convert", convert),
    ("analyse", analyse),
    ("frames", frames),
    ("settings", settings),
    ("cuda", cuda),
    ("rocm", rocm),
    ("xpu", xpu),
];
/// The decoders take their input as records of this length.
pub const RECORD_BYTES: usize = 184;

pub struct CheckedSink;

impl Sink for CheckedSink {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], _: u64) -> Result<(), Full> {
        let mut packets = Packets(packets);
        assert!(packets.by_ref().count() > 0 && packets.0.is_empty());
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}

fn layout(bytes: &[u8]) -> Layout {
    if bytes.len().is_multiple_of(2) { Layout::Gpu } else { Layout::TrackEvent }
}

/// Returns the counts of what was written or lost, and the warnings.
pub fn rewrite(
    bytes: &[u8],
    options: InputOptions,
    layout: Option<Layout>,
    sink: &mut impl Sink,
) -> Option<(Counts, Vec<String>)> {
    let mut rewriter = Rewriter::new(sink, layout, None);
    let mut inputs = Inputs::new(options, &mut rewriter);
    let provenance = inputs.add("input", Box::new(bytes)).and_then(|()| inputs.finish()).ok()?;
    rewriter.counts += &provenance.counts;
    Some((rewriter.counts, provenance.warnings))
}

fn convert(bytes: &[u8]) {
    let from = bytes.len().is_multiple_of(3).then_some(20_000);
    let options = InputOptions { are_merged: true, from, ..InputOptions::default() };
    rewrite(bytes, options, Some(layout(bytes)), &mut CheckedSink);
}

pub fn report(files: &[&[u8]], scope: &Scope) -> Option<(Tables, Report)> {
    let mut collector = Collector::new(scope);
    let mut inputs = Inputs::new(InputOptions::default(), &mut collector);
    // What came before any damage has to make sense too.
    files.iter().for_each(|&bytes| _ = inputs.add("input", Box::new(bytes)));
    let (tables, mut assembly) = (collector.finish(), Assembly::default());
    assembly.add(&tables, Part::new(&tables, scope, 3));
    let report = assembly.finish(scope, 3, Vec::new()).ok()?;
    assert!(!report_text(&report, 3).contains(|c: char| c.is_control() && c != '\n'));
    assert!(!page(&report, "input", 3).contains("<script"));
    for path in &report.critical_path {
        let parts = path.compute_ns + path.communication_ns + path.copies_ns + path.host_ns;
        assert_eq!(parts, path.place.duration_ns);
    }
    for it in &report.collectives {
        assert!(it.wait_ns.max(it.exposed_ns) <= it.total_ns && it.paired <= it.count);
    }
    Some((tables, report))
}

fn analyse(bytes: &[u8]) {
    let from = bytes.len().is_multiple_of(3).then_some(20_000);
    let scope = Scope { from, ..Scope::default() };
    let Some((tables, _)) = &report(&[bytes], &scope) else { return };
    let side = || Side { name: "input", tables, warnings: Vec::new() };
    assert!(Diff::new([side(), side()], &scope).is_ok_and(|diff| diff.changes.is_empty()));
}

fn frames(bytes: &[u8]) {
    let mut reader = FrameReader::new(256);
    reader.extend(bytes);
    let frames = std::iter::from_fn(|| reader.next_message::<IpcFrame>().ok()?);
    assert!(frames.count() <= bytes.len() / 4);
}

fn settings(bytes: &[u8]) {
    let mut settings = Settings::default();
    settings.apply(&String::from_utf8_lossy(bytes), Author::Session);
    assert!(settings.libraries.is_empty());
}

fn registry() -> Registry {
    let names = [
        "cudaLaunchKernel",
        "cudaGraphLaunch",
        "cudaEventRecord",
        "cudaStreamWaitEvent",
        "cudaStreamSynchronize",
    ];
    Registry::new(|id| Some((*names.get(id as usize)?).to_owned()))
}

fn cuda(bytes: &[u8]) {
    let registry = registry();
    let collection = Collection { host_calls: HostCalls::Records, ..Collection::default() };
    let mut decoder = cuda::Decoder::new(Version(130_001), [&registry; 2], &collection);
    decode(bytes, |record, out| {
        _ = decoder.decode(record, &WHOLE_RECORDS, |at| name(bytes, at), out)
    });
}

fn rocm(bytes: &[u8]) {
    let device = Device::new(DeviceId { api: Api::Hip, ordinal: 0 }, "GPU".to_owned(), "AMD");
    let mut decoder = rocm::Decoder::new(vec![Agent { handle: 0, device }]);
    decode(bytes, |record, out| {
        out.extend(decoder.decode(record[0].into(), record, |_| None).map(Activity::Work))
    });
}

fn xpu(bytes: &[u8]) {
    let mut decoder = xpu::Decoder::new(&[registry()], &Collection::default());
    decode(bytes, |record, out| _ = decoder.decode(record, |at| name(bytes, at), out));
}

fn name(bytes: &[u8], at: u64) -> &[u8] {
    bytes
        .get(at as usize..)
        .and_then(|rest| rest.split(|&byte| byte == 0).next())
        .unwrap_or_default()
}

/// Whatever is decoded must come out as written or as lost.
fn decode(bytes: &[u8], mut one: impl FnMut(&[u8], &mut Vec<Activity>)) {
    let mut records = Vec::new();
    bytes.chunks(RECORD_BYTES).for_each(|record| one(record, &mut records));
    let drawable = records
        .iter()
        .filter(|record| matches!(record, Activity::Work(_) | Activity::Host(_)))
        .count();
    let process = Process { pid: 1, name: "fuzz".to_owned(), ..Process::default() };
    let mut pipeline =
        Pipeline::new(CheckedSink, Style { layout: layout(bytes), ..Style::default() }, process);
    records.into_iter().for_each(|record| pipeline.push(record));
    pipeline.drain(0);
    pipeline.close(0);
    let counts = pipeline.counts();
    assert_eq!(counts[Count::Written] + counts.lost(), drawable as u64);
}
