//! Asks processes for their snapshots, all at once and within a time limit.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use gpufetto::command_line::model::Process;
use gpufetto::command_line::os::TimeLimit;
use gpufetto::command_line::reading::SnapshotPackets;
use gpufetto::command_line::recorder::{ControlConnection, Order, SnapshotOrder};

use super::{ControlSockets, OsProcess, Reachability};
use crate::record::nanos;

/// How long the processes get to answer, beyond the time for which they watch themselves.
const ANSWER_WAIT: TimeLimit = TimeLimit::milliseconds("stacks_answer", 750);
const NO_ANSWER: &str = "it does not answer";

/// What to ask the processes for.
#[derive(Clone)]
pub struct SnapshotRequest {
    pub watch: Duration,
    /// The settings that decide whether there are stacks, as a session would give them.
    pub settings: String,
}

/// What is known of one process so far. It is `None` if the process has nothing to do with GPUs.
type Answer = (u32, Option<SnapshotPackets>);

/// Returns a snapshot of each of `processes` that uses a GPU or has loaded gpufetto. If a process
/// gives none, its snapshot says why.
pub fn take_snapshots<'a>(
    processes: impl Iterator<Item = &'a OsProcess>,
    request: &SnapshotRequest,
) -> io::Result<Vec<SnapshotPackets>> {
    let deadline = Instant::now() + request.watch + ANSWER_WAIT.get();
    let (sender, answers) = mpsc::channel();
    let (mut sockets, mut latest) = (ControlSockets::default(), BTreeMap::new());
    for process in processes {
        let names = sockets.of(process);
        if !names.is_empty() {
            let identity = Process { pid: process.pid, ..Process::default() };
            latest.insert(process.pid, Some(SnapshotPackets::of_silent(identity, NO_ANSWER)));
        }
        // Even reading a stuck process's files in `/proc` can block, so the thread is never joined.
        let (process, request, sender) = (process.clone(), request.clone(), sender.clone());
        thread::Builder::new().spawn(move || ask(&process, &names, &request, &sender))?;
    }
    drop(sender);
    let time_left = || deadline.saturating_duration_since(Instant::now());
    while let Ok((pid, snapshot)) = answers.recv_timeout(time_left()) {
        latest.insert(pid, snapshot);
    }
    Ok(latest.into_values().flatten().collect())
}

/// Sends each better answer as it is found.
fn ask(process: &OsProcess, sockets: &[String], request: &SnapshotRequest, out: &Sender<Answer>) {
    // Sending fails only once the time is up.
    let send = |snapshot| _ = out.send((process.pid, snapshot));
    let name = process.text("comm").unwrap_or_default().trim_end().to_owned();
    let identity = Process { pid: process.pid, name, rank: process.rank(), ..Process::default() };
    let silent = |why: &str| Some(SnapshotPackets::of_silent(identity.clone(), why));
    if !sockets.is_empty() {
        send(silent(NO_ANSWER));
    }
    let patience = request.watch + ANSWER_WAIT.get();
    send(match process.reachability_within(sockets, patience) {
        Reachability::Reachable(connection) => {
            match request_snapshot(process.pid, connection, request, patience) {
                Ok(packets) => Some(SnapshotPackets { pid: process.pid, packets }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => silent(NO_ANSWER),
                Err(_) if !process.is_running() => silent("it ended while it was watched"),
                Err(error) => silent(&error.to_string()),
            }
        }
        Reachability::Unreachable(why) => silent(&why),
        Reachability::WithoutGpufetto => silent("it was started without gpufetto"),
        Reachability::AwaitingRuntime | Reachability::WithoutGpu => None,
    });
}

fn request_snapshot(
    pid: u32,
    connection: ControlConnection,
    request: &SnapshotRequest,
    patience: Duration,
) -> io::Result<Vec<u8>> {
    if !connection.greeting.knows_snapshots {
        return Err(io::Error::other("it was started with an older gpufetto"));
    }
    let order = Order {
        settings: request.settings.clone(),
        duration_nanos: Some(nanos(request.watch)),
        snapshot: Some(SnapshotOrder { pid }),
        ..Order::default()
    };
    connection.request_snapshot(&order, patience)
}
