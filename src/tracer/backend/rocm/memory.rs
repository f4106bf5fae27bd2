//! Records allocations from the arguments of HIP's calls. Those are the same in every release of
//! the SDK, and only some releases have records of allocations.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;

use super::sdk::ARGUMENTS;
use crate::os::library::{Library, function_table};
use crate::os::per_process::PerProcess;
use crate::os::{clock, process};
use crate::trace::activity::memory::{MemoryCall, MemoryChange};
use crate::trace::activity::{Api, CorrelationId, DeviceId};
use crate::tracer::annotate::memory::MemoryRuntime;
use crate::tracer::annotate::memory::driver_calls::{self, Request};
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::backend::registry::ApiFunction;
use crate::tracer::intake::{Intake, JournalEntry};

/// A call's payload ends in a `rocprofiler_hip_api_retval_t`, which has this size.
const RESULT_BYTES: usize = 24;
const OUT_OF_MEMORY: u32 = 2;

function_table! {
    HipFunctions {
        get_free_memory = "hipMemGetInfo"(*mut usize, *mut usize) -> u32;
    }
}

static HIP: PerProcess<HipFunctions> = PerProcess::empty();

thread_local! {
    static REQUEST: Cell<Option<Request>> = const { Cell::new(None) };
}

/// Finds the functions of HIP that the program's threads will need. This takes the loader's lock,
/// which they must not.
pub fn find_functions() {
    let library = process::mapped_library("libamdhip64").and_then(Library::already_loaded);
    if let Some(functions) = library.and_then(|it| HipFunctions::from_library(&it).ok()) {
        HIP.get_or_init(|| functions);
    }
}

/// Returns whether `function` allocates or frees a block that is known by its address.
pub fn is_followed(function: &ApiFunction) -> bool {
    matches!(function.memory, Some(MemoryCall::AllocateBytes | MemoryCall::Free))
        && !function.call.name.starts_with("hipMem")
}

pub fn on_entry(
    function: &ApiFunction,
    call: CorrelationId,
    payload: RecordBytes,
) -> Result<(), Malformed> {
    REQUEST.set(None);
    let Some(intake) = driver_calls::wanted() else { return Ok(()) };
    if function.memory == Some(MemoryCall::AllocateBytes) {
        REQUEST.set(Some(Request::begin(call, Some(payload.u64(ARGUMENTS + 8)?), intake)));
    } else if let address @ 1.. = payload.u64(ARGUMENTS)? {
        driver_calls::on_free(call, intake);
        // Once the call has freed the block, another thread may be given its address.
        record(MemoryChange::Freed { address, block: None, call: Some(call) }, intake);
    }
    Ok(())
}

/// Follows the end of a call that was made on HIP's GPU number `current_device`.
///
/// # Safety
/// `payload` is that of the call which [`on_entry`] last saw on this thread, as it returns.
pub unsafe fn on_exit(
    call: CorrelationId,
    current_device: u32,
    payload: RecordBytes,
) -> Result<(), Malformed> {
    let (Some(request), Some(intake)) = (REQUEST.take(), driver_calls::wanted()) else {
        return Ok(());
    };
    let Some(device) = HipMemory::device(current_device) else { return Ok(()) };
    match payload.u32(payload.0.len().checked_sub(RESULT_BYTES).ok_or(Malformed)?)? {
        0 => {
            let result = ptr::with_exposed_provenance::<u64>(payload.u64(ARGUMENTS)? as usize);
            // SAFETY: the call has succeeded, so it has written an address through this pointer.
            let (address, bytes) = (unsafe { result.read() }, payload.u64(ARGUMENTS + 8)?);
            record(MemoryChange::Allocated { device, address, bytes, call: Some(call) }, intake);
            request.succeed(intake);
        }
        OUT_OF_MEMORY => request.fail::<HipMemory>(device, intake),
        _ => {}
    }
    Ok(())
}

fn record(change: MemoryChange, intake: &'static Intake) {
    let (time, change) = (clock::now(), Box::new(change));
    intake.write(&[], JournalEntry::Memory { time, stack: None, change });
}

pub struct HipMemory;

impl MemoryRuntime for HipMemory {
    fn device(ordinal: u32) -> Option<DeviceId> {
        Some(DeviceId { api: Api::Hip, ordinal })
    }

    fn free_bytes() -> Option<u64> {
        let mut free = 0;
        // SAFETY: both pointers are valid for the call.
        let status = unsafe { (HIP.get()?.get_free_memory)(&mut free, &mut 0) };
        if status == 0 { Some(free as u64) } else { None }
    }
}
