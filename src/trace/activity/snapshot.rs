//! Where a process was at one moment, and whether it had moved in the time before.

use super::{Interval, Name, Nanos, Operation, Stack, ThreadId, ThreadState};

/// All that one process says when it is asked where it is.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The time for which the process was watched. The rest describes the end of that time.
    pub time: Interval,
    /// The pid by which whoever asked knows the process.
    pub pid: u32,
    /// Whether the process uses no GPU itself and has started others that do, as torchrun's has.
    pub is_launcher: bool,
    /// Why the process did not answer. If this is set, the lists are empty.
    pub silence: Option<Name>,
    /// Why the threads of a Python program have no stacks.
    pub lack_of_stacks: Option<Name>,
    /// The main thread comes first, unless it has ended.
    pub threads: Vec<ThreadSnapshot>,
    pub communicators: Vec<CommunicatorSnapshot>,
    /// Each thread's oldest launch that is not known to have finished. Only a process that is being
    /// recorded knows these.
    pub launches: Vec<UnfinishedLaunch>,
}

/// Where one thread was.
#[derive(Clone, Debug)]
pub struct ThreadSnapshot {
    pub id: ThreadId,
    pub name: Name,
    pub is_main: bool,
    /// The thread's Python stack.
    pub stack: Option<Stack>,
    pub state: Option<ThreadState>,
    pub system_call: Option<Name>,
    /// The file that the system call is about, as `/proc` names it.
    pub file: Option<Name>,
    pub holds_gil: bool,
    pub waits_for_gil: bool,
    /// Whether the thread was spinning or sleeping in a GPU's driver.
    pub is_in_gpu_driver: bool,
    pub motion: Motion,
}

/// This stands for the file of a system call on descriptor 0.
pub const STANDARD_INPUT: &str = "standard input";

/// How much a thread did while it was watched, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Motion {
    /// It slept, or spun inside one call of a GPU's driver.
    Still,
    /// It ran, but was never seen to get anywhere. It may be in a long call, or be polling.
    Busy,
    /// It got on, and was at the same line in nearly every look.
    Returning,
    Moving,
}

/// One rank's part in a communicator of NCCL or RCCL.
#[derive(Clone, Debug)]
pub struct CommunicatorSnapshot {
    /// The id is the same on all ranks.
    pub id: u64,
    pub size: Option<u32>,
    /// The rank within the communicator.
    pub rank: Option<u32>,
    pub sequences: Vec<CallSequence>,
}

/// Calls are numbered in separate sequences, so that the ranks that take part agree on the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SequenceKind {
    Collectives,
    Messages { direction: Operation, peer: Option<u32> },
}

/// The calls that one rank has made in one sequence.
#[derive(Clone, Debug)]
pub struct CallSequence {
    pub kind: SequenceKind,
    /// How many calls the rank has entered. That is also the number that its next call will get.
    pub entered: u64,
    /// The last few of those calls, with the newest last.
    pub latest: Vec<EnteredCall>,
}

/// A collective, a send or a receive that a rank has entered. Its kernel need not have finished.
#[derive(Clone, Copy, Debug)]
pub struct EnteredCall {
    pub operation: Operation,
    /// The size of the data. For an operation that splits it among ranks, this is one rank's share.
    pub bytes: u64,
    pub root: Option<u32>,
    /// How long before the end of the snapshot the call was made.
    pub age: Nanos,
}

/// A call whose GPU work is not known to have finished.
#[derive(Clone, Debug)]
pub struct UnfinishedLaunch {
    pub thread: ThreadId,
    pub call: Name,
    pub stack: Option<Stack>,
    /// How long before the end of the snapshot the call returned.
    pub age: Nanos,
}

impl CallSequence {
    /// Returns the latest calls, each with its number.
    pub fn numbered(&self) -> impl DoubleEndedIterator<Item = (u64, &EnteredCall)> {
        let first = self.entered.saturating_sub(self.latest.len() as u64);
        self.latest.iter().enumerate().map(move |(index, call)| (first + index as u64, call))
    }
}
