//! NVIDIA's counters, through NVML.

use std::sync::{Mutex, MutexGuard};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, GpmSample, Nvml};

use super::Host;
use super::meter::{FORBIDDEN, Meter, Sheet, UNSUPPORTED};
use crate::os::library::Library;
use crate::os::per_process::PerProcess;
use crate::os::{clock, lock};
use crate::trace::activity::{GpuCounter, MILLISECOND, Nanos, PciAddress};

const LIBRARY_NAME: &str = "libnvidia-ml.so.1";
const MIB: f64 = (1 << 20) as f64;
/// With the factor from each one's unit to ours.
const ACTIVITIES: [(GpuCounter, GpmMetricId, f64); 5] = [
    (GpuCounter::SmActivity, GpmMetricId::SmUtil, 1.0),
    (GpuCounter::TensorActivity, GpmMetricId::AnyTensorUtil, 1.0),
    (GpuCounter::DramActivity, GpmMetricId::DramBwUtil, 1.0),
    (GpuCounter::PcieSent, GpmMetricId::PcieTxPerSec, MIB),
    (GpuCounter::PcieReceived, GpmMetricId::PcieRxPerSec, MIB),
];
/// Activities are differences between two samples, which NVML wants further apart than this.
const SHORTEST_ACTIVITY_PERIOD: Nanos = 100 * MILLISECOND;

pub struct NvidiaMeter {
    device: Device<'static>,
    last_sample: Option<(Nanos, GpmSample<'static>)>,
}

impl NvidiaMeter {
    pub fn open(address: PciAddress, uuid: Option<[u8; 16]>, host: Host) -> Result<Self, String> {
        let mut loaded = lock_nvml();
        // NVML is initialized once and never shut down, which is how PyTorch uses it too.
        let nvml = match *loaded {
            Some(nvml) => nvml,
            None => *loaded.insert(Box::leak(Box::new(load(host)?))),
        };
        let device = match (nvml.device_by_pci_bus_id(address.to_string()), uuid) {
            // CUDA and NVML may see different addresses in a virtual machine.
            (Err(NvmlError::NotFound), Some(uuid)) => nvml.device_by_uuid(spelled(uuid)),
            (by_address, _) => by_address,
        };
        Ok(Self { device: device.map_err(in_words)?, last_sample: None })
    }
}

fn spelled(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
}

/// Only the holder of this lock calls NVML. Its manual calls it thread-safe, but two threads in
/// `nvmlGpmSampleGet` crash the process, and even the pollers of successive sessions overlap.
fn lock_nvml() -> MutexGuard<'static, Option<&'static Nvml>> {
    static NVML: PerProcess<Mutex<Option<&Nvml>>> = PerProcess::empty();
    lock(NVML.get_or_init(Mutex::default))
}

fn load(host: Host) -> Result<Nvml, String> {
    // NVML's initialization and its lock are shared by the whole process, and by a forked child.
    // With a copy of our own, the job finds NVML just as it would without us.
    static PRIVATE_COPY: PerProcess<Result<Library, String>> = PerProcess::empty();
    let path = match host {
        Host::Recorder => Library::system(LIBRARY_NAME)?.path,
        Host::Job => {
            let copy = PRIVATE_COPY.get_or_init(|| Library::private_copy(LIBRARY_NAME));
            copy.as_ref().map_err(String::clone)?.path.clone()
        }
    };
    // This passes no flags. After `NO_ATTACH`, NVML would show no GPU to anyone in the process.
    Nvml::builder().lib_path(path.as_os_str()).init().map_err(in_words)
}

impl Meter for NvidiaMeter {
    fn read(&mut self, sheet: &mut Sheet) {
        let _locked = lock_nvml();
        // The wait for the lock may have been long.
        sheet.now = clock::now();
        let device = &self.device;
        let hertz = |clock| device.clock_info(clock).map(|mega| f64::from(mega) * 1e6);
        let values = [
            (GpuCounter::Power, self.milliwatts().map(|milli| f64::from(milli) / 1e3)),
            (GpuCounter::Clock, hertz(Clock::SM)),
            (GpuCounter::MemoryClock, hertz(Clock::Memory)),
            (GpuCounter::Temperature, device.temperature(TemperatureSensor::Gpu).map(f64::from)),
            (GpuCounter::MemoryUsed, device.memory_info().map(|memory| memory.used as f64)),
            (GpuCounter::Busy, device.utilization_rates().map(|rates| rates.gpu.into())),
        ];
        values.into_iter().for_each(|(counter, value)| sheet.put(counter, value.map_err(in_words)));
        let masks = [
            ThrottleReasons::SW_POWER_CAP | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
            ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN,
            ThrottleReasons::HW_SLOWDOWN,
        ];
        let reasons = device.current_throttle_reasons().map(|reasons| reasons.bits());
        sheet.put_throttles(reasons.map_err(in_words), masks.map(|mask| mask.bits()));
        if let Err(why) = self.read_activities(sheet).map_err(in_words) {
            ACTIVITIES.into_iter().for_each(|(counter, ..)| sheet.put(counter, Err(&why)));
        }
    }
}

impl NvidiaMeter {
    /// The plain function gives a second's mean on recent GPUs, and the field is not on old drivers.
    fn milliwatts(&self) -> Result<u32, NvmlError> {
        let fields = self.device.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)]);
        match fields.ok().and_then(|mut fields| fields.pop()?.ok()?.value.ok()) {
            Some(SampleValue::U32(milliwatts)) => Ok(milliwatts),
            _ => self.device.power_usage(),
        }
    }

    fn read_activities(&mut self, sheet: &mut Sheet) -> Result<(), NvmlError> {
        match self.last_sample {
            Some((time, _)) if sheet.now <= time + SHORTEST_ACTIVITY_PERIOD => return Ok(()),
            None if !self.device.gpm_support()? => return Err(NvmlError::NotSupported),
            _ => {}
        }
        let (last, sample) = (self.last_sample.take(), self.device.gpm_sample()?);
        if let Some((since, earlier)) = last {
            let ids = ACTIVITIES.map(|(_, id, _)| id);
            let metrics = gpm_metrics_get(self.device.nvml(), &earlier, &sample, &ids)?;
            for ((counter, _, factor), metric) in ACTIVITIES.into_iter().zip(metrics) {
                sheet.put_mean(
                    since,
                    counter,
                    metric.map(|it| it.value * factor).map_err(in_words),
                );
            }
        }
        self.last_sample = Some((sheet.now, sample));
        Ok(())
    }
}

fn in_words(error: NvmlError) -> String {
    match error {
        NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) => UNSUPPORTED.to_owned(),
        NvmlError::NoPermission => FORBIDDEN.to_owned(),
        error => format!("NVML: {error}"),
    }
}
