//! Which GPUs a process uses, by the devices that it has mapped. No vendor's library is asked:
//! they name processes by pids that mean nothing inside a container.

use std::collections::BTreeSet;
use std::fs;

use gpufetto::internal::activity::PciAddress;
use gpufetto::internal::os::pci;

use super::{Mapping, Process};

/// Loaded only once their runtime starts. Graphics programs map the same devices without them.
const COMPUTE_DRIVERS: [&str; 2] = ["libhsa-runtime64.so", "libze_intel_gpu.so"];

impl Process {
    /// The GPUs on which it has a context, numbered as in traces. None if it has not started a GPU
    /// runtime, or has only inherited one, as a DataLoader's worker does.
    pub fn gpus(&self) -> Option<BTreeSet<u32>> {
        let mappings = self.mappings().ok()?;
        let gpus = mapped_gpus(&mappings)?;
        // A forked child gets no copy of these.
        let is_own = |it: &Mapping| ["nvidia-uvm", "kfd"].contains(&device(it).unwrap_or_default());
        let parents_gpus = || mapped_gpus(&Self::read(self.parent)?.mappings().ok()?);
        let has_cuda_context = !gpus.is_empty() && mappings.iter().any(is_cuda_driver);
        let is_inherited = self.has_forked_without_exec()
            && !mappings.iter().any(is_own)
            && (has_cuda_context || parents_gpus().is_some());
        (!is_inherited).then_some(gpus)
    }

    pub fn has_started_cuda(&self) -> bool {
        let mappings = self.mappings().unwrap_or_default();
        mappings.iter().any(|mapping| nvidia_minor(mapping).is_some())
            && mappings.iter().any(is_cuda_driver)
    }
}

fn mapped_gpus(mappings: &[Mapping]) -> Option<BTreeSet<u32>> {
    let has_cuda = mappings.iter().any(is_cuda_driver);
    let has_other = (mappings.iter())
        .any(|it| COMPUTE_DRIVERS.iter().any(|driver| it.file_name().starts_with(driver)));
    let (mut minors, mut render_nodes, mut has_started) = (BTreeSet::new(), BTreeSet::new(), false);
    for mapping in mappings {
        if let Some(minor) = nvidia_minor(mapping).filter(|_| has_cuda) {
            has_started = true;
            // `cuInit` maps a page of every visible GPU, only for writing.
            minors.extend(mapping.permissions.starts_with('r').then_some(minor));
        } else if let Some(node) = device(mapping).and_then(|it| it.strip_prefix("dri/")) {
            render_nodes.extend(has_other.then_some(node));
        }
    }
    has_started |= !render_nodes.is_empty();
    let nvidia = minors.into_iter().map(|it| nvidia_address(it).map_or(it, pci::number_at));
    let others = render_nodes.into_iter().filter_map(render_address).map(pci::number_at);
    has_started.then(|| nvidia.chain(others).collect())
}

fn is_cuda_driver(mapping: &Mapping) -> bool {
    mapping.file_name().starts_with("libcuda.so")
}

/// Seen from outside a container, its paths may start with that of its root.
fn device(mapping: &Mapping) -> Option<&str> {
    Some(mapping.path.rsplit_once("/dev/")?.1)
}

fn nvidia_minor(mapping: &Mapping) -> Option<u32> {
    device(mapping)?.strip_prefix("nvidia")?.parse().ok()
}

fn nvidia_address(minor: u32) -> Option<PciAddress> {
    fs::read_dir("/proc/driver/nvidia/gpus").ok()?.flatten().find_map(|gpu| {
        let information = fs::read_to_string(gpu.path().join("information")).ok()?;
        let its_minor = information.lines().find_map(|it| it.strip_prefix("Device Minor:"))?;
        PciAddress::parse(gpu.file_name().to_str()?)
            .filter(|_| its_minor.trim().parse() == Ok(minor))
    })
}

fn render_address(node: &str) -> Option<PciAddress> {
    let device = fs::canonicalize(format!("/sys/class/drm/{node}/device")).ok()?;
    PciAddress::parse(device.file_name()?.to_str()?)
}
