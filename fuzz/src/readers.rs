//! Everything that reads bytes from outside, each driven through to the encoder or the analysis.
//! The fuzzer and `tests/properties.rs` share these. None may panic or write a broken packet.

#[path = "../../src/bin/gpufetto/render/mod.rs"]
mod render;

use gpufetto::command_line::model::{Activity, Count, Counts, Layout, Nanos, Process};
use gpufetto::command_line::reading::{
    ConvertOptions, Destination, FirstView, Report, ReportOptions, Scope,
};
use gpufetto::command_line::settings::{Author, Settings};
use gpufetto::test_support::backends::{
    Agent, CollectionSettings, CudaDecoder, FunctionRegistry, HostCalls, RocmDecoder, Version,
    WHOLE_RECORDS, XpuDecoder,
};
use gpufetto::test_support::readers::{
    Catalog, OverlayContent, Plan, diff_of, overlay_tracks, report_on, write_trace,
};
use gpufetto::test_support::records::{Api, Device, DeviceId};
use gpufetto::test_support::sinks::{FrameReader, Full, IpcFrame, Medium, Packets, Sink};
use gpufetto::test_support::stages::{Pipeline, Style};

pub type Reader = fn(&[u8]);

pub const ALL: [(&str, Reader); 8] = [
    ("convert", convert),
    ("analyse", analyse),
    ("several_files", several_files),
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

fn plan(files: &[&[u8]]) -> Plan {
    Plan::new(Catalog::in_memory(files))
}

/// Converts one file, and returns the counts of what was written or lost.
pub fn rewrite(bytes: &[u8], options: &ConvertOptions) -> Option<Counts> {
    let outcome = write_trace(&plan(&[bytes]), options, &mut CheckedSink).ok()?;
    Some(outcome.diagnostics.counts)
}

/// The length of the input chooses the flags, so that the fuzzer reaches them too.
fn from(bytes: &[u8]) -> Option<Nanos> {
    if bytes.len().is_multiple_of(3) { Some(20_000) } else { None }
}

fn convert(bytes: &[u8]) {
    let options =
        ConvertOptions { layout: Some(layout(bytes)), from: from(bytes), ..Default::default() };
    rewrite(bytes, &options);
}

pub fn report(files: &[&[u8]], scope: &Scope) -> Option<Report> {
    let options = ReportOptions {
        scope: scope.clone(),
        top: 3,
        with_flame_graph: true,
        with_step_picture: true,
        with_overlay: true,
        ..ReportOptions::default()
    };
    let report = report_on(&mut plan(files), "input", &options).ok()?;
    let is_safe =
        |text: &str| !text.contains(|character: char| character.is_control() && character != '\n');
    let commands = render::OpenCommands::new(&["<script>\x1b[2J".into()], Vec::new());
    assert!(is_safe(&render::report_text(&report, 3, true, &commands)));
    if let Some(diagnosis) = &report.hang {
        assert!(render::diagnosis_text(diagnosis, 3).starts_with(&render::verdict_text(diagnosis)));
    }
    assert!(is_safe(&render::folded_stacks(&report.flame_graph)));
    assert!(is_safe(&render::folded_stacks(&report.idle_flame_graph)));
    for totals in [&report.whole, &report.steady] {
        let late = totals.gpus.iter().map(|gpu| u128::from(gpu.late_ns)).sum::<u128>();
        assert!(totals.idle_stacks.iter().map(|row| u128::from(row.ns)).sum::<u128>() <= late);
    }
    assert!(!render::report_page(&report, "input", 3, &commands).contains("<script"));
    check_overlay(&report);
    for path in &report.critical_path {
        let parts = path.compute_ns + path.communication_ns + path.copies_ns + path.host_ns;
        assert_eq!(parts + path.waiting_ns, path.span.duration_ns);
    }
    for total in &report.collectives {
        assert!(
            total.wait_ns.max(total.exposed_ns) <= total.total_ns && total.paired <= total.count
        );
    }
    Some(report)
}

/// Perfetto would swap the ends of slices that overlap on one track.
fn check_overlay(report: &Report) {
    for track in overlay_tracks(report) {
        match track.content {
            OverlayContent::Slices(slices) => {
                assert!(slices.is_sorted_by(|one, next| one.time.end <= next.time.start));
            }
            OverlayContent::Percentages(values) => {
                assert!(values.is_sorted_by(|one, next| one.0 < next.0));
                assert!(values.iter().all(|(_, value)| (0.0..=100.0).contains(value)));
            }
        }
    }
    let findings = (1..=report.findings.len()).map(Destination::Finding);
    for destination in findings.chain([Destination::Answer, Destination::Moment(0)]) {
        let view = FirstView::of(report, destination).unwrap();
        assert!(view.time.start <= view.time.end);
    }
}

fn analyse(bytes: &[u8]) {
    let scope = Scope { from: from(bytes), ..Scope::default() };
    if report(&[bytes], &scope).is_some() {
        let names = ["before", "after"].map(str::to_owned);
        let diff = diff_of([plan(&[bytes]), plan(&[bytes])], names, &scope).unwrap();
        assert!(diff.changes.is_empty() && render::diff_text(&diff, 3).contains("has not changed"));
    }
}

/// Reads two parts of the input as files of one job, which may be copies, windows or ranks.
fn several_files(bytes: &[u8]) {
    let files = [bytes, &bytes[..bytes.len() / 4 * 3]];
    report(&files, &Scope { from: from(bytes), ..Scope::default() });
    let options =
        ConvertOptions { align_clocks: bytes.len().is_multiple_of(2), ..Default::default() };
    let _ = write_trace(&plan(&files), &options, &mut CheckedSink);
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

fn registry() -> FunctionRegistry {
    let names = [
        "cudaLaunchKernel",
        "cudaGraphLaunch",
        "cudaEventRecord",
        "cudaStreamWaitEvent",
        "cudaStreamSynchronize",
    ];
    FunctionRegistry::new(|id| Some((*names.get(id as usize)?).to_owned()))
}

fn cuda(bytes: &[u8]) {
    let registry = registry();
    let collection =
        CollectionSettings { host_calls: HostCalls::Records, ..CollectionSettings::default() };
    let mut decoder = CudaDecoder::new(Version(130_001), [&registry; 2], &collection);
    decode(bytes, |record, out| {
        _ = decoder.decode(record, &WHOLE_RECORDS, |at| name(bytes, at), out)
    });
}

fn rocm(bytes: &[u8]) {
    let device = Device::new(DeviceId { api: Api::Hip, ordinal: 0 }, "GPU".to_owned(), "AMD");
    let mut decoder = RocmDecoder::new(vec![Agent { handle: 0, device }]);
    decode(bytes, |record, out| {
        out.extend(decoder.decode(record[0].into(), record, |_| None).map(Activity::Work))
    });
}

fn xpu(bytes: &[u8]) {
    let mut decoder = XpuDecoder::new(&[registry()], &CollectionSettings::default());
    decode(bytes, |record, out| _ = decoder.decode(record, |at| name(bytes, at), out));
}

fn name(bytes: &[u8], at: u64) -> &[u8] {
    bytes
        .get(at as usize..)
        .and_then(|rest| rest.split(|&byte| byte == 0).next())
        .unwrap_or_default()
}

/// Whatever is decoded must come out as written or as lost. Profiles of memory add to that count.
fn decode(bytes: &[u8], mut one: impl FnMut(&[u8], &mut Vec<Activity>)) {
    let mut records = Vec::new();
    bytes.chunks(RECORD_BYTES).for_each(|record| one(record, &mut records));
    let drawable = records
        .iter()
        .filter(|record| matches!(record, Activity::Work(_) | Activity::Host(_)))
        .count();
    let count = |omits_profiles: bool| {
        let process = Process { pid: 1, name: "fuzz".to_owned(), ..Process::default() };
        let style = Style { layout: layout(bytes), ..Style::default() };
        let mut pipeline = Pipeline::new(CheckedSink, style, process);
        if omits_profiles {
            pipeline.omit_memory_profiles();
        }
        records.iter().for_each(|record| pipeline.push(record.clone()));
        pipeline.drain(0);
        pipeline.close(0);
        let counts = pipeline.counts();
        counts[Count::Written] + counts.lost()
    };
    assert_eq!(count(true), drawable as u64);
    assert!(count(false) >= drawable as u64);
}
