//! Launch delays and communication for each GPU. The names of the fields are keys of `--json`.

use serde::Serialize;

use crate::analysis::statistics::{add_saturating, quantile};
use crate::analysis::tables::rows::WorkRow;
use crate::analysis::timeline::overlap::Overlap;
use crate::analysis::timeline::view::{View, WorkList};
use crate::trace::activity::{Interval, Nanos};

/// The time from the start of a launch to the start of its kernel. Skewed clocks can make it
/// negative.
#[derive(Debug, Serialize)]
pub struct LaunchDelay {
    pub gpu: u32,
    pub median_ns: i64,
    pub p99_ns: i64,
    pub max_ns: i64,
}

/// How long a GPU communicated, and for how much of that time it also computed.
#[derive(Debug, Serialize)]
pub struct CommunicationTotal {
    pub gpu: u32,
    pub total_ns: Nanos,
    pub overlapped_ns: Nanos,
    /// This is true if the figures are scaled up from sampled replays.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_estimate: bool,
}

impl LaunchDelay {
    /// Returns `None` if no kernel in scope has its launch.
    pub fn of(view: &View<'_>, gpu: &WorkList) -> Option<Self> {
        let tables = view.tables;
        let delay = |kernel: &WorkRow| {
            Some(kernel.time.start.wrapping_sub(tables.launch_of(kernel)?.time.start).cast_signed())
        };
        let kernels = view.works_in_scope(gpu).filter(|work| tables.is_kernel(work));
        let delays = Vec::from_iter(kernels.filter_map(delay));
        let [median_ns, p99_ns] = [0.5, 0.99].map(|share| quantile(delays.iter().copied(), share));
        Some(Self { gpu: gpu.gpu, median_ns, p99_ns, max_ns: *delays.iter().max()? })
    }
}

impl CommunicationTotal {
    /// Returns `None` if the GPU did not communicate.
    pub fn of(view: &View<'_>, gpu: &WorkList) -> Option<Self> {
        let overlap = Overlap::of(view, view.works_in_scope(gpu));
        let mut total = Self { gpu: gpu.gpu, total_ns: 0, overlapped_ns: 0, is_estimate: false };
        for &(time, _) in overlap.communication.entries() {
            total.add(&overlap, time, 1);
        }
        if !view.tables.replays.is_empty() {
            // A sample that is out of scope may stand in for replays that are in scope.
            let overlap = Overlap::of(view, view.all_works(gpu));
            for (stand_in, count) in view.tables.stand_in_counts(view.indexes_in_scope(gpu)) {
                for (time, _) in overlap.communication_in(stand_in) {
                    total.add(&overlap, time, count);
                    total.is_estimate = true;
                }
            }
        }
        if total.total_ns > 0 { Some(total) } else { None }
    }

    fn add(&mut self, overlap: &Overlap<'_>, time: Interval, count: u64) {
        let overlapped = time.duration() - overlap.exposed_time(time);
        add_saturating(&mut self.total_ns, time.duration().saturating_mul(count));
        add_saturating(&mut self.overlapped_ns, overlapped.saturating_mul(count));
    }
}
