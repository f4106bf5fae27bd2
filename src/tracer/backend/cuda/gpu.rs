//! An NVIDIA GPU's properties, and the occupancy that they allow a launch.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::driver::Driver;
use crate::os::pci;
use crate::trace::activity::{
    Api, Arg, Device, DeviceId, LaunchConfig, PciAddress, name_from_bytes,
};

/// `CUdevice_attribute`.
mod attribute {
    pub const CLOCK_KHZ: u32 = 13;
    pub const MULTIPROCESSORS: u32 = 16;
    pub const PCI_BUS: u32 = 33;
    pub const PCI_DEVICE: u32 = 34;
    pub const MEMORY_CLOCK_KHZ: u32 = 36;
    pub const MEMORY_BUS_BITS: u32 = 37;
    pub const L2_BYTES: u32 = 38;
    pub const THREADS_PER_MULTIPROCESSOR: u32 = 39;
    pub const PCI_DOMAIN: u32 = 50;
    pub const MAJOR: u32 = 75;
    pub const MINOR: u32 = 76;
    pub const SHARED_BYTES_PER_MULTIPROCESSOR: u32 = 81;
    pub const REGISTERS_PER_MULTIPROCESSOR: u32 = 82;
    pub const BLOCKS_PER_MULTIPROCESSOR: u32 = 106;
    pub const RESERVED_SHARED_BYTES_PER_BLOCK: u32 = 111;
}

const WARP: u64 = 32;
/// A warp gets its registers in units of this size, from one of four equal register files.
const REGISTER_UNIT: u64 = 256;
const REGISTER_FILES: u64 = 4;
const SHARED_UNIT: u64 = 128;

/// An NVIDIA GPU's description for the trace, with the limits from which a kernel's occupancy is
/// computed.
#[derive(Clone, Debug)]
pub struct GpuProperties {
    pub device: Device,
    multiprocessors: u64,
    /// This field and the next three are the limits of one multiprocessor.
    warps: u64,
    blocks: u64,
    registers: u64,
    shared_bytes: u64,
    /// The driver reserves this much shared memory for each block.
    reserved_shared_bytes: u64,
}

impl GpuProperties {
    /// Describes a GPU. `get` returns the value of a `CUdevice_attribute`.
    pub fn new(
        ordinal: u32,
        name: &[u8],
        uuid: Option<[u8; 16]>,
        memory_bytes: u64,
        get: impl Fn(u32) -> u32,
    ) -> Self {
        use attribute::*;
        let bus = get(PCI_BUS) as u8;
        let slot = get(PCI_DEVICE) as u8;
        let get_wide = |attribute| u64::from(get(attribute));
        let properties = [
            ("memory_bytes", memory_bytes),
            ("multiprocessors", get_wide(MULTIPROCESSORS)),
            ("clock_khz", get_wide(CLOCK_KHZ)),
            ("l2_bytes", get_wide(L2_BYTES)),
            ("memory_clock_khz", get_wide(MEMORY_CLOCK_KHZ)),
            ("memory_bus_bits", get_wide(MEMORY_BUS_BITS)),
        ];
        let id = DeviceId { api: Api::Cuda, ordinal };
        let device = Device {
            architecture: Some(format!("sm_{}{}", get(MAJOR), get(MINOR))),
            uuid,
            pci: Some(PciAddress { domain: get(PCI_DOMAIN), bus, device: slot, function: 0 }),
            properties: properties.map(|(key, value)| (key.to_owned(), value.to_string())).into(),
            ..Device::new(id, name_from_bytes(name).to_string(), "NVIDIA")
        };
        Self {
            device,
            multiprocessors: get_wide(MULTIPROCESSORS),
            warps: get_wide(THREADS_PER_MULTIPROCESSOR) / WARP,
            blocks: get_wide(BLOCKS_PER_MULTIPROCESSOR),
            registers: get_wide(REGISTERS_PER_MULTIPROCESSOR),
            shared_bytes: get_wide(SHARED_BYTES_PER_MULTIPROCESSOR),
            reserved_shared_bytes: get_wide(RESERVED_SHARED_BYTES_PER_BLOCK),
        }
    }

    /// Appends the architecture and the theoretical occupancy, under the names
    /// that Perfetto's optional GpuCompute plugin reads.
    pub fn append_args(&self, launch: &LaunchConfig, args: &mut Vec<Arg>) {
        if let Some(architecture) = self.device.architecture.as_deref() {
            args.push(Arg::new("arch", architecture));
        }
        let warps_per_block = launch.threads_per_block().div_ceil(WARP);
        if warps_per_block == 0 || self.warps == 0 {
            return;
        }
        let amount = |value: Option<u32>| u64::from(value.unwrap_or(0));
        let registers_per_warp =
            (amount(launch.registers_per_thread) * WARP).next_multiple_of(REGISTER_UNIT);
        let warps_per_file = (self.registers / REGISTER_FILES).checked_div(registers_per_warp);
        let shared_per_block = amount(launch.static_shared_bytes)
            + amount(launch.dynamic_shared_bytes)
            + self.reserved_shared_bytes;
        let limits = [
            ("occupancy_limit_blocks", Some(self.blocks)),
            ("occupancy_limit_warps", Some(self.warps / warps_per_block)),
            (
                "occupancy_limit_registers",
                warps_per_file.map(|warps| warps * REGISTER_FILES / warps_per_block),
            ),
            (
                "occupancy_limit_shared_mem",
                self.shared_bytes.checked_div(shared_per_block.next_multiple_of(SHARED_UNIT)),
            ),
        ];
        let limits = limits.map(|(name, limit)| (name, limit.unwrap_or(self.blocks)));
        let blocks = limits.iter().map(|&(_, limit)| limit).min().unwrap_or(0);
        let warps = blocks * warps_per_block;
        args.extend(limits.map(|(name, limit)| Arg::new(name, limit)));
        args.push(Arg::new("sm__maximum_warps_avg_per_active_cycle", warps));
        let percent = 100.0 * warps as f64 / self.warps as f64;
        args.push(Arg::new("sm__maximum_warps_per_active_cycle_pct", percent));
        if blocks * self.multiprocessors > 0 {
            let waves = launch.blocks() as f64 / (blocks * self.multiprocessors) as f64;
            args.push(Arg::new("waves_per_multiprocessor", waves));
        }
    }
}

/// Returns whether a copy could go to another GPU. That includes a GPU of which the process has
/// only mapped memory, on this machine or across an NVLink fabric, and another part of a GPU that
/// is split.
pub fn may_have_peers() -> bool {
    cards_in_machine() != 1 || reaches_another_gpu()
}

/// Returns whether the process, its machine or its NVLink domain is known to have more than one
/// GPU.
pub fn is_one_of_several() -> bool {
    cards_in_machine() > 1 || reaches_another_gpu()
}

/// Returns whether the process sees several GPUs, or is part of an NVLink domain.
fn reaches_another_gpu() -> bool {
    Driver::loaded().and_then(Driver::gpu_count) > Some(1)
        || Path::new("/dev/nvidia-caps-imex-channels").exists()
}

/// Returns the number of NVIDIA GPUs in the machine, or 0 where sysfs does not list them, as in
/// some sandboxes. A scan reads a file for every PCI device, so the count is cached once it finds
/// any.
fn cards_in_machine() -> usize {
    static CARDS: AtomicUsize = AtomicUsize::new(0);
    let mut cards = CARDS.load(Ordering::Relaxed);
    if cards == 0 {
        cards = pci::gpus().into_iter().filter(|&(_, vendor)| vendor == "NVIDIA").count();
        CARDS.store(cards, Ordering::Relaxed);
    }
    cards
}
