//! Numbers a machine's GPUs by their PCI addresses, so that all processes give a GPU the same
//! number without talking to each other.

use std::fs;
use std::path::Path;

use crate::trace::activity::{Device, PciAddress};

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

/// Sets the device's `machine_index` from its PCI address, if it has one.
pub fn set_machine_index(device: &mut Device) {
    if let Some(address) = device.pci {
        device.machine_index = number_at(address);
    }
}

/// Returns a GPU's index in [`gpus`]. If sysfs does not list the GPU, as in some sandboxes, this
/// computes a higher number from its address, which is also the same in every process.
pub fn number_at(address: PciAddress) -> u32 {
    let gpus = gpus();
    let unlisted = address.bus.wrapping_add(address.device).wrapping_add(address.domain as u8);
    let place = gpus.iter().position(|&(listed, _)| listed == address);
    place.unwrap_or(gpus.len() + usize::from(unlisted)) as u32
}
