//! Finds how much more memory the process may take before a `ulimit` or a cgroup stops it.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::cgroup::{self, number_after};
use super::fd::GuardedFd;

/// glibc reserves 64 MiB of addresses for each thread that allocates, ours and the vendor's.
const ADDRESSES_FOR_THREADS: u64 = 256 << 20;
/// Version 1 of cgroups shows "no limit" as a number just under 2^63.
const NO_LIMIT: u64 = 1 << 62;

/// The names that one version of cgroups uses.
struct CgroupVersion {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count caches, which the kernel frees before it kills
    /// anything.
    reclaimable: &'static [&'static str],
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: cgroup::UNIFIED,
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    CgroupVersion {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

/// The limits that the process had when [`Self::find`] ran. If there were none, a check costs
/// nothing.
#[derive(Default)]
pub struct MemoryLimits(Vec<MemoryLimit>);

struct MemoryLimit {
    /// How a message to the user refers to this limit.
    name: &'static str,
    bytes: u64,
    usage: UsageSource,
}

/// Where to read how much of a limit is in use.
enum UsageSource {
    /// The line of `/proc/self/status` that starts with this key. It counts KiB.
    Status(GuardedFd, &'static str),
    Cgroup {
        total: GuardedFd,
        statistics: GuardedFd,
        reclaimable: &'static [&'static str],
    },
}

/// A limit that the process is close to, and how much is still free under it.
pub struct Shortage {
    pub limit: &'static str,
    pub free_bytes: u64,
}

impl MemoryLimits {
    pub fn find() -> Self {
        let of_process = [
            (Resource::As, "`ulimit -v`", "VmSize:", ADDRESSES_FOR_THREADS),
            (Resource::Data, "`ulimit -d`", "VmData:", 0),
        ];
        let of_process = of_process.into_iter().filter_map(|(resource, name, line, reserve)| {
            let bytes = getrlimit(resource).current?.saturating_sub(reserve);
            Some(MemoryLimit {
                name,
                bytes,
                usage: UsageSource::Status(GuardedFd::open("/proc/self/status")?, line),
            })
        });
        Self(of_process.chain(CGROUP_VERSIONS.iter().flat_map(CgroupVersion::limits)).collect())
    }

    /// Returns a limit under which fewer than `wanted` bytes are free, if there is one.
    pub fn shortage(&self, wanted: u64) -> Option<Shortage> {
        self.0.iter().find_map(|limit| {
            let free_bytes = limit.free_bytes(wanted)?;
            if free_bytes < wanted {
                Some(Shortage { limit: limit.name, free_bytes })
            } else {
                None
            }
        })
    }
}

impl MemoryLimit {
    /// Returns how much is free under this limit. If `enough` is free even without dropping caches,
    /// they are not looked up, and the true amount may be higher.
    fn free_bytes(&self, enough: u64) -> Option<u64> {
        let used = match &self.usage {
            UsageSource::Status(file, line) => number_after(line, &file.read_text()?)? << 10,
            UsageSource::Cgroup { total, statistics, reclaimable } => {
                let mut used: u64 = total.read_text()?.trim().parse().ok()?;
                // Reading the statistics is slow, since the kernel gathers them from every CPU.
                if self.bytes.saturating_sub(used) < enough {
                    let statistics = statistics.read_text()?;
                    let caches =
                        reclaimable.iter().filter_map(|key| number_after(key, &statistics));
                    used = used.saturating_sub(caches.sum());
                }
                used
            }
        };
        Some(self.bytes.saturating_sub(used))
    }
}

impl CgroupVersion {
    /// Returns the limits of the process's cgroup and of its ancestors.
    fn limits(&self) -> Vec<MemoryLimit> {
        let folders = cgroup::own_and_ancestors(self.controller);
        folders.iter().filter_map(|folder| self.limit_in(folder)).collect()
    }

    fn limit_in(&self, folder: &Path) -> Option<MemoryLimit> {
        let bytes = fs::read_to_string(folder.join(self.limit)).ok()?.trim().parse().ok()?;
        if bytes >= NO_LIMIT {
            return None;
        }
        let usage = UsageSource::Cgroup {
            total: GuardedFd::open(folder.join(self.usage))?,
            statistics: GuardedFd::open(folder.join("memory.stat"))?,
            reclaimable: self.reclaimable,
        };
        Some(MemoryLimit { name: "its cgroup's limit", bytes, usage })
    }
}

/// Returns how much of the process's memory is resident, not counting mapped files.
pub fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    number_after("RssAnon:", &status).or_else(|| number_after("VmRSS:", &status)).unwrap_or(0) << 10
}
