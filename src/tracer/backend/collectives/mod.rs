//! Follows each thread's calls into NCCL or RCCL, and says what its next kernels will be.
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
use crate::tracer::intake::{self, Entry};
use communicators::{CommunicatorTable, Place};

/// Bounds what a group that never ends can make us keep.
const MAX_GROUPED: usize = 64 << 10;

/// What a function of the library does to groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Grouping {
    None,
    Start,
    /// With whether the communicators' kernels are launched in the order of our ids for them.
    End {
        is_by_id: bool,
    },
}

/// One call of a collective, or one send or receive.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub operation: Operation,
    pub communicator: Option<u64>,
    /// Needed only where one process has several of the communicator's ranks.
    pub rank: Option<u32>,
    /// One rank's share, for an operation that has shares.
    pub bytes: u64,
    /// The peer, or the root.
    pub other_rank: Option<u32>,
    /// As `ncclRedOp_t`.
    pub reduction: Option<u32>,
    pub details: Details,
}

/// What only some sources tell.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub data_type: Option<Name>,
    pub algorithm: Option<Name>,
    pub protocol: Option<Name>,
}

#[derive(Default)]
struct Caller {
    /// How many of the library's functions it is in. What they call themselves does not count.
    nesting: u32,
    open_groups: u32,
    is_by_id: bool,
    requests: SmallVec<[(Request, Place); 2]>,
    /// When the worker was told of `requests`, and whether more was learned since.
    announced: Option<(Nanos, bool)>,
}

thread_local! {
    /// Has no destructor, whose registration would take the loader's lock on the program's threads.
    static CALLER: ManuallyDrop<RefCell<Option<Caller>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

fn with_caller(body: impl FnOnce(&mut Caller)) {
    CALLER.with(|caller| body(caller.borrow_mut().get_or_insert_default()));
}

/// The calling thread enters a function of the library.
pub fn enter(grouping: Grouping) {
    with_caller(|caller| {
        caller.nesting += 1;
        match grouping {
            Grouping::Start if caller.nesting == 1 => caller.open_groups += 1,
            Grouping::End { is_by_id } if caller.nesting == 1 => {
                caller.open_groups = caller.open_groups.saturating_sub(1);
                caller.is_by_id = is_by_id;
                caller.announce();
            }
            _ => {}
        }
    });
}

/// Notes the operation that the calling thread's current function asks for. It must be called before
/// that function launches anything.
pub fn request(request: Request) {
    request_with_table(request, communicators::table());
}

/// Does the work of [`request`] for a caller that has already locked the table of communicators. The
/// lock is released as soon as the request has its number.
pub fn request_with_table(request: Request, mut table: MutexGuard<'_, CommunicatorTable>) {
    with_caller(|caller| {
        if caller.nesting == 1 {
            let place = table.count(&request);
            drop(table);
            if caller.requests.len() < MAX_GROUPED {
                caller.requests.push((request, place));
            }
            caller.announce();
        }
    });
}

/// Calls `learn` for the thread's latest request on this communicator.
pub fn describe(communicator: u64, rank: u32, learn: impl FnOnce(&mut Details)) {
    with_caller(|caller| {
        let is_meant = |(request, place): &&mut (Request, Place)| {
            request.communicator == Some(communicator) && place.rank == Some(rank)
        };
        if let Some((request, _)) = caller.requests.iter_mut().rfind(is_meant) {
            learn(&mut request.details);
            caller.announced = caller.announced.map(|(time, _)| (time, true));
        }
    });
}

pub fn leave() {
    with_caller(|caller| {
        caller.nesting = caller.nesting.saturating_sub(1);
        if caller.nesting > 0 || caller.open_groups > 0 {
            return;
        }
        if let Some((time, has_learned_more)) = caller.announced.take() {
            // The algorithm is told after the launch. This is dated back to come before it.
            if has_learned_more {
                write(time + 1, || caller.batch());
            }
            write(clock::now(), Box::default);
        }
        caller.requests = SmallVec::new();
    });
}

impl Caller {
    fn announce(&mut self) {
        if self.open_groups == 0 && !self.requests.is_empty() && intake::recording().is_some() {
            let time = clock::now();
            self.announced = Some((time, false));
            write(time, || self.batch());
        }
    }

    fn batch(&self) -> Box<[Collective]> {
        batch::by_kernel(&self.requests, self.is_by_id)
    }
}

fn write(time: Nanos, batch: impl FnOnce() -> Box<[Collective]>) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], Entry::Collectives { time, batch: batch() });
    }
}
