//! A kernel's packet, encoded into the shared memory of a private `traced`.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use divan::Bencher;
use gpufetto::command_line::model::Interval;
use gpufetto::command_line::recorder::{Address, producer_name};
use gpufetto::test_support::records::{Api, CorrelationId};
use gpufetto::test_support::sinks::{
    ServiceEvent, Sink, StartDataSource, TraceWriter, spawn_producer,
};
use gpufetto::test_support::stages::{Encoder, Item, Style, Timeline, WorkId, WorkLinks};

use crate::stages::kernel;
use crate::support::process;

const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peer/target/release/peer");

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts a `traced` of our own, with a session. Dropping the result ends both.
fn start_session(folder: &Path) -> io::Result<[Daemon; 2]> {
    for side in ["PRODUCER", "CONSUMER"] {
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var(format!("PERFETTO_{side}_SOCK_NAME"), folder.join(side)) };
    }
    let traced = Daemon(Command::new("traced").stderr(Stdio::null()).spawn()?);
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
    Ok([client, traced])
}

fn join_session() -> TraceWriter {
    let (report, events) = mpsc::channel();
    let name = producer_name(std::process::id(), None);
    spawn_producer(Address::from_environment(), name, move |event| report.send(event).is_ok())
        .unwrap();
    let connection = events
        .iter()
        .find_map(|event| if let ServiceEvent::Connected(it) = event { Some(it) } else { None });
    let buffer = events.iter().find_map(|event| {
        if let ServiceEvent::Start(StartDataSource { buffer, .. }) = event {
            Some(buffer)
        } else {
            None
        }
    });
    TraceWriter::new(connection.unwrap(), buffer.unwrap())
}

/// The peer takes as many samples, of as many packets.
#[divan::bench(sample_size = 10_000, sample_count = 200)]
fn packet(bencher: Bencher) {
    let folder = tempfile::tempdir().unwrap();
    let Ok(_daemons) = start_session(folder.path()).inspect_err(|why| println!("skipped: {why}"))
    else {
        return;
    };
    let mut encoder = Encoder::new(join_session(), Style::default(), process(), 1 << 60, None);
    let (mut kernel, mut number) = (kernel(), 0);
    bencher.bench_local(|| {
        number += 1;
        kernel.time = Interval::new(number * 5000, number * 5000 + 3000);
        let id = WorkId { correlation: CorrelationId::new(Api::Cuda, number), index: 0 };
        let links = WorkLinks { with_launch: true, ..WorkLinks::new(id) };
        // Like the peer here, this waits for room rather than drop.
        while encoder.emit(Item::Work(&kernel, links)).is_none() {
            encoder.sink.make_room();
        }
    });
    if let Err(why) = Command::new(PEER).arg("--bench").status() {
        println!("the peer is skipped: {why}");
    }
}
