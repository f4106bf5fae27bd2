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
use crate::tracer::backend::cuda::cupti::CuptiError;
use crate::tracer::backend::cuda::layout::kind;
use crate::tracer::backend::cuda::transfers;

/// A thread waits at most this long for another's launch of a graph, which takes about 0.1 ms for
/// 400 nodes unless the GPU's queue is full.
const LONGEST_WAIT: Duration = Duration::from_millis(10);

/// The state of CUPTI's kernel records, as far as sampling has changed it.
#[derive(Default)]
pub struct KernelRecords {
    /// This is `None` while the records must not be switched. Its lock is held during a switch.
    switch: Mutex<Option<KindSwitch>>,
    /// This is set from before the records go off until after they are on again.
    may_be_off: AtomicBool,
}

impl KernelRecords {
    pub fn allow_switching(&self, switch: KindSwitch) {
        *lock(&self.switch) = Some(switch);
    }

    /// Switches the records on if they are off, and keeps them on.
    pub fn forbid_switching(&self) {
        let mut switch = lock(&self.switch);
        // The session is ending, so it misses nothing if this fails.
        let _ = self.restore(switch.take());
    }

    /// Switches the records off, unless another thread is launching or switching is forbidden.
    /// Returns whether they are off.
    pub fn switch_off(&self) -> Result<bool, CuptiError> {
        let guard = lock(&self.switch);
        let Some(switch) = *guard else { return Ok(false) };
        self.may_be_off.store(true, SeqCst);
        let is_off = match transfers::is_alone() {
            true => switch.set(kind::KERNEL, false).map(|()| true),
            false => Ok(false),
        };
        self.may_be_off.store(matches!(is_off, Ok(true)), SeqCst);
        is_off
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

    fn restore(&self, switch: Option<KindSwitch>) -> Result<(), CuptiError> {
        let Some(switch) = switch.filter(|_| self.may_be_off.load(SeqCst)) else { return Ok(()) };
        let result = switch.set(kind::KERNEL, true);
        self.may_be_off.store(false, SeqCst);
        result
    }
}
