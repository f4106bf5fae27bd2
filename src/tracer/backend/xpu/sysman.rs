//! Starts Sysman, Level Zero's API for system management, which the GPU counters come from.
//!
//! The first `zesInit` makes the loader fill its dispatch tables again, which switches its tracing
//! layer off. So in a job, Sysman can start only right after the first `zeInit`, which has the same
//! effect and comes before tracing is switched on.
#![allow(unsafe_code)]

use std::env;
use std::sync::atomic::{AtomicU32, Ordering};

use super::loader::{self, SUCCESS};

const NOT_TRIED: u32 = u32::MAX;

/// The result of `zesInit`, or [`NOT_TRIED`].
static STATUS: AtomicU32 = AtomicU32::new(NOT_TRIED);

pub fn start() {
    // SAFETY: `zesInit` has the signature of `zeInit`.
    STATUS.store(unsafe { loader::call_init(loader::function("zesInit"), 0) }, Ordering::SeqCst);
}

/// Starts Sysman in a traced job. That changes the job's own loader, so the job must have asked for
/// counters.
pub fn start_in_job() {
    // This variable selects an older way to start Sysman. A program that sets it relies on that
    // way, which `zesInit` would disable.
    if env::var_os("ZES_ENABLE_SYSMAN").is_none_or(|value| value != "1") {
        start();
    }
}

pub fn check_started() -> Result<(), String> {
    match STATUS.load(Ordering::SeqCst) {
        SUCCESS => Ok(()),
        NOT_TRIED => Err("with no `gpufetto record`, Intel's need a program that started with \
                          counters=on and without ZES_ENABLE_SYSMAN=1"
            .to_owned()),
        status => Err(format!("zesInit failed with error {status:#x}")),
    }
}
