//! Starts Level Zero's system management, for the counters of later sessions.
//!
//! The first `zesInit` has the loader fill its dispatch tables again, which switches its tracing
//! layer off. So it can only come with the first `zeInit`, which does the same.
#![allow(unsafe_code)]

use std::env;
use std::sync::atomic::{AtomicU32, Ordering};

use super::loader::{self, SUCCESS};

const NOT_TRIED: u32 = u32::MAX;

static STATUS: AtomicU32 = AtomicU32::new(NOT_TRIED);

pub fn start() {
    // That variable starts it in an older way, which the program relies on and `zesInit` would end.
    if env::var_os("ZES_ENABLE_SYSMAN").is_none_or(|value| value != "1") {
        // SAFETY: it has the signature of `zeInit`.
        STATUS
            .store(unsafe { loader::call_init(loader::function("zesInit"), 0) }, Ordering::SeqCst);
    }
}

pub fn check_started() -> Result<(), String> {
    match STATUS.load(Ordering::SeqCst) {
        SUCCESS => Ok(()),
        NOT_TRIED => Err("the program started with counters=off or ZES_ENABLE_SYSMAN=1".to_owned()),
        status => Err(format!("zesInit failed with error {status:#x}")),
    }
}
