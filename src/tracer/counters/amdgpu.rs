//! Reads AMD's counters from the amdgpu driver's files in sysfs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::reader::{CounterReader, NOT_PERMITTED, NOT_SUPPORTED, RoundBuilder};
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

/// Reads one AMD GPU. It holds each counter's file, and the factor that converts to our unit.
pub struct AmdgpuReader(Vec<(GpuCounter, PathBuf, f64)>);

impl AmdgpuReader {
    pub fn open(address: PciAddress) -> Result<Self, String> {
        // Each partition of a GPU appears as a PCI function, and only the first has the files.
        let address = PciAddress { function: 0, ..address };
        let device = PathBuf::from(format!("/sys/bus/pci/devices/{address}"));
        let folder = device.join("hwmon");
        let monitors =
            fs::read_dir(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        let monitor = monitors.flatten().next().map_or(folder, |entry| entry.path());
        let sensors = HWMON_FILES.map(|(counter, names, factor)| {
            let name = names.iter().find(|name| read_number(&monitor.join(name)).is_ok());
            (counter, monitor.join(name.unwrap_or(&names[0])), factor)
        });
        let counts = DEVICE_FILES.map(|(counter, name)| (counter, device.join(name), 1.0));
        Ok(Self(sensors.into_iter().chain(counts).collect()))
    }
}

impl CounterReader for AmdgpuReader {
    fn read(&mut self, round: &mut RoundBuilder) {
        for (counter, file, factor) in &self.0 {
            let value = read_number(file).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => NOT_PERMITTED,
                _ => NOT_SUPPORTED,
            });
            round.add(*counter, value.map(|value| value * factor));
        }
    }
}

fn read_number(file: &Path) -> io::Result<f64> {
    fs::read_to_string(file)?.trim().parse().map_err(io::Error::other)
}
