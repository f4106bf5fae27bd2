//! Observes the calls with which the program takes memory from the driver and gives it back.
//!
//! A vendor's record of an allocation does not say who made it. So each such call records its
//! stack, and the library that it came from, which tells NCCL's memory from cuBLAS's and PyTorch's.

use std::sync::atomic::Ordering;

use super::{MemoryRuntime, WANTS_MEMORY, pytorch, record_failure, retries};
use crate::os::clock;
use crate::trace::activity::memory::{MemoryChange, is_pytorchs_allocator};
use crate::trace::activity::native_owner::is_runtime_module;
use crate::trace::activity::{Callsite, CorrelationId, DeviceId, Name, Nanos, Stack};
use crate::tracer::annotate;
use crate::tracer::intake::{self, Intake, JournalEntry};

/// A call that asks the driver for memory, from its entry to its exit.
#[derive(Clone, Copy)]
pub struct Request {
    start: Nanos,
    /// This is `None` if the function takes no size.
    bytes: Option<u64>,
    caller: Caller,
}

/// Who makes a call, as far as that decides who reports its failure.
#[derive(Clone, Copy)]
enum Caller {
    /// PyTorch's allocator makes it, for the request with this identity. It tries again after a
    /// failure, and reports a final one itself.
    PyTorch(usize),
    /// The native stack is not known, so the caller may be PyTorch's allocator.
    PerhapsPyTorch,
    Other,
}

/// Returns the intake if some session wants to know who holds the memory.
#[inline]
pub fn wanted() -> Option<&'static Intake> {
    intake::recording().filter(|_| WANTS_MEMORY.load(Ordering::Relaxed))
}

impl Request {
    /// Records who makes the call `call`. That has to be done as it begins, since the vendor may
    /// deliver its record before it returns.
    pub fn begin(call: CorrelationId, bytes: Option<u64>, intake: &'static Intake) -> Self {
        let (time, native) = (clock::now(), annotate::native_stack());
        let stack = annotate::on_allocation(time, intake);
        record_caller(call, time, stack, native.as_deref(), intake);
        Self { start: time, bytes, caller: Caller::of(native.as_ref()) }
    }

    pub fn succeed(self, intake: &'static Intake) {
        if let (Caller::Other, Some(bytes)) = (self.caller, self.bytes) {
            retries::on_direct_success(bytes, intake);
        }
    }

    /// Follows a call that found no room on `device`.
    pub fn fail<R: MemoryRuntime>(self, device: DeviceId, intake: &'static Intake) {
        let Self { start, bytes, caller } = self;
        match caller {
            Caller::PyTorch(request) => retries::on_room_needed(request, start),
            Caller::PerhapsPyTorch => {}
            Caller::Other => {
                retries::on_direct_failure(bytes, start);
                record_failure::<R>(device, bytes, None, intake);
            }
        }
    }
}

/// Follows the beginning of the call `call`, which frees memory.
pub fn on_free(call: CorrelationId, intake: &'static Intake) {
    let is_followed = pytorch::IS_FOLLOWED.load(Ordering::Relaxed);
    let native = if is_followed { annotate::native_stack() } else { None };
    match Caller::of(native.as_ref()) {
        Caller::PyTorch(request) => {
            let time = clock::now();
            retries::on_room_needed(request, time);
            record_caller(call, time, None, native.as_deref(), intake);
        }
        Caller::PerhapsPyTorch | Caller::Other => retries::on_direct_free(),
    }
}

fn record_caller(
    call: CorrelationId,
    time: Nanos,
    stack: Option<Stack>,
    native: Option<&Callsite>,
    intake: &'static Intake,
) {
    let library = native.and_then(calling_library);
    let change = Box::new(MemoryChange::Requested { call, library });
    intake.write(&[], JournalEntry::Memory { time, stack, change });
}

impl Caller {
    fn of(native: Option<&Stack>) -> Self {
        match native {
            _ if !pytorch::IS_FOLLOWED.load(Ordering::Relaxed) => Self::Other,
            Some(stack) => retries::request_of(stack).map_or(Self::Other, Self::PyTorch),
            None => Self::PerhapsPyTorch,
        }
    }
}

/// Returns the file name of the module that called the GPU's runtime. PyTorch's allocator counts as
/// that even if it went through another library, as it does for a `MemPool` of NCCL's memory.
fn calling_library(native: &Callsite) -> Option<Name> {
    let modules = || native.callsites().filter_map(|site| Some(&site.address.as_ref()?.module));
    let allocator = modules().find(|module| is_pytorchs_allocator(module.file_name()));
    let module = allocator.or_else(|| modules().find(|module| !is_runtime_module(module)))?;
    Some(module.file_name().into())
}
