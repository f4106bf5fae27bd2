//! What each stage costs, on a real CUPTI capture and with no GPU: `cargo bench`.
//!
//! With `traced` and `perfetto` on PATH it also measures the shared-memory sink, and
//! its peer if that is built: `cargo build --release --manifest-path benches/peer/Cargo.toml`.
#![allow(unsafe_code)]

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use gpufetto::internal::activity::{Activity, Api, CorrelationId, Interval, Role};
use gpufetto::internal::backend::cuda::capture::Capture;
use gpufetto::internal::backend::ranges;
use gpufetto::internal::correlate::{Anchor, Correlator, Item, Timeline, WorkId, WorkLinks};
use gpufetto::internal::encode::{Encoder, Layout, Style};
use gpufetto::internal::intake::{self, CallType, Entry, Payload};
use gpufetto::internal::os::clock;
use gpufetto::internal::pipeline::Pipeline;
use gpufetto::internal::proto::collector::Bundle;
use gpufetto::internal::sink::file::{FileOptions, TraceFile};
use gpufetto::internal::sink::traced::{
    Address, ServiceEvent, Start, TraceWriter, producer_name, spawn_producer,
};
use gpufetto::internal::sink::{Full, Medium, Sink};
use rustix::time::{ClockId, clock_gettime};
use support::{ALL_ARRIVED, CAPTURE, allocations, next_round, process};

const ROUNDS: usize = 2000;
/// As many as the peer writes.
const PACKETS: usize = 2_000_000;

/// Prints the thread's CPU time and the allocations for one of the items that `round` says it did.
fn measure(name: &str, rounds: usize, mut round: impl FnMut() -> usize) {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    (0..rounds / 4).for_each(|_| _ = round());
    let start = cpu();
    let before = allocations();
    let items = (0..rounds).map(|_| round()).sum::<usize>() as f64;
    let allocations = (allocations() - before) as f64 / items;
    println!("| {name} | {:.1} | {allocations:.3} |", (cpu() - start).as_nanos() as f64 / items);
}

struct Nowhere;

impl Timeline for Nowhere {
    fn draw(&mut self, item: Item<'_>) -> Option<Anchor> {
        black_box(item);
        Some(Anchor::default())
    }
}

/// Keeps the latest bundle's worth.
#[derive(Default)]
struct Memory(Bundle);

impl Sink for Memory {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        self.0.packets.extend_from_slice(packets);
        self.0.records += records;
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}

fn main() {
    println!("| stage | ns for one | allocations for one |\n|---|---|---|");
    let mut capture = Capture::parse(CAPTURE).unwrap();
    let mut records = Vec::new();
    measure("decode a CUPTI record", ROUNDS, || {
        records.clear();
        capture.decode(&mut records).unwrap();
        capture.records.len()
    });

    let mut correlator = Correlator::default();
    measure("correlate a record", ROUNDS, || {
        next_round(&mut records).for_each(|record| drop(correlator.push(record)));
        correlator.advance(ALL_ARRIVED, &mut Nowhere);
        records.len()
    });

    let mut bundle = Bundle::default();
    for (name, layout) in [("track-event", Layout::TrackEvent), ("gpu", Layout::Gpu)] {
        let style = Style { layout, ..Style::default() };
        let mut pipeline = Pipeline::new(Memory::default(), style, process());
        measure(&format!("correlate and encode a record, `{name}`"), ROUNDS, || {
            if pipeline.sink().0.packets.len() > 192 << 10 {
                std::mem::swap(&mut bundle, &mut pipeline.sink().0);
                pipeline.sink().0.records = 0;
                pipeline.sink().0.packets.clear();
            }
            next_round(&mut records).for_each(|record| pipeline.push(record));
            pipeline.advance(ALL_ARRIVED);
            records.len()
        });
    }

    let folder = tempfile::tempdir().unwrap();
    let mut copy = bundle.packets.clone();
    measure("copy a record's bytes: the lower bound", ROUNDS, || {
        black_box(&mut copy).copy_from_slice(&bundle.packets);
        bundle.records as usize
    });
    for (name, compress) in
        [("write a record to a file", false), ("compress and write a record", true)]
    {
        let mut file = TraceFile::create(
            &folder.path().join("trace"),
            FileOptions { compress, ..Default::default() },
        )
        .unwrap();
        measure(name, 100, || {
            file.append(&mut bundle.clone());
            bundle.records as usize
        });
    }
    on_the_programs_thread();
    if let Err(error) = into_traced(folder.path(), &records) {
        println!("| into `traced` | skipped: {error} | |");
    }
}

/// These include the worker's share, which is to read the entry back.
fn on_the_programs_thread() {
    const BURST: usize = 1000;
    let intake = intake::install(|| {});
    let mut outlet = intake.outlet().unwrap();
    let function =
        Box::leak(Box::new(CallType { name: "cudaLaunchKernel".into(), role: Role::LaunchKernel }));
    let range = || {
        ranges::push(black_box(b"forward"), None, Payload::None);
        ranges::pop(None, Payload::None);
    };
    let call = || {
        let time = Interval::new(clock::now(), clock::now());
        let correlation = CorrelationId::new(Api::Cuda, 1);
        intake.write(
            &[],
            Entry::Call {
                function,
                time,
                correlation,
                status: 0,
                is_captured: None,
                dependency: None,
                stack: None,
            },
        );
    };
    let cases: [(&str, bool, &dyn Fn()); 3] = [
        ("a range, idle", false, &range),
        ("a range, recording", true, &range),
        ("time and store a host call", true, &call),
    ];
    for (name, is_recording, once) in cases {
        intake.set_recording(is_recording);
        measure(name, ROUNDS, || {
            (0..BURST).for_each(|_| once());
            outlet.drain(|record| drop(black_box(record)));
            BURST
        });
    }
}

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn into_traced(folder: &Path, records: &[Activity]) -> std::io::Result<()> {
    for side in ["PRODUCER", "CONSUMER"] {
        // SAFETY: no other thread is running.
        unsafe { std::env::set_var(format!("PERFETTO_{side}_SOCK_NAME"), folder.join(side)) };
    }
    let _traced = Daemon(Command::new("traced").stderr(Stdio::null()).spawn()?);
    while !folder.join("CONSUMER").exists() {
        thread::sleep(Duration::from_millis(50));
    }
    let mut client = Command::new("perfetto");
    let mut client = Daemon(
        client
            .args(["--txt", "-c", "-", "-o", "/dev/null"])
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?,
    );
    let sources =
        ["gpufetto", "peer"].map(|name| format!("data_sources {{ config {{ name: {name:?} }} }}"));
    write!(client.0.stdin.take().unwrap(), "buffers {{ size_kb: 65536 }} {}", sources.join(" "))?;

    let (report, events) = mpsc::channel();
    spawn_producer(
        Address::from_environment(),
        producer_name(std::process::id(), None),
        move |event| report.send(event).is_ok(),
    )?;
    let connection = events
        .iter()
        .find_map(|event| if let ServiceEvent::Connected(it) = event { Some(it) } else { None });
    let buffer = events.iter().find_map(|event| {
        if let ServiceEvent::Start(Start { buffer, .. }) = event { Some(buffer) } else { None }
    });
    let mut encoder = Encoder::new(
        TraceWriter::new(connection.unwrap(), buffer.unwrap()),
        Style::default(),
        process(),
        1 << 60,
        None,
    );
    let mut works = records
        .iter()
        .filter_map(|record| if let Activity::Work(work) = record { Some(work) } else { None });
    let mut kernel = works.find(|work| work.bytes.is_none()).unwrap().clone();
    let mut number = 0;
    measure("encode a kernel's packet into `traced`", 100, || {
        for _ in 0..PACKETS / 100 {
            number += 1;
            kernel.time = Interval::new(number * 5000, number * 5000 + 3000);
            let id = WorkId { correlation: CorrelationId::new(Api::Cuda, number), index: 0 };
            let links = || WorkLinks {
                id,
                with_launch: true,
                awaited: &[],
                range: None,
                captured_at: None,
                replay_stream: None,
            };
            // Like the peer here, this waits for room rather than drop.
            while encoder.draw(Item::Work(&kernel, links())).is_none() {
                encoder.sink.make_room();
            }
        }
        PACKETS / 100
    });
    Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peer/target/release/peer"))
        .status()
        .map(drop)
}
