//! Lists the GPU cards on the machine's PCI bus.

use std::fs;
use std::path::Path;

use crate::trace::activity::PciAddress;

const NVIDIA: u32 = 0x10de;
const AMD: u32 = 0x1002;
const INTEL: u32 = 0x8086;

/// Returns the machine's GPUs and their vendors, in address order. Containers and
/// `CUDA_VISIBLE_DEVICES` do not change this list.
pub fn gpus() -> Vec<(PciAddress, &'static str)> {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let mut gpus: Vec<_> = devices.filter_map(|device| gpu_at(&device.path())).collect();
    gpus.sort_unstable();
    gpus
}

fn gpu_at(path: &Path) -> Option<(PciAddress, &'static str)> {
    const DISPLAY: u32 = 0x03;
    const ACCELERATOR: u32 = 0x12;
    let number = |file| {
        let text = fs::read_to_string(path.join(file)).ok()?;
        u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
    };
    if !matches!(number("class")? >> 16, DISPLAY | ACCELERATOR) {
        return None;
    }
    let vendor = match number("vendor")? {
        NVIDIA => "NVIDIA",
        AMD => "AMD",
        INTEL => "Intel",
        _ => return None,
    };
    Some((PciAddress::parse(path.file_name()?.to_str()?)?, vendor))
}
