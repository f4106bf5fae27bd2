//! What a GPU can do at best, from the attributes that a trace has for it.

use crate::trace::activity::{Api, Device};

/// The dense FLOPs of one multiprocessor or compute unit in a cycle, from the vendors' data sheets.
/// The columns are for inputs of 8, 16, 32 and 64 bits, and 0 means that the type is not supported.
/// Those for 32 bits are TF32's where the GPU has it.
const FLOPS_IN_A_CYCLE: &[(&str, [u32; 4])] = &[
    ("sm_70", [0, 1024, 128, 64]),
    ("sm_75", [2048, 1024, 128, 4]),
    ("sm_80", [4096, 2048, 1024, 128]),
    ("sm_86", [2048, 1024, 512, 4]),
    ("sm_89", [2048, 1024, 512, 4]),
    ("sm_90", [8192, 4096, 2048, 256]),
    ("sm_100", [16384, 8192, 4096, 128]),
    ("sm_120", [2048, 1024, 512, 4]),
    ("gfx90a", [1024, 1024, 256, 256]),
    ("gfx942", [4096, 2048, 1024, 256]),
    ("gfx950", [8192, 4096, 256, 128]),
];

/// Some files have no clocks, so these are the highest clock in MHz and the bandwidth in GB/s of
/// the models whose names have these words. An MI250 has two GPUs.
const MODELS: &[(&str, u32, u32)] = &[
    ("V100-SXM2", 1530, 900),
    ("A100-SXM4-40GB", 1410, 1555),
    ("A100-PCIE-40GB", 1410, 1555),
    ("A100-SXM4-80GB", 1410, 2039),
    ("A100 80GB PCIe", 1410, 1935),
    ("H100 80GB HBM3", 1980, 3352),
    ("H100 PCIe", 1755, 2039),
    ("H100 NVL", 1785, 3938),
    ("H200 NVL", 1785, 4814),
    ("NVIDIA H200", 1980, 4814),
    ("NVIDIA B200", 1965, 7700),
    ("MI210", 1700, 1638),
    ("MI250", 1700, 1638),
    ("MI300X", 2100, 5300),
    ("MI325X", 2100, 6000),
    ("MI350X", 2200, 8000),
    ("MI355X", 2400, 8000),
];

/// NVIDIA's cards of these models have an architecture with tensor cores, but not the cores.
const WITHOUT_TENSOR_CORES: [&str; 5] = ["GTX 16", "T400", "T500", "T600", "T1000"];

/// The figures of one GPU. Each is `None` if the trace does not give it away.
#[derive(Clone, Default)]
pub struct GpuModel {
    pub multiprocessors: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub peak_bytes_per_s: Option<f64>,
    pub tensor_cores: Option<TensorCores>,
    hertz: Option<f64>,
    flops_in_a_cycle: Option<[u32; 4]>,
}

/// The widest type that a GPU's tensor cores, or AMD's matrix cores, multiply faster than fp32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TensorCores {
    HalfPrecision,
    Tf32,
}

impl GpuModel {
    /// Each source of traces has its own keys for a GPU's properties.
    pub fn of(device: &Device) -> Self {
        let large_number = |keys: &[&str]| {
            let found = device.properties.iter().find(|(key, _)| keys.contains(&&**key));
            found.and_then(|(_, value)| value.parse::<u64>().ok())
        };
        let number = |keys: &[&str]| u32::try_from(large_number(keys)?).ok();
        let positive = |keys| number(keys).filter(|&value| value > 0).map(f64::from);
        let version = number(&["computeMajor"]).zip(number(&["computeMinor"]));
        let architecture = match (&device.architecture, device.id.api, version) {
            (Some(architecture), ..) => architecture.clone(),
            (None, Api::Cuda, Some((major, minor))) => format!("sm_{major}{minor}"),
            (None, Api::Hip, Some((9, 4))) => "gfx942".to_owned(),
            (None, Api::Hip, Some((9, 5))) => "gfx950".to_owned(),
            // GPUs with no matrix cores have the version 9.0 too.
            (None, Api::Hip, _) if device.name.contains("MI2") => "gfx90a".to_owned(),
            _ => String::new(),
        };
        let row = FLOPS_IN_A_CYCLE.iter().find(|&&(name, _)| name == architecture);
        let flops_in_a_cycle = row.map(|&(_, flops)| flops);
        let lacks_cores = WITHOUT_TENSOR_CORES.iter().any(|model| device.name.contains(model));
        let generation = architecture.strip_prefix("sm_").and_then(|it| it.parse::<u32>().ok());
        let tensor_cores = match generation {
            _ if lacks_cores => None,
            Some(80..) => Some(TensorCores::Tf32),
            _ => flops_in_a_cycle.map(|_| TensorCores::HalfPrecision),
        };
        let model = MODELS.iter().find(|(words, ..)| device.name.contains(words));
        // A MIG instance has only a part of its model's bandwidth.
        let model_bandwidth = match model {
            Some(&(.., giga)) if !device.is_mig_instance() => Some(f64::from(giga) * 1e9),
            _ => None,
        };
        // Memory moves data on both edges of its clock.
        let bandwidth = positive(&["memory_clock_khz"])
            .zip(positive(&["memory_bus_bits"]))
            .map(|(kilohertz, bits)| 2.0 * kilohertz * 1e3 * bits / 8.0);
        Self {
            multiprocessors: number(&["multiprocessors", "compute_units", "numSms"]),
            memory_bytes: large_number(&["memory_bytes", "totalGlobalMem"]).filter(|&it| it > 0),
            peak_bytes_per_s: bandwidth.or(model_bandwidth),
            tensor_cores,
            hertz: (positive(&["clock_khz"]).map(|kilohertz| kilohertz * 1e3))
                .or(model.map(|&(_, mega, _)| f64::from(mega) * 1e6)),
            flops_in_a_cycle: flops_in_a_cycle.filter(|_| !lacks_cores),
        }
    }

    /// Returns the peak at the highest clock, for inputs of `element_bytes` each.
    pub fn peak_flops_per_s(&self, element_bytes: u32) -> Option<f64> {
        let column = [1, 2, 4, 8].iter().position(|&bytes| bytes == element_bytes)?;
        let in_a_cycle =
            f64::from(self.flops_in_a_cycle?[column]) * f64::from(self.multiprocessors?);
        Some(in_a_cycle * self.hertz?).filter(|&peak| peak > 0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::activity::DeviceId;

    fn model(api: Api, name: &str, properties: &[(&str, u32)]) -> GpuModel {
        let properties = properties.iter().map(|&(key, value)| (key.into(), value.to_string()));
        let device = Device::new(DeviceId { api, ordinal: 0 }, name.to_owned(), "");
        GpuModel::of(&Device { properties: properties.collect(), ..device })
    }

    #[test]
    fn the_peaks_of_known_models_are_those_of_their_data_sheets() {
        let teraflops = |model: GpuModel| (model.peak_flops_per_s(2).unwrap() / 1e12).round();
        let a100 = [("computeMajor", 8), ("computeMinor", 0), ("numSms", 108)];
        assert_eq!(teraflops(model(Api::Cuda, "NVIDIA A100-SXM4-80GB", &a100)), 312.0);
        let mi300x = [("computeMajor", 9), ("computeMinor", 4), ("numSms", 304)];
        assert_eq!(teraflops(model(Api::Hip, "AMD Instinct MI300X", &mi300x)), 1307.0);
    }

    #[test]
    fn a_devices_own_attributes_win_over_its_name() {
        let attributes = [("memory_clock_khz", 1_000_000), ("memory_bus_bits", 4096)];
        assert_eq!(model(Api::Cuda, "NVIDIA H200", &attributes).peak_bytes_per_s, Some(1024e9));
    }

    #[test]
    fn nothing_is_assumed_about_an_unknown_gpu() {
        let pascal = [("computeMajor", 6), ("computeMinor", 0), ("numSms", 56)];
        let model = model(Api::Cuda, "Tesla P100", &pascal);
        assert!(model.tensor_cores.is_none() && model.peak_flops_per_s(2).is_none());
    }
}
