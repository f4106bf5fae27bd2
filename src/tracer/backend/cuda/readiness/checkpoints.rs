//! Uses the driver's checkpoint API to learn whether the GPU is idle, and whether CUPTI has been
//! attached. No checkpoint is ever taken.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::GpuState;
use crate::os::library::{Library, function_table};

function_table! {
    /// The driver has these functions from CUDA 12.8 on.
    Functions {
        state = "cuCheckpointProcessGetState"(i32, *mut u32) -> u32;
        lock = "cuCheckpointProcessLock"(i32, *mut LockArguments) -> u32;
        unlock = "cuCheckpointProcessUnlock"(i32, *mut LockArguments) -> u32;
    }
}

/// The layout of both `CUcheckpointLockArgs`, which starts with a timeout, and
/// `CUcheckpointUnlockArgs`.
#[derive(Default)]
#[repr(C, align(8))]
pub struct LockArguments([u32; 16]);

/// Returns whether any tool has ever attached CUPTI, after which the driver refuses every
/// checkpoint call. The call that is tried here locks nothing.
pub fn has_cupti_been_attached(driver: &Library) -> bool {
    const NOT_SUPPORTED: u32 = 801;
    let pid = std::process::id().cast_signed();
    // SAFETY: the pointer is valid for the call.
    Functions::from_library(driver)
        .is_ok_and(|api| unsafe { (api.state)(pid, &mut 0) } == NOT_SUPPORTED)
}

/// Waits for the GPU by taking the process's checkpoint lock. That does not harm an open capture.
/// It also waits for calls that change contexts, during which CUPTI must not attach. The program's
/// new calls wait too, but no longer than `timeout` at a time.
pub fn await_idle(driver: &Library, timeout: Duration) -> GpuState {
    /// A lock that came this quickly did not wait for a change of contexts, which takes far longer.
    const NO_WAIT: Duration = Duration::from_millis(5);
    const TIME_TO_ENTER_A_CALL: Duration = Duration::from_millis(1);
    let Ok(api) = Functions::from_library(driver) else { return GpuState::Unknown };
    // If the lock had to wait, it is taken again. One long call tends to follow another, as a new
    // context follows a reset.
    for _ in 0..3 {
        let began = Instant::now();
        match lock_and_unlock(&api, timeout) {
            GpuState::Idle if began.elapsed() > NO_WAIT => std::thread::sleep(TIME_TO_ENTER_A_CALL),
            state => return state,
        }
    }
    lock_and_unlock(&api, timeout)
}

fn lock_and_unlock(api: &Functions, timeout: Duration) -> GpuState {
    const NOT_READY: u32 = 600;
    let pid = std::process::id().cast_signed();
    let mut arguments = LockArguments::default();
    // The driver takes a timeout of 0 to mean that there is none.
    arguments.0[0] = timeout.as_millis().clamp(1, u32::MAX.into()) as u32;
    // SAFETY: the pointer is valid for the call.
    match unsafe { (api.lock)(pid, &mut arguments) } {
        0 => {
            // SAFETY: the pointer is valid for the call.
            unsafe { (api.unlock)(pid, &mut LockArguments::default()) };
            GpuState::Idle
        }
        NOT_READY => GpuState::Busy,
        _ => GpuState::Unknown,
    }
}
