//! All that a snapshot says about one process. The names of the fields are keys of `--json`.

use serde::Serialize;

use super::activity::{Activity, ActivityKind};
use super::watched_process::WatchedProcess;
use crate::analysis::tables::call_tree::SourceLine;
use crate::trace::activity::collective::communicator_name;
use crate::trace::activity::snapshot::{
    CommunicatorSnapshot, Motion, SequenceKind, ThreadSnapshot,
};
use crate::trace::activity::{Name, Nanos, state_name};

/// One process, and where it was.
#[derive(Debug, Serialize)]
pub struct ProcessListing {
    pub pid: u32,
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub name: String,
    pub is_launcher: bool,
    pub activity: ActivityKind,
    /// The user's line of the thread that shows the activity.
    pub source: Option<SourceLine>,
    pub watched_ns: Nanos,
    pub why_no_answer: Option<Name>,
    pub why_no_stacks: Option<Name>,
    pub threads: Vec<ThreadListing>,
    pub communicators: Vec<SequenceListing>,
    pub unfinished_launches: Vec<LaunchListing>,
}

#[derive(Debug, Serialize)]
pub struct ThreadListing {
    pub tid: u32,
    pub name: Name,
    pub is_main: bool,
    pub state: Option<&'static str>,
    pub system_call: Option<Name>,
    pub file: Option<Name>,
    pub holds_gil: bool,
    pub waits_for_gil: bool,
    pub is_in_gpu_driver: bool,
    /// Whether the thread was seen to get anywhere during the watch.
    pub has_moved: bool,
    /// The innermost frame comes first.
    pub stack: Vec<SourceLine>,
}

/// One rank's collectives in a communicator, or its messages in one direction with one peer.
#[derive(Debug, Serialize)]
pub struct SequenceListing {
    pub communicator: String,
    pub group_size: Option<u32>,
    pub group_rank: Option<u32>,
    pub peer: Option<u32>,
    pub entered: u64,
    /// The newest call comes last.
    pub latest: Vec<CallListing>,
}

#[derive(Debug, Serialize)]
pub struct CallListing {
    pub sequence: u64,
    pub collective: &'static str,
    pub bytes: u64,
    pub root: Option<u32>,
    pub age_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct LaunchListing {
    pub tid: u32,
    pub call: Name,
    pub source: Option<SourceLine>,
    pub age_ns: Nanos,
}

impl ProcessListing {
    pub fn new(process: &WatchedProcess, activity: &Activity<'_>) -> Self {
        let WatchedProcess { identity, snapshot, launch_lines } = process;
        let launches = snapshot.launches.iter().zip(launch_lines).map(|(launch, line)| {
            let (tid, call) = (launch.thread.0, launch.call.clone());
            LaunchListing { tid, call, source: line.clone(), age_ns: launch.age }
        });
        Self {
            pid: snapshot.pid,
            rank: identity.rank,
            host: identity.host.clone(),
            name: identity.name.clone(),
            is_launcher: snapshot.is_launcher,
            activity: activity.kind,
            source: activity.source(),
            watched_ns: snapshot.time.duration(),
            why_no_answer: snapshot.silence.clone(),
            why_no_stacks: snapshot.lack_of_stacks.clone(),
            threads: snapshot.threads.iter().map(ThreadListing::new).collect(),
            communicators: snapshot.communicators.iter().flat_map(SequenceListing::all).collect(),
            unfinished_launches: launches.collect(),
        }
    }
}

impl ThreadListing {
    fn new(thread: &ThreadSnapshot) -> Self {
        let frames = thread.stack.iter().flat_map(|stack| stack.frames());
        Self {
            tid: thread.id.0,
            name: thread.name.clone(),
            is_main: thread.is_main,
            state: thread.state.map(state_name),
            system_call: thread.system_call.clone(),
            file: thread.file.clone(),
            holds_gil: thread.holds_gil,
            waits_for_gil: thread.waits_for_gil,
            is_in_gpu_driver: thread.is_in_gpu_driver,
            has_moved: thread.motion > Motion::Busy,
            stack: frames.map(SourceLine::of_frame).collect(),
        }
    }
}

impl SequenceListing {
    /// A communicator that has had no call is listed too, since that may be what the others lack.
    fn all(member: &CommunicatorSnapshot) -> Vec<Self> {
        let listing = |peer, entered, latest| Self {
            communicator: communicator_name(member.id).to_string(),
            group_size: member.size,
            group_rank: member.rank,
            peer,
            entered,
            latest,
        };
        if member.sequences.is_empty() {
            return vec![listing(None, 0, Vec::new())];
        }
        let listings = member.sequences.iter().map(|sequence| {
            let peer = match sequence.kind {
                SequenceKind::Collectives => None,
                SequenceKind::Messages { peer, .. } => peer,
            };
            let calls = sequence.numbered().map(|(number, call)| CallListing {
                sequence: number,
                collective: call.operation.name(),
                bytes: call.bytes,
                root: call.root,
                age_ns: call.age,
            });
            listing(peer, sequence.entered, calls.collect())
        });
        listings.collect()
    }
}
