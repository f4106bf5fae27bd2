//! AMD's counters, from the files of the amdgpu driver.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::meter::{FORBIDDEN, Meter, Sheet, UNSUPPORTED};
use crate::trace::activity::{GpuCounter, PciAddress};

/// The files of each counter, of which a GPU has at least one, and the factor to our unit.
/// Throttle reasons are only in `gpu_metrics`, whose layout differs from one GPU to the next.
const SENSORS: [(GpuCounter, &[&str], f64); 4] = [
    (GpuCounter::Power, &["power1_input", "power1_average"], 1e-6),
    (GpuCounter::Clock, &["freq1_input"], 1.0),
    (GpuCounter::MemoryClock, &["freq2_input"], 1.0),
    // At the junction, or else at the edge.
    (GpuCounter::Temperature, &["temp2_input", "temp1_input"], 1e-3),
];
const COUNTS: [(GpuCounter, &str); 3] = [
    (GpuCounter::MemoryUsed, "mem_info_vram_used"),
    (GpuCounter::Busy, "gpu_busy_percent"),
    (GpuCounter::DramActivity, "mem_busy_percent"),
];

pub struct AmdMeter(Vec<(GpuCounter, PathBuf, f64)>);

impl AmdMeter {
    pub fn open(address: PciAddress) -> Result<Self, String> {
        // The partitions of one GPU count as its functions, and only the first has the files.
        let address = PciAddress { function: 0, ..address };
        let device = PathBuf::from(format!("/sys/bus/pci/devices/{address}"));
        let folder = device.join("hwmon");
        let monitors =
            fs::read_dir(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        let monitor = monitors.flatten().next().map_or(folder, |entry| entry.path());
        let sensors = SENSORS.map(|(counter, names, factor)| {
            let name = names.iter().find(|name| number_in(&monitor.join(name)).is_ok());
            (counter, monitor.join(name.unwrap_or(&names[0])), factor)
        });
        let counts = COUNTS.map(|(counter, name)| (counter, device.join(name), 1.0));
        Ok(Self(sensors.into_iter().chain(counts).collect()))
    }
}

impl Meter for AmdMeter {
    fn read(&mut self, sheet: &mut Sheet) {
        for (counter, file, factor) in &self.0 {
            let value = number_in(file).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => FORBIDDEN,
                _ => UNSUPPORTED,
            });
            sheet.put(*counter, value.map(|value| value * factor));
        }
    }
}

fn number_in(file: &Path) -> io::Result<f64> {
    fs::read_to_string(file)?.trim().parse().map_err(io::Error::other)
}
