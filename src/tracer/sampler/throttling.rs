//! Notices that the job's cgroup has used up its quota of CPU time.

use std::fs;
use std::path::Path;

use crate::os::cgroup::{self, number_after};
use crate::os::fd::GuardedFd;
use crate::trace::activity::Nanos;

/// The names that one version of cgroups uses for its CPU controller.
struct CpuController {
    name: &'static str,
    /// This file begins with a number if the cgroup has a quota.
    quota: &'static str,
    /// This line of `cpu.stat` has the total time for which it was throttled, in `unit`.
    throttled: &'static str,
    unit: Nanos,
}

const CONTROLLERS: [CpuController; 2] = [
    CpuController {
        name: cgroup::UNIFIED,
        quota: "cpu.max",
        throttled: "throttled_usec",
        unit: 1000,
    },
    CpuController { name: "cpu", quota: "cpu.cfs_quota_us", throttled: "throttled_time", unit: 1 },
];

/// Follows the cgroups above the process that had a quota when the sampler started.
pub struct Throttling {
    statistics: Vec<(GuardedFd, &'static CpuController)>,
    total: Nanos,
}

impl Throttling {
    pub fn find() -> Self {
        let statistics = CONTROLLERS.iter().flat_map(|controller| {
            let folders = cgroup::own_and_ancestors(controller.name).into_iter();
            folders.filter_map(move |folder| Some((controller.statistics_in(&folder)?, controller)))
        });
        let mut throttling = Self { statistics: statistics.collect(), total: 0 };
        throttling.take_throttled_time();
        throttling
    }

    /// Returns for how long the job was throttled since the last call, summed over the CPUs. This
    /// is slow, since the kernel gathers the statistics from every CPU.
    pub fn take_throttled_time(&mut self) -> Nanos {
        let times = self.statistics.iter().filter_map(|(file, controller)| {
            Some(number_after(controller.throttled, &file.read_text()?)? * controller.unit)
        });
        let total = times.sum();
        total - std::mem::replace(&mut self.total, total).min(total)
    }
}

impl CpuController {
    /// Opens the statistics of the cgroup in `folder`, unless it has no quota.
    fn statistics_in(&self, folder: &Path) -> Option<GuardedFd> {
        let quota = fs::read_to_string(folder.join(self.quota)).ok()?;
        quota.split_whitespace().next()?.parse::<u64>().ok()?;
        GuardedFd::open(folder.join("cpu.stat"))
    }
}
