//! The driver's checkpoint API tells whether the GPU is idle, and whether CUPTI has been attached.
//! No checkpoint is ever taken.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::Answer;
use crate::os::library::{Library, function_table};

function_table! {
    /// Since CUDA 12.8.
    Functions {
        state = "cuCheckpointProcessGetState"(i32, *mut u32) -> u32;
        lock = "cuCheckpointProcessLock"(i32, *mut Arguments) -> u32;
        unlock = "cuCheckpointProcessUnlock"(i32, *mut Arguments) -> u32;
    }
}

/// `CUcheckpointLockArgs`, which starts with a timeout, and `CUcheckpointUnlockArgs`.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Arguments([u32; 16]);

/// The driver refuses all of these calls once any tool has attached CUPTI. This one locks nothing.
pub fn has_cupti_been_attached(driver: &Library) -> bool {
    const NOT_SUPPORTED: u32 = 801;
    let pid = std::process::id().cast_signed();
    // SAFETY: the pointer is valid for the call.
    Functions::from_library(driver)
        .is_ok_and(|api| unsafe { (api.state)(pid, &mut 0) } == NOT_SUPPORTED)
}

/// Waits for the GPU by locking the process. That spares a capture, and also waits for calls that
/// change contexts, beside which CUPTI must not attach. The program's new calls wait too, but no
/// longer than `patience` at a time.
pub fn await_idle(driver: &Library, patience: Duration) -> Answer {
    /// Making or destroying a context takes far longer.
    const NO_WAIT: Duration = Duration::from_millis(5);
    const TIME_TO_ENTER_A_CALL: Duration = Duration::from_millis(1);
    let Ok(api) = Functions::from_library(driver) else { return Answer::Unknown };
    // One long call tends to follow another, as a new context follows a reset.
    for _ in 0..3 {
        let began = Instant::now();
        match lock_and_unlock(&api, patience) {
            Answer::Idle if began.elapsed() > NO_WAIT => std::thread::sleep(TIME_TO_ENTER_A_CALL),
            answer => return answer,
        }
    }
    lock_and_unlock(&api, patience)
}

fn lock_and_unlock(api: &Functions, patience: Duration) -> Answer {
    const NOT_READY: u32 = 600;
    let pid = std::process::id().cast_signed();
    let mut arguments = Arguments::default();
    // To the driver, 0 means for ever.
    arguments.0[0] = patience.as_millis().clamp(1, u32::MAX.into()) as u32;
    // SAFETY: the pointer is valid for the call.
    match unsafe { (api.lock)(pid, &mut arguments) } {
        0 => {
            // SAFETY: as above.
            unsafe { (api.unlock)(pid, &mut Arguments::default()) };
            Answer::Idle
        }
        NOT_READY => Answer::Busy,
        _ => Answer::Unknown,
    }
}
