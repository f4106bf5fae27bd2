//! Starts Level Zero's system management, which the counters come from.
//!
//! The first `zesInit` has the loader fill its dispatch tables again, which switches its tracing
//! layer off. So in a job it can only come with the first `zeInit`, which does the same.
#![allow(unsafe_code)]

use std::env;
use std::sync::atomic::{AtomicU32, Ordering};

use super::loader::{self, SUCCESS};

const NOT_TRIED: u32 = u32::MAX;

static STATUS: AtomicU32 = AtomicU32::new(NOT_TRIED);

pub fn start() {
    // SAFETY: it has the signature of `zeInit`.
    STATUS.store(unsafe { loader::call_init(loader::function("zesInit"), 0) }, Ordering::SeqCst);
}

/// This changes the loader that the job uses, so it is only for a job that asks for it.
pub fn start_in_job() {
    // That variable starts it in an older way, which the program relies on and `zesInit` would end.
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
