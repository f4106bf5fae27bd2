//! Samples the job's threads while they launch nothing, to say what the GPU was waiting for.
//!
//! ```text
//! launching threads ─► launchers ◄─ watcher ─► buffer ─► the worker ─► each session
//!                                      │
//!                       /proc, the cgroup, CPython's memory
//! ```
//!
//! A launching thread only notes the times of its calls. All else happens on one thread of ours,
//! which takes no GIL, sends no signal, and exists only while a session wants samples.

mod buffer;
mod launchers;
pub mod python;
mod stall_slice;
pub mod system_calls;
pub mod task;
mod throttling;
mod watcher;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use launchers::{on_call_begin, on_call_end};
pub use stall_slice::stall_slice;

use crate::os::{self, lock};
use crate::trace::activity::{HostSample, Nanos};
use crate::tracer::intake::Intake;
use buffer::SampleBuffer;
use watcher::Watcher;

/// The worker's handle on the sampling thread. Dropping it ends that thread.
pub struct Sampler(Arc<SamplerState>);

/// What the worker and the sampling thread share. The program's threads never touch it.
#[derive(Default)]
struct SamplerState {
    buffer: Mutex<SampleBuffer>,
    /// Whether any session allows Python's memory to be read.
    reads_python: AtomicBool,
    must_end: AtomicBool,
}

impl Sampler {
    pub fn start(intake: &'static Intake) -> Self {
        let state = Arc::<SamplerState>::default();
        let (shared, launchers) = (state.clone(), launchers::start_noting());
        let spawned = os::thread::spawn("gpufetto-sample", move || {
            let has_panicked = os::catch_panic(true, || {
                Watcher::new(&shared, launchers, intake).run();
                false
            });
            if has_panicked {
                intake.warn("host samples end here, after an internal error".to_owned());
            }
        });
        if let Err(error) = spawned {
            intake.warn(format!("there are no host samples: their thread cannot start: {error}"));
        }
        Self(state)
    }

    pub fn read_python(&self, is_wanted: bool) {
        self.0.reads_python.store(is_wanted, Ordering::Relaxed);
    }

    /// Returns the stalls that have ended by `now`, or have lasted too long to wait for their end.
    /// Each is one thread's samples, in order and with no gap between them.
    pub fn take_stalls(&self, now: Nanos) -> Vec<Vec<HostSample>> {
        lock(&self.0.buffer).take_stalls(now)
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        launchers::stop_noting();
        self.0.must_end.store(true, Ordering::Relaxed);
    }
}
