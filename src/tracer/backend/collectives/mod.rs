//! Follows each thread's calls into NCCL or RCCL, and tells the worker which collectives the
//! thread's next kernels carry out.
//!
//! A call launches its kernel before it returns. Inside a group, calls wait for the group's end,
//! which launches one kernel for each communicator. Calls are counted while nothing is recorded
//! too, so that a session that starts late has the same numbers on every rank.

mod batch;
pub mod communicators;

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use smallvec::SmallVec;

use crate::os::clock;
use crate::trace::activity::{Collective, Name, Nanos, Operation};
use crate::tracer::intake::{self, JournalEntry};
use communicators::{CommunicatorTable, RequestPosition};

/// This limit on the requests in one group bounds our memory if a group never ends.
const MAX_GROUPED: usize = 64 << 10;

/// Whether a function of the library starts a group of calls, ends one, or does neither.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    None,
    Start,
    End {
        /// Whether the communicators' kernels are launched in the order of our ids for them.
        is_by_id: bool,
    },
}

/// One call of a collective, or one send or receive.
#[derive(Clone, Debug, Default)]
pub struct CollectiveRequest {
    pub operation: Operation,
    pub communicator: Option<u64>,
    /// The calling rank. It is needed only if this process has several ranks of the communicator.
    pub rank: Option<u32>,
    /// The size of the data. For an operation that splits it among ranks, this is one rank's share.
    pub bytes: u64,
    /// The peer of a send or a receive, or the root of a collective that has one.
    pub other_rank: Option<u32>,
    /// The reduction, as a value of `ncclRedOp_t`.
    pub reduction: Option<u32>,
    pub details: RequestDetails,
}

/// The facts about a request that NVTX's payloads lack. NCCL's plugin supplies them, and RCCL's
/// arguments supply the data type.
#[derive(Clone, Debug, Default)]
pub struct RequestDetails {
    pub data_type: Option<Name>,
    pub algorithm: Option<Name>,
    pub protocol: Option<Name>,
}

/// One thread's open calls and groups in the library, with the requests that they have made.
#[derive(Default)]
struct ThreadCalls {
    /// The depth of the thread's calls into the library. Only the outermost call is the program's
    /// own, so nested ones are ignored.
    nesting: u32,
    open_groups: u32,
    /// This is copied from the latest [`Grouping::End`].
    is_by_id: bool,
    requests: SmallVec<[(CollectiveRequest, RequestPosition); 2]>,
    /// This is set once the worker has been told of `requests`.
    announced: Option<Announcement>,
}

/// Notes that the worker has been told which collectives a thread is about to launch.
struct Announcement {
    time: Nanos,
    /// Whether a request has gained details since.
    is_outdated: bool,
}

thread_local! {
    /// This has no destructor, since registering one would take the loader's lock on the program's
    /// threads.
    static THREAD_CALLS: ManuallyDrop<RefCell<Option<ThreadCalls>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

fn with_thread_calls(body: impl FnOnce(&mut ThreadCalls)) {
    THREAD_CALLS.with(|calls| body(calls.borrow_mut().get_or_insert_default()));
}

/// Notes that the calling thread is entering a function of the library.
pub fn enter(grouping: Grouping) {
    with_thread_calls(|calls| {
        calls.nesting += 1;
        match grouping {
            Grouping::Start if calls.nesting == 1 => calls.open_groups += 1,
            Grouping::End { is_by_id } if calls.nesting == 1 => {
                calls.open_groups = calls.open_groups.saturating_sub(1);
                calls.is_by_id = is_by_id;
                calls.announce();
            }
            _ => {}
        }
    });
}

/// Notes the operation that the calling thread's current function asks for. It must be called
/// before that function launches anything.
pub fn request(request: CollectiveRequest) {
    request_with_table(request, communicators::table());
}

/// Does the work of [`request`] for a caller that has already locked the table of communicators.
/// The lock is released as soon as the request has its number.
pub fn request_with_table(
    request: CollectiveRequest,
    mut table: MutexGuard<'_, CommunicatorTable>,
) {
    with_thread_calls(|calls| {
        if calls.nesting == 1 {
            let position = table.count(&request);
            drop(table);
            if calls.requests.len() < MAX_GROUPED {
                calls.requests.push((request, position));
            }
            calls.announce();
        }
    });
}

/// Lets `update` add details to the thread's latest request from this rank of this communicator.
pub fn describe(communicator: u64, rank: u32, update: impl FnOnce(&mut RequestDetails)) {
    with_thread_calls(|calls| {
        let is_meant = |(request, position): &&mut (CollectiveRequest, RequestPosition)| {
            request.communicator == Some(communicator) && position.rank == Some(rank)
        };
        if let Some((request, _)) = calls.requests.iter_mut().rfind(is_meant) {
            update(&mut request.details);
            if let Some(announcement) = &mut calls.announced {
                announcement.is_outdated = true;
            }
        }
    });
}

/// Notes that the calling thread is returning from a function of the library. Once it has left all
/// calls and groups, an empty batch tells the worker that its later kernels are not collectives.
pub fn leave() {
    with_thread_calls(|calls| {
        calls.nesting = calls.nesting.saturating_sub(1);
        if calls.nesting > 0 || calls.open_groups > 0 {
            return;
        }
        if let Some(Announcement { time, is_outdated }) = calls.announced.take() {
            // NCCL reports the algorithm after the launch. The corrected batch is backdated, so
            // that it still comes before the launch.
            if is_outdated {
                write(time + 1, || calls.batch());
            }
            write(clock::now(), Box::default);
        }
        calls.requests = SmallVec::new();
    });
}

impl ThreadCalls {
    /// Tells the worker of the requests, unless an open group still delays their launch.
    fn announce(&mut self) {
        if self.open_groups == 0 && !self.requests.is_empty() && intake::recording().is_some() {
            let time = clock::now();
            self.announced = Some(Announcement { time, is_outdated: false });
            write(time, || self.batch());
        }
    }

    fn batch(&self) -> Box<[Collective]> {
        batch::by_kernel(&self.requests, self.is_by_id)
    }
}

fn write(time: Nanos, batch: impl FnOnce() -> Box<[Collective]>) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], JournalEntry::Collectives { time, batch: batch() });
    }
}
