//! Samples the GPUs that a recording's process uses: power, clocks, temperature and activity.
//!
//! It happens in the process, which alone is there for every kind of session, and which knows
//! its GPUs. A thread of its own does it, since a driver may take long to answer.

mod amdgpu;
mod gate;
mod meter;
mod nvml;
mod poller;
mod sysman;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::activity::{Activity, Api, Device, DeviceId};
use crate::os;
use crate::os::log::log;
use poller::Poller;

pub const DEFAULT_INTERVAL: Duration = Duration::from_millis(125);
pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// For while the worker is held up.
const MAX_WAITING: usize = 4096;

/// Sampling ends when this is dropped.
pub struct Sampler {
    /// Those that have been described, and have not been used yet.
    unused: Vec<Device>,
    trace: u64,
    interval: Duration,
    /// None until the first GPU is used.
    polling: Option<Polling>,
}

/// Our ends of the thread's channels.
struct Polling {
    used: Sender<Device>,
    records: Receiver<Activity>,
    lost: Arc<AtomicU64>,
}

impl Sampler {
    /// Of the samplers that are given the same `trace`, in any process, one takes each GPU.
    pub fn new(trace: u64, interval: Duration) -> Self {
        Self { unused: Vec::new(), trace, interval, polling: None }
    }

    pub fn learn(&mut self, device: &Device) {
        if device.id.api != Api::Custom {
            self.unused.retain(|known| known.id != device.id);
            self.unused.push(device.clone());
        }
    }

    /// A job sees GPUs that are not its own, so only those that it uses are sampled.
    #[inline]
    pub fn note_use(&mut self, id: DeviceId) {
        if let Some(index) = self.unused.iter().position(|device| device.id == id) {
            self.start_on(index);
        }
    }

    #[cold]
    fn start_on(&mut self, index: usize) {
        let polling = self.polling.get_or_insert_with(|| Polling::start(self.trace, self.interval));
        // This fails only if there is no thread.
        let _ = polling.used.send(self.unused.swap_remove(index));
    }

    /// Returns how many readings were lost since the last call.
    pub fn drain(&mut self, take: impl FnMut(Activity)) -> u64 {
        let Some(polling) = &self.polling else { return 0 };
        polling.records.try_iter().for_each(take);
        polling.lost.swap(0, Ordering::Relaxed)
    }
}

impl Polling {
    fn start(trace: u64, interval: Duration) -> Self {
        let (used, gpus) = mpsc::channel();
        let (out, records) = mpsc::sync_channel(MAX_WAITING);
        let lost = Arc::<AtomicU64>::default();
        let poller = Poller { trace, interval, gpus, out, lost: lost.clone() };
        if let Err(error) = os::thread::spawn("gpufetto-gauges", || poller.run()) {
            log!(DEBUG, "no GPU counters: cannot start a thread: {error}");
        }
        Self { used, records, lost }
    }
}
