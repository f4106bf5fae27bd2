//! Switches the kernel records off for the launch of one graph, without losing other threads' work.
//!
//! The switch acts on the whole process. So the records go off only while no other thread is
//! launching, and a thread that comes to launch meanwhile waits until they are on again. The
//! launching thread announces itself before it looks at the switch, and the switching thread does
//! the reverse, so at least one of them sees the other.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::os::lock;
use crate::tracer::backend::cuda::client::KindSwitch;
use crate::tracer::backend::cuda::cupti::{CuptiError, Version};
use crate::tracer::backend::cuda::guarded_calls;
use crate::tracer::backend::cuda::layout::{WORK_KINDS, kind};

/// A thread waits at most this long for another's launch of a graph, which takes about 0.1 ms for
/// 400 nodes unless the GPU's queue is full.
const LONGEST_WAIT: Duration = Duration::from_millis(10);

/// The state of CUPTI's kernel records, as far as sampling has changed it.
#[derive(Default)]
pub struct KernelRecords {
    /// This is `None` while the records must not be switched. Its lock is held during a switch.
    switch: Mutex<Option<Switch>>,
    /// This is set from before the records go off until after they are on again.
    may_be_off: AtomicBool,
}

/// The kinds of records that go off for a launch, and the means of switching them.
#[derive(Clone, Copy)]
struct Switch {
    client: KindSwitch,
    kinds: &'static [u32],
}

impl Switch {
    /// Tries every kind, even after a failure.
    fn set(self, on: bool) -> Result<(), CuptiError> {
        self.kinds.iter().map(|&kind| self.client.set(kind, on)).fold(Ok(()), Result::and)
    }
}

impl KernelRecords {
    pub fn allow_switching(&self, client: KindSwitch, version: Version) {
        // CUPTI 13.5 keeps its timing code in a graph's kernels while any kind of work is recorded.
        let kinds: &[u32] =
            if version >= Version::CUDA_13_5 { &WORK_KINDS } else { &[kind::KERNEL] };
        *lock(&self.switch) = Some(Switch { client, kinds });
    }

    /// Switches the records on if they are off, and keeps them on.
    pub fn forbid_switching(&self) {
        let mut switch = lock(&self.switch);
        // The session is ending, so it misses nothing if this fails.
        let _ = self.restore(switch.take());
    }

    /// Switches the records off, unless another thread is launching or switching is forbidden.
    /// Returns whether they are off. After an error, some may be.
    pub fn switch_off(&self) -> Result<bool, CuptiError> {
        let guard = lock(&self.switch);
        let Some(switch) = *guard else { return Ok(false) };
        self.may_be_off.store(true, SeqCst);
        if !guarded_calls::is_alone() {
            self.may_be_off.store(false, SeqCst);
            return Ok(false);
        }
        switch.set(false).map(|()| true)
    }

    pub fn switch_on(&self) -> Result<(), CuptiError> {
        let switch = lock(&self.switch);
        self.restore(*switch)
    }

    /// Waits until the records are on, and returns false if that takes too long.
    #[inline]
    pub fn await_on(&self) -> bool {
        !self.may_be_off.load(SeqCst) || self.wait()
    }

    #[cold]
    fn wait(&self) -> bool {
        let deadline = Instant::now() + LONGEST_WAIT;
        // A sleep would outlast most launches.
        while self.may_be_off.load(SeqCst) {
            if Instant::now() > deadline {
                return false;
            }
            thread::yield_now();
        }
        true
    }

    fn restore(&self, switch: Option<Switch>) -> Result<(), CuptiError> {
        let Some(switch) = switch.filter(|_| self.may_be_off.load(SeqCst)) else { return Ok(()) };
        let result = switch.set(true);
        self.may_be_off.store(false, SeqCst);
        result
    }
}
