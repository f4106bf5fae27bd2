//! Follows the calls that allocate and free memory, for what CUPTI's records of them lack: who made
//! them, and which of them failed.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::call_state::CallId;
use super::callbacks::CallData;
use super::decode::{correlation, device};
use super::driver::Driver;
use crate::trace::activity::DeviceId;
use crate::trace::activity::memory::MemoryCall;
use crate::tracer::annotate::memory::MemoryRuntime;
use crate::tracer::annotate::memory::driver_calls::{self, Request};

/// The runtime and the driver have the same code for this error.
const OUT_OF_MEMORY: u32 = 2;

pub struct CudaMemory;

impl MemoryRuntime for CudaMemory {
    #[inline(always)]
    fn device(ordinal: u32) -> Option<DeviceId> {
        Some(device(ordinal))
    }

    fn free_bytes() -> Option<u64> {
        Driver::known()?.free_bytes()
    }
}

thread_local! {
    /// The outermost such call that the thread is in. A free has no request.
    static OPEN: Cell<Option<(CallId, Option<Request>)>> = const { Cell::new(None) };
}

/// # Safety
/// CUPTI passed `data` to the running callback, for the entry of a function of this `kind`.
pub unsafe fn on_entry(kind: MemoryCall, call: CallId, data: &CallData) {
    let Some(intake) = driver_calls::wanted() else { return };
    // The runtime goes on to call the driver, under the same id.
    let is_nested = OPEN.get().is_some_and(|(open, _)| open.correlation == call.correlation);
    if is_nested || data.parameters.is_null() {
        return;
    }
    // SAFETY: the parameters are a struct that begins with as many words as `kind` says.
    let argument = |index| unsafe { data.parameters.add(index).cast::<u64>().read() };
    let begin = |bytes| Some(Request::begin(correlation(call.correlation), bytes, intake));
    let request = match kind {
        MemoryCall::AllocateBytes => begin(Some(argument(1))),
        MemoryCall::AllocateOther => begin(None),
        // Programs free a null pointer to make a context.
        MemoryCall::Free if argument(0) == 0 => None,
        MemoryCall::Free => {
            driver_calls::on_free(correlation(call.correlation), intake);
            None
        }
    };
    OPEN.set(Some((call, request)));
}

pub fn on_exit(call: CallId, status: u32) {
    let Some((_, request)) = OPEN.get().filter(|&(open, _)| open == call) else { return };
    OPEN.set(None);
    let (Some(request), Some(intake)) = (request, driver_calls::wanted()) else { return };
    if status == 0 {
        request.succeed(intake);
    } else if status == OUT_OF_MEMORY
        && let Some(ordinal) = Driver::known().and_then(Driver::current_device)
    {
        request.fail::<CudaMemory>(device(ordinal), intake);
    }
}
