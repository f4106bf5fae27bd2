//! Follows each thread's calls into NCCL or RCCL, and tells the worker which collectives the
//! thread's next launches carry out.
//!
//! A call launches its work before it returns. Inside a group, calls wait for the group's end,
//! which launches them for each rank together. Calls are counted while nothing is recorded
//! too, so that a session that starts late has the same numbers on every rank.

pub mod communicators;
mod launch_order;

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::MutexGuard;

use smallvec::SmallVec;

use crate::os::clock;
use crate::trace::activity::{CollectiveBatch, CollectiveRequest, Nanos, RequestDetails};
use crate::tracer::intake::{self, JournalEntry};
use communicators::CommunicatorTable;
pub use launch_order::CommunicatorOrder;

/// This limit on the requests in one group bounds our memory if a group never ends.
const MAX_GROUPED: usize = 64 << 10;

/// Whether a function of the library starts a group of calls, ends one, or does neither.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    None,
    Start,
    End(CommunicatorOrder),
}

/// One thread's open calls and groups in the library, with the requests that they have made.
#[derive(Default)]
struct ThreadCalls {
    /// The depth of the thread's calls into the library. Only the outermost call is the program's
    /// own, so nested ones are ignored.
    nesting: u32,
    open_groups: u32,
    /// This is copied from the latest [`Grouping::End`].
    order: CommunicatorOrder,
    requests: SmallVec<[CollectiveRequest; 2]>,
    /// The communicators and ranks that have claimed requests by launching them, in that order.
    launched: Vec<(u64, u32)>,
    /// This is set once the worker has been told of `requests`.
    announced: Option<Announcement>,
}

/// Notes that the worker has been told which collectives a thread is about to launch.
struct Announcement {
    time: Nanos,
    /// Whether a request has gained details or a rank since.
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
            Grouping::End(order) if calls.nesting == 1 => {
                calls.open_groups = calls.open_groups.saturating_sub(1);
                calls.order = order;
                calls.requests.retain(|request| !request.is_solitary());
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
    mut request: CollectiveRequest,
    mut table: MutexGuard<'_, CommunicatorTable>,
) {
    with_thread_calls(|calls| {
        if calls.nesting == 1 {
            table.count(&mut request);
            drop(table);
            calls.requests.truncate(MAX_GROUPED - 1);
            calls.requests.push(request);
            calls.announce();
        }
    });
}

/// Notes that `rank` made the call that the thread is in, and numbers its request if that had no rank.
pub fn claim_current(communicator: u64, rank: u32) {
    with_thread_calls(|calls| {
        if let Some(request) = calls.requests.last_mut()
            && (request.communicator, request.rank) == (Some(communicator), None)
        {
            request.rank = Some(rank);
            communicators::table().count(request);
            calls.note_change();
        }
    });
}

/// Notes that `rank` has launched a request for which `matches` holds. The first such request that has
/// no rank becomes its own, since those are all alike.
pub fn claim_launched(communicator: u64, rank: u32, matches: impl Fn(&CollectiveRequest) -> bool) {
    with_thread_calls(|calls| {
        let is_meant = |request: &&mut CollectiveRequest| {
            (request.communicator, request.rank) == (Some(communicator), None) && matches(request)
        };
        if let Some(request) = calls.requests.iter_mut().find(is_meant) {
            request.rank = Some(rank);
            if !calls.launched.contains(&(communicator, rank)) {
                calls.launched.push((communicator, rank));
            }
            calls.note_change();
        }
    });
}

/// Lets `update` add details to the thread's latest request from this rank of this communicator.
pub fn describe(communicator: u64, rank: u32, update: impl FnOnce(&mut RequestDetails)) {
    with_thread_calls(|calls| {
        let is_meant = |request: &&mut CollectiveRequest| {
            (request.communicator, request.rank) == (Some(communicator), Some(rank))
        };
        if let Some(request) = calls.requests.iter_mut().rfind(is_meant) {
            update(&mut request.details);
            calls.note_change();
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
            // NCCL reports the algorithm after the launch. The corrected batch has the time of
            // the one that it replaces.
            if is_outdated {
                write(time, || CollectiveBatch { is_correction: true, ..calls.batch() });
            }
            write(clock::now(), CollectiveBatch::default);
        }
        (calls.requests, calls.launched) = (SmallVec::new(), Vec::new());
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

    fn note_change(&mut self) {
        if let Some(announcement) = &mut self.announced {
            announcement.is_outdated = true;
        }
    }

    fn batch(&self) -> CollectiveBatch {
        launch_order::batch_of(&self.requests, self.order, &self.launched)
    }
}

fn write(time: Nanos, batch: impl FnOnce() -> CollectiveBatch) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], JournalEntry::Collectives { time, batch: batch() });
    }
}
