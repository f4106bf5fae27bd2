//! Reads NVIDIA's counters through NVML.

use std::sync::{Mutex, MutexGuard};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, GpmSample, Nvml};

use super::PollerLocation;
use super::reader::{CounterReader, NOT_PERMITTED, NOT_SUPPORTED, RoundBuilder};
use crate::os::library::Library;
use crate::os::per_process::PerProcess;
use crate::os::{clock, lock};
use crate::trace::activity::{GpuCounter, Interval, MILLISECOND, Nanos, PciAddress};

const LIBRARY_NAME: &str = "libnvidia-ml.so.1";
const MIB: f64 = (1 << 20) as f64;
/// The counters that come from NVML's GPU Performance Monitoring (GPM), each with the factor that
/// converts to our unit.
const GPM_COUNTERS: [(GpuCounter, GpmMetricId, f64); 7] = [
    (GpuCounter::SmActivity, GpmMetricId::SmUtil, 1.0),
    (GpuCounter::TensorActivity, GpmMetricId::AnyTensorUtil, 1.0),
    (GpuCounter::DramActivity, GpmMetricId::DramBwUtil, 1.0),
    (GpuCounter::PcieSent, GpmMetricId::PcieTxPerSec, MIB),
    (GpuCounter::PcieReceived, GpmMetricId::PcieRxPerSec, MIB),
    (GpuCounter::NvlinkSent, GpmMetricId::NvlinkTotalTxPerSec, MIB),
    (GpuCounter::NvlinkReceived, GpmMetricId::NvlinkTotalRxPerSec, MIB),
];
/// A GPM metric is the difference between two samples, which must be further apart than this.
const SHORTEST_GPM_PERIOD: Nanos = 100 * MILLISECOND;

/// Reads one NVIDIA GPU.
pub struct NvmlReader {
    card: Device<'static>,
    /// This is set if the GPU is a MIG instance. It has its own memory, processes and activity, and
    /// shares the card's power, clocks and temperature.
    instance: Option<MigInstance>,
    /// The previous GPM sample, and the time from the start of its round until it had been taken.
    last_sample: Option<(Interval, GpmSample<'static>)>,
}

struct MigInstance {
    device: Device<'static>,
    gpu_instance_id: u32,
}

impl NvmlReader {
    pub fn open(
        address: PciAddress,
        uuid: Option<[u8; 16]>,
        location: PollerLocation,
    ) -> Result<Self, String> {
        let mut loaded = lock_nvml();
        // NVML is initialized once and never shut down, which is how PyTorch uses it too.
        let nvml = match *loaded {
            Some(nvml) => nvml,
            None => *loaded.insert(Box::leak(Box::new(load(location)?))),
        };
        let by_uuid =
            |kind| nvml.device_by_uuid(format_uuid(kind, uuid.ok_or(NvmlError::NotFound)?));
        if let Ok(instance) = by_uuid("MIG") {
            return Self::for_mig_instance(instance).map_err(describe_error);
        }
        let card = match nvml.device_by_pci_bus_id(address.to_string()) {
            // CUDA and NVML may see different addresses in a virtual machine.
            Err(NvmlError::NotFound) => by_uuid("GPU"),
            by_address => by_address,
        };
        Ok(Self { card: card.map_err(describe_error)?, instance: None, last_sample: None })
    }

    #[allow(unsafe_code)]
    fn for_mig_instance(device: Device<'static>) -> Result<Self, NvmlError> {
        let get_id = nvml_sym(device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
        let mut gpu_instance_id = 0;
        // SAFETY: the handle is NVML's own, and the pointer is valid for the call.
        nvml_try(unsafe { get_id(device.handle(), &mut gpu_instance_id) })?;
        let card = device.mig_parent_device()?;
        Ok(Self {
            card,
            instance: Some(MigInstance { device, gpu_instance_id }),
            last_sample: None,
        })
    }

    /// Returns the handle for what a MIG instance has to itself.
    fn gpu(&self) -> &Device<'static> {
        self.instance.as_ref().map_or(&self.card, |instance| &instance.device)
    }
}

/// `kind` is "GPU" for a card, and "MIG" for an instance.
fn format_uuid(kind: &str, uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("{kind}-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-"))
}

/// Only the holder of this lock calls NVML. Its manual calls it thread-safe, but two threads in
/// `nvmlGpmSampleGet` crash the process. Even sessions that follow one another can have two
/// pollers for a moment.
fn lock_nvml() -> MutexGuard<'static, Option<&'static Nvml>> {
    static NVML: PerProcess<Mutex<Option<&Nvml>>> = PerProcess::empty();
    lock(NVML.get_or_init(Mutex::default))
}

fn load(location: PollerLocation) -> Result<Nvml, String> {
    // NVML's initialization and its lock are shared by the whole process, and by a forked child.
    // With a copy of our own, the job finds NVML just as it would without us.
    static PRIVATE_COPY: PerProcess<Result<Library, String>> = PerProcess::empty();
    let path = match location {
        PollerLocation::Recorder => Library::system(LIBRARY_NAME)?.path,
        PollerLocation::Job => {
            let copy = PRIVATE_COPY.get_or_init(|| Library::private_copy(LIBRARY_NAME));
            copy.as_ref().map_err(String::clone)?.path.clone()
        }
    };
    // This passes no flags. After `NO_ATTACH`, NVML would show no GPU to anyone in the process.
    Nvml::builder().lib_path(path.as_os_str()).init().map_err(describe_error)
}

impl CounterReader for NvmlReader {
    fn read(&mut self, round: &mut RoundBuilder) {
        let _locked = lock_nvml();
        // The wait for the lock may have been long.
        round.now = clock::now();
        let (card, gpu) = (&self.card, self.gpu());
        let hertz = |clock| card.clock_info(clock).map(|mega| f64::from(mega) * 1e6);
        let values = [
            (GpuCounter::Power, self.milliwatts().map(|milli| f64::from(milli) / 1e3)),
            (GpuCounter::Clock, hertz(Clock::SM)),
            (GpuCounter::MemoryClock, hertz(Clock::Memory)),
            (GpuCounter::Temperature, card.temperature(TemperatureSensor::Gpu).map(f64::from)),
            (GpuCounter::MemoryUsed, gpu.memory_info().map(|memory| memory.used as f64)),
            (GpuCounter::Processes, gpu.running_compute_processes_count().map(f64::from)),
            (GpuCounter::Busy, card.utilization_rates().map(|rates| rates.gpu.into())),
        ];
        for (counter, value) in values {
            round.add(counter, value.map_err(describe_error));
        }
        let masks = [
            ThrottleReasons::SW_POWER_CAP | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
            ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN,
            ThrottleReasons::HW_SLOWDOWN,
        ];
        let reasons = card.current_throttle_reasons().map(|reasons| reasons.bits());
        round.add_throttles(reasons.map_err(describe_error), masks.map(|mask| mask.bits()));
        if let Err(why) = self.read_gpm_counters(round).map_err(describe_error) {
            for (counter, ..) in GPM_COUNTERS {
                round.add(counter, Err(&why));
            }
        }
    }
}

impl NvmlReader {
    /// Returns how many processes have a CUDA context on the GPU.
    #[cfg(feature = "cli")]
    pub fn process_count(&self) -> Option<usize> {
        let _locked = lock_nvml();
        Some(self.gpu().running_compute_processes_count().ok()? as usize)
    }

    /// Prefers the field with the instantaneous power, which old drivers lack. On recent GPUs,
    /// `power_usage` gives the mean over a second.
    fn milliwatts(&self) -> Result<u32, NvmlError> {
        let fields = self.card.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)]);
        match fields.ok().and_then(|mut fields| fields.pop()?.ok()?.value.ok()) {
            Some(SampleValue::U32(milliwatts)) => Ok(milliwatts),
            _ => self.card.power_usage(),
        }
    }

    fn read_gpm_counters(&mut self, round: &mut RoundBuilder) -> Result<(), NvmlError> {
        match self.last_sample {
            Some((time, _)) if clock::now() <= time.end + SHORTEST_GPM_PERIOD => return Ok(()),
            None if !self.card.gpm_support()? => return Err(NvmlError::NotSupported),
            _ => {}
        }
        let last = self.last_sample.take();
        let sample = match &self.instance {
            Some(instance) => self.card.gpm_mig_sample(instance.gpu_instance_id)?,
            None => self.card.gpm_sample()?,
        };
        let taken = Interval::new(round.now, clock::now());
        if let Some((since, earlier)) = last {
            let ids = GPM_COUNTERS.map(|(_, id, _)| id);
            let metrics = gpm_metrics_get(self.card.nvml(), &earlier, &sample, &ids)?;
            for ((counter, _, factor), metric) in GPM_COUNTERS.into_iter().zip(metrics) {
                let value = metric.map(|metric| metric.value * factor);
                round.add_mean(since.start, counter, value.map_err(describe_error));
            }
        }
        self.last_sample = Some((taken, sample));
        Ok(())
    }
}

fn describe_error(error: NvmlError) -> String {
    match error {
        NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_) => NOT_SUPPORTED.to_owned(),
        NvmlError::NoPermission => NOT_PERMITTED.to_owned(),
        error => format!("NVML: {error}"),
    }
}
