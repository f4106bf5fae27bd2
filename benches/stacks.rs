//! Times `gpufetto report` on the stacks of a large job that hangs: `cargo bench --bench stacks`.
//!
//! Each of 1,024 ranks has a file of its own, with 64 threads and three communicators. One rank is
//! stuck on the host. The seven others of its host wait for it, and all the rest wait for those.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use gpufetto::command_line::model::{Interval, Process, SECOND};
use gpufetto::command_line::recorder::{FileOptions, TraceFile, TraceOrigin};
use gpufetto::test_support::records::{Callsite, ThreadId, ThreadState};
use gpufetto::test_support::sinks::Bundle;
use gpufetto::test_support::snapshots::*;
use gpufetto::test_support::stages::Style;

const RANKS: u32 = 1024;
const HOST_SIZE: u32 = 8;
const CULPRIT: u32 = 683;
const SCREEN_LINES: usize = 24;
const SCREEN_COLUMNS: usize = 80;

fn thread(rank: u32, index: u32) -> ThreadSnapshot {
    let (is_main, is_culprit) = (index == 0, rank == CULPRIT);
    let depth = [30, 6, 6].get(index as usize).copied().unwrap_or(0);
    let stack = (1..=depth).fold(None, |caller, line| {
        let function = match (is_main && line == depth, is_culprit) {
            (true, true) => "upload_checkpoint".to_owned(),
            _ => format!("function_{line}"),
        };
        let file = if is_main { "/job/train.py" } else { "/usr/lib/python3.12/threading.py" };
        Some(Callsite::new(caller, Frame { file: file.into(), function: function.into(), line }))
    });
    let waits_for_gpu = is_main && !is_culprit;
    ThreadSnapshot {
        id: ThreadId(4000 + 100 * (rank % HOST_SIZE) + index),
        name: format!("thread {}", index % 8).into(),
        is_main,
        stack,
        state: Some(if waits_for_gpu { ThreadState::Running } else { ThreadState::Sleeping }),
        system_call: if waits_for_gpu { None } else { Some("futex".into()) },
        file: None,
        holds_gil: false,
        waits_for_gil: false,
        is_in_gpu_driver: waits_for_gpu,
        motion: Motion::Still,
    }
}

fn communicator(id: u32, rank: u32, size: u32, entered: u64) -> CommunicatorSnapshot {
    let call = EnteredCall {
        operation: Operation::AllReduce,
        bytes: 1 << 24,
        root: None,
        age: 90 * SECOND,
    };
    let sequences =
        vec![CallSequence { kind: SequenceKind::Collectives, entered, latest: vec![call; 32] }];
    CommunicatorSnapshot { id: id.into(), size: Some(size), rank: Some(rank), sequences }
}

fn write_rank(folder: &Path, rank: u32) {
    let (host, place) = (rank / HOST_SIZE, rank % HOST_SIZE);
    let communicators = vec![
        communicator(1000 + host, place, HOST_SIZE, 4813 - u64::from(rank == CULPRIT)),
        communicator(
            10 + place,
            host,
            RANKS / HOST_SIZE,
            301 - u64::from(host == CULPRIT / HOST_SIZE),
        ),
        communicator(1, rank, RANKS, 40),
    ];
    let (pid, time) = (4000 + 100 * place, Interval::new(1000 * SECOND, 1001 * SECOND));
    let threads = (0..64).map(|index| thread(rank, index)).collect();
    let snapshot = Snapshot { time, pid, threads, communicators, ..Snapshot::default() };
    let process =
        Process { pid, name: "python train.py".into(), rank: Some(rank), ..Process::default() };
    let path = folder.join(format!("{rank}.pftrace"));
    let mut file = TraceFile::create(&path, FileOptions::default()).unwrap();
    // The hosts were asked up to five seconds apart.
    let wall_time = 1_800_000_000 * SECOND + u64::from(host * 37 % 50) * SECOND / 10;
    file.begin(TraceOrigin { time: time.end, wall_time, host: Some(format!("node{host}")) })
        .unwrap();
    let packets = encode_snapshot(process, &snapshot, Style::default());
    file.append(&mut Bundle { packets, ..Bundle::default() });
    file.output.publish().unwrap();
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    (0..RANKS).for_each(|rank| write_rank(folder.path(), rank));
    let mut runs = [(); 5].map(|()| {
        let began = Instant::now();
        let output =
            Command::new(env!("CARGO_BIN_EXE_gpufetto")).arg("report").arg(folder.path()).output();
        (began.elapsed(), String::from_utf8(output.unwrap().stdout).unwrap())
    });
    runs.sort();
    let [(shortest, text), _, (median, _), _, (longest, _)] = &runs;
    let (verdict, _) = text.split_once("\n\n").expect("a verdict and the stacks");
    let lines: usize = verdict.lines().map(|line| line.len().div_ceil(SCREEN_COLUMNS)).sum();
    assert!(verdict.contains(&format!("Rank {CULPRIT} ")) && lines <= SCREEN_LINES, "{verdict}");
    println!("{verdict}\n\n{lines} lines, in {median:.2?} ({shortest:.2?} to {longest:.2?})");
}
