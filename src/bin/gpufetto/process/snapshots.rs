//! Asks processes for their snapshots, all at once and within a time limit.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use gpufetto::command_line::model::Process;
use gpufetto::command_line::os::TimeLimit;
use gpufetto::command_line::reading::SnapshotPackets;
use gpufetto::command_line::recorder::{ControlConnection, Order, SnapshotOrder};

use super::{ControlSockets, OsProcess, ProcessTable, Reachability};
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

/// All that is needed to ask one process, on a thread of its own.
struct Question {
    process: OsProcess,
    sockets: Vec<String>,
    has_listening_descendant: bool,
    request: SnapshotRequest,
}

/// What is known of one process so far. It is `None` if the process has nothing to do with GPUs.
type Answer = (u32, Option<SnapshotPackets>);

/// Returns a snapshot of each of `processes` that uses a GPU or has loaded gpufetto. If a process
/// gives none, its snapshot says why.
pub fn take_snapshots<'a>(
    table: &ProcessTable,
    processes: impl Iterator<Item = &'a OsProcess>,
    request: &SnapshotRequest,
) -> io::Result<Vec<SnapshotPackets>> {
    let deadline = Instant::now() + request.watch + ANSWER_WAIT.get();
    let mut sockets = ControlSockets::default();
    let processes = Vec::from_iter(processes.map(|process| (process, sockets.of(process))));
    let listening = || processes.iter().filter(|(_, names)| !names.is_empty()).map(|&(it, _)| it);
    let mut latest = BTreeMap::from_iter(listening().map(|process| {
        let identity = Process { pid: process.pid, ..Process::default() };
        (process.pid, Some(SnapshotPackets::of_silent(identity, NO_ANSWER)))
    }));
    let (sender, answers) = mpsc::channel();
    for &(process, ref names) in &processes {
        let is_descendant =
            |other: &OsProcess| !other.is(process) && table.is_under(other, process);
        let question = Question {
            process: process.clone(),
            sockets: names.clone(),
            has_listening_descendant: listening().any(is_descendant),
            request: request.clone(),
        };
        // Even reading a stuck process's files in `/proc` can block, so the thread is never joined.
        let sender = sender.clone();
        thread::Builder::new().spawn(move || question.ask(&sender))?;
    }
    drop(sender);
    let time_left = || deadline.saturating_duration_since(Instant::now());
    while let Ok((pid, snapshot)) = answers.recv_timeout(time_left()) {
        latest.insert(pid, snapshot);
    }
    Ok(latest.into_values().flatten().collect())
}

impl Question {
    /// Sends each better answer as it is found.
    fn ask(&self, out: &Sender<Answer>) {
        let process = &self.process;
        // Sending fails only once the time is up.
        let send = |snapshot| _ = out.send((process.pid, snapshot));
        let name = process.text("comm").unwrap_or_default().trim_end().to_owned();
        let identity =
            Process { pid: process.pid, name, rank: process.rank(), ..Process::default() };
        let silent = |why: &str| Some(SnapshotPackets::of_silent(identity.clone(), why));
        if !self.sockets.is_empty() {
            send(silent(NO_ANSWER));
        }
        send(match process.reachability_within(&self.sockets, self.patience()) {
            Reachability::Reachable(connection) => match self.request_snapshot(connection) {
                Ok(packets) => Some(SnapshotPackets { pid: process.pid, packets }),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => silent(NO_ANSWER),
                Err(_) if !process.is_running() => silent("it ended while it was watched"),
                Err(error) => silent(&error.to_string()),
            },
            Reachability::Unreachable(why) => silent(&why),
            Reachability::WithoutGpufetto => silent("it was started without gpufetto"),
            Reachability::AwaitingRuntime | Reachability::WithoutGpu => None,
        });
    }

    fn patience(&self) -> Duration {
        self.request.watch + ANSWER_WAIT.get()
    }

    fn request_snapshot(&self, connection: ControlConnection) -> io::Result<Vec<u8>> {
        if !connection.greeting.knows_snapshots {
            return Err(io::Error::other("it was started with an older gpufetto"));
        }
        // torchrun's own process starts CUDA to count the GPUs, and then only polls its ranks.
        let is_launcher =
            self.has_listening_descendant && self.process.gpus().is_none_or(|gpus| gpus.is_empty());
        let order = Order {
            settings: self.request.settings.clone(),
            duration_nanos: Some(nanos(self.request.watch)),
            snapshot: Some(SnapshotOrder { pid: self.process.pid, is_launcher }),
            ..Order::default()
        };
        connection.request_snapshot(&order, self.patience())
    }
}
