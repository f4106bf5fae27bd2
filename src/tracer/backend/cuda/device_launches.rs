//! Detects code that can launch kernels or graphs from the GPU. CUPTI gives no record of such work.
//!
//! Nothing in the records shows that such work ran. But the code that can launch it calls CUDA's
//! device runtime, so we search each module for the names of those functions as it is loaded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memchr::memmem;

pub const WARNING: &str = "the program has code that launches kernels or graphs from the GPU. \
    CUPTI gives no record of those, so the trace lacks any that ran";

const FUNCTIONS: [&str; 2] = ["cudaCDP2LaunchDevice", "cudaGraphLaunch"];

static ARE_POSSIBLE: AtomicBool = AtomicBool::new(false);

pub fn on_module_loaded(cubin: &[u8]) {
    if FUNCTIONS.iter().any(|function| memmem::find(cubin, function.as_bytes()).is_some()) {
        ARE_POSSIBLE.store(true, Relaxed);
    }
}

pub fn are_possible() -> bool {
    ARE_POSSIBLE.load(Relaxed)
}
