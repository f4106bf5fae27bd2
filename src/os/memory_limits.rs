//! Finds how much more memory the process may take before a `ulimit` or a cgroup stops it.

use std::fs::{self, File};
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::fd::GuardedFd;

/// glibc reserves 64 MiB of addresses for each thread that allocates, ours and the vendor's.
const ADDRESSES_FOR_THREADS: u64 = 256 << 20;
/// Version 1 of cgroups shows "no limit" as a number just under 2^63.
const NO_LIMIT: u64 = 1 << 62;

/// The names that one version of cgroups uses.
struct CgroupVersion {
    /// The controller's name in `/proc/self/cgroup`. Version 2 leaves it empty.
    controller: &'static str,
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count caches, which the kernel frees before it kills
    /// anything.
    reclaimable: &'static [&'static str],
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: "",
        root: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    CgroupVersion {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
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
                usage: UsageSource::Status(open("/proc/self/status")?, line),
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
            UsageSource::Status(file, line) => number_after(line, &read(file)?)? << 10,
            UsageSource::Cgroup { total, statistics, reclaimable } => {
                let mut used: u64 = read(total)?.trim().parse().ok()?;
                // Reading the statistics is slow, since the kernel gathers them from every CPU.
                if self.bytes.saturating_sub(used) < enough {
                    let statistics = read(statistics)?;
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
    /// Returns the limits of the process's cgroup and of its ancestors. In a container, the
    /// cgroup's path may not exist below the root folder. The root is then the container's own
    /// cgroup.
    fn limits(&self) -> Vec<MemoryLimit> {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = memberships.lines().find_map(|line| {
            line.split_once(':')?.1.strip_prefix(self.controller)?.strip_prefix(":/")
        });
        let groups = own.into_iter().flat_map(|own| Path::new(own).ancestors());
        groups.filter_map(|group| self.limit_in(&Path::new(self.root).join(group))).collect()
    }

    fn limit_in(&self, folder: &Path) -> Option<MemoryLimit> {
        let bytes = fs::read_to_string(folder.join(self.limit)).ok()?.trim().parse().ok()?;
        if bytes >= NO_LIMIT {
            return None;
        }
        let usage = UsageSource::Cgroup {
            total: open(folder.join(self.usage))?,
            statistics: open(folder.join("memory.stat"))?,
            reclaimable: self.reclaimable,
        };
        Some(MemoryLimit { name: "its cgroup's limit", bytes, usage })
    }
}

fn open(path: impl AsRef<Path>) -> Option<GuardedFd> {
    File::open(path).ok().map(GuardedFd::for_file)
}

fn read(file: &GuardedFd) -> Option<String> {
    let mut bytes = [0; 8192];
    let length = rustix::io::pread(file.get().ok()?, &mut bytes, 0).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

/// Returns the number on the line of `text` whose first word is `key`.
fn number_after(key: &str, text: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(
        |mut words| if words.next() == Some(key) { words.next()?.parse().ok() } else { None },
    )
}

/// Returns how much of the process's memory is resident, not counting mapped files.
pub fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    number_after("RssAnon:", &status).or_else(|| number_after("VmRSS:", &status)).unwrap_or(0) << 10
}
