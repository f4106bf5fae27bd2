//! Tells which GPUs a process uses, from the devices that it has mapped.
//!
//! No vendor's library is asked, because those name processes by pids that mean nothing inside a
//! container.

use std::collections::BTreeSet;
use std::fs;

use gpufetto::command_line::model::PciAddress;
use gpufetto::command_line::os::{GpuNumbering, nvidia};

use super::{Mapping, OsProcess};

/// The compute drivers of AMD and Intel, which are loaded only once HIP or Level Zero starts.
/// Graphics programs map the same devices without loading them.
const COMPUTE_DRIVERS: [&str; 2] = ["libhsa-runtime64.so", "libze_intel_gpu.so"];

impl OsProcess {
    /// Returns the GPUs on which the process has a context, numbered as in traces.
    ///
    /// Returns `None` if it has not started a GPU runtime, or has only inherited one through
    /// `fork`, as a DataLoader's worker does.
    pub fn gpus(&self) -> Option<BTreeSet<u32>> {
        let mappings = self.mappings().ok()?;
        let gpus = mapped_gpus(self.pid, &mappings)?;
        // A forked child does not inherit the mappings of these two devices.
        let is_own = |mapping: &Mapping| matches!(device(mapping), Some("nvidia-uvm" | "kfd"));
        let parents_gpus = || mapped_gpus(self.parent, &Self::read(self.parent)?.mappings().ok()?);
        let has_cuda_context = !gpus.is_empty() && mappings.iter().any(is_cuda_driver);
        let is_inherited = self.has_forked_without_exec()
            && !mappings.iter().any(is_own)
            && (has_cuda_context || parents_gpus().is_some());
        if is_inherited { None } else { Some(gpus) }
    }

    pub fn has_started_cuda(&self) -> bool {
        let mappings = self.mappings().unwrap_or_default();
        mappings.iter().any(|mapping| nvidia_minor(mapping).is_some())
            && mappings.iter().any(is_cuda_driver)
    }
}

/// Returns the GPUs on which a process has a context, or `None` if its `mappings` show no GPU
/// runtime. They do not show Intel's tiles, so those appear as their cards.
fn mapped_gpus(pid: u32, mappings: &[Mapping]) -> Option<BTreeSet<u32>> {
    let has_cuda = mappings.iter().any(is_cuda_driver);
    let has_other_driver = mappings.iter().any(|mapping| {
        COMPUTE_DRIVERS.iter().any(|driver| mapping.file_name().starts_with(driver))
    });
    let mut has_started = false;
    let mut nvidia_minors = BTreeSet::new();
    let mut render_nodes = BTreeSet::new();
    for mapping in mappings {
        if has_cuda && let Some(minor) = nvidia_minor(mapping) {
            has_started = true;
            // `cuInit` maps a write-only page of every visible GPU, which does not show a context.
            if mapping.permissions.starts_with('r') {
                nvidia_minors.insert(minor);
            }
        } else if has_other_driver
            && let Some(node) = device(mapping).and_then(|name| name.strip_prefix("dri/"))
        {
            has_started = true;
            render_nodes.insert(node);
        }
    }
    if !has_started {
        return None;
    }
    let numbering = &GpuNumbering::read();
    let nvidia = nvidia_minors.into_iter().flat_map(|minor| nvidia_gpus(pid, minor, numbering));
    let amd_and_intel = render_nodes.into_iter().filter_map(render_address);
    Some(nvidia.chain(amd_and_intel.map(|address| numbering.number(address, 0))).collect())
}

/// Returns the number of the card `/dev/nvidiaN`, or those of the process's MIG instances on it.
fn nvidia_gpus(pid: u32, minor: u32, numbering: &GpuNumbering) -> Vec<u32> {
    let Some(card) = nvidia::address_of_minor(minor) else { return vec![minor] };
    let mut parts = nvidia::mig_parts_in_use(pid, card);
    if parts.is_empty() {
        parts.push(0);
    }
    parts.into_iter().map(|part| numbering.number(card, part)).collect()
}

fn is_cuda_driver(mapping: &Mapping) -> bool {
    mapping.file_name().starts_with("libcuda.so")
}

/// Returns the path of a mapped device below `/dev`. Seen from outside a container, the full path
/// may start with the container's root folder.
fn device(mapping: &Mapping) -> Option<&str> {
    Some(mapping.path.rsplit_once("/dev/")?.1)
}

/// Returns the N of a mapping of `/dev/nvidiaN`.
fn nvidia_minor(mapping: &Mapping) -> Option<u32> {
    device(mapping)?.strip_prefix("nvidia")?.parse().ok()
}

/// Returns the address of the GPU behind `/dev/dri/NODE`.
fn render_address(node: &str) -> Option<PciAddress> {
    let device = fs::canonicalize(format!("/sys/class/drm/{node}/device")).ok()?;
    PciAddress::parse(device.file_name()?.to_str()?).or_else(|| amd_partition_address(node))
}

/// Each AMD partition but the first has a platform device of its own. Only the topology of AMD's
/// compute driver says where that is.
fn amd_partition_address(node: &str) -> Option<PciAddress> {
    let minor: u32 = node.strip_prefix("renderD")?.parse().ok()?;
    fs::read_dir("/sys/class/kfd/kfd/topology/nodes").ok()?.flatten().find_map(|gpu| {
        let properties = fs::read_to_string(gpu.path().join("properties")).ok()?;
        let number = |key: &str| {
            let mut lines = properties.lines().filter_map(|line| line.split_once(' '));
            lines.find(|&(name, _)| name == key)?.1.parse::<u32>().ok()
        };
        if number("drm_render_minor")? != minor {
            return None;
        }
        Some(PciAddress::from_location(number("domain")?, number("location_id")?))
    })
}
