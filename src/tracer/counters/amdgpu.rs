//! Reads AMD's counters from the amdgpu driver's files in sysfs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::reader::{CounterReader, NOT_PERMITTED, NOT_SUPPORTED, RoundBuilder};
use crate::os::gpu_numbering::GpuNumbering;
use crate::trace::activity::{GpuCounter, PciAddress};

/// The counters in the GPU's `hwmon` folder. Each has its possible files, best first, and the
/// factor that converts to our unit. The throttle reasons are left out, because they are only in
/// `gpu_metrics`, whose layout differs from one GPU to the next.
const HWMON_FILES: [(GpuCounter, &[&str], f64); 4] = [
    (GpuCounter::Power, &["power1_input", "power1_average"], 1e-6),
    (GpuCounter::Clock, &["freq1_input"], 1.0),
    (GpuCounter::MemoryClock, &["freq2_input"], 1.0),
    // The first file has the junction temperature, and the second has the edge temperature.
    (GpuCounter::Temperature, &["temp2_input", "temp1_input"], 1e-3),
];
/// The counters in the GPU's own folder, which are in our units already.
const DEVICE_FILES: [(GpuCounter, &str); 3] = [
    (GpuCounter::MemoryUsed, "mem_info_vram_used"),
    (GpuCounter::Busy, "gpu_busy_percent"),
    (GpuCounter::DramActivity, "mem_busy_percent"),
];

/// Reads one AMD GPU.
pub struct AmdgpuReader {
    /// This has each counter's file, and the factor that converts to our unit.
    files: Vec<(GpuCounter, PathBuf, f64)>,
    /// A partition shares its card's sensors. The card's memory and activity would be taken for
    /// the partition's own, so they are left out.
    is_partition: bool,
}

impl AmdgpuReader {
    pub fn open(address: PciAddress) -> Result<Self, String> {
        let card = GpuNumbering::read().card_of(address);
        let device = PathBuf::from(format!("/sys/bus/pci/devices/{card}"));
        let folder = device.join("hwmon");
        let monitors =
            fs::read_dir(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        let monitor = monitors.flatten().next().map_or(folder, |entry| entry.path());
        let sensors = HWMON_FILES.map(|(counter, names, factor)| {
            let name = names.iter().find(|name| read_number(&monitor.join(name)).is_ok());
            (counter, monitor.join(name.unwrap_or(&names[0])), factor)
        });
        let counts = DEVICE_FILES.map(|(counter, name)| (counter, device.join(name), 1.0));
        let mode = fs::read_to_string(device.join("current_compute_partition"));
        let is_partition = mode.is_ok_and(|mode| mode.trim() != "SPX");
        let mut files = Vec::from(sensors);
        if !is_partition {
            files.extend(counts);
        }
        Ok(Self { files, is_partition })
    }
}

impl CounterReader for AmdgpuReader {
    fn read(&mut self, round: &mut RoundBuilder) {
        for (counter, file, factor) in &self.files {
            let value = read_number(file).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => NOT_PERMITTED,
                _ => NOT_SUPPORTED,
            });
            round.add(*counter, value.map(|value| value * factor));
        }
        if self.is_partition {
            for (counter, _) in DEVICE_FILES {
                round.add(counter, Err("known only for the whole card"));
            }
        }
    }
}

fn read_number(file: &Path) -> io::Result<f64> {
    fs::read_to_string(file)?.trim().parse().map_err(io::Error::other)
}
