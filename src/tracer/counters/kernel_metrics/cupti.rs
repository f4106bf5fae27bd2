//! Safe wrappers for CUPTI's PM sampling, which has a GPU write its performance counters to a
//! buffer at a fixed interval. None of these calls needs a context.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::offset_of;
use std::path::Path;
use std::ptr;

use crate::os::clock;
use crate::os::library::{Library, c_bytes, function_table};
use crate::trace::activity::Interval;

type Handle = *mut c_void;

/// These values of `CUptiResult` get a reaction of their own.
pub mod code {
    pub const INVALID_OPERATION: u32 = 7;
    pub const OUT_OF_MEMORY: u32 = 8;
    pub const HARDWARE_BUSY: u32 = 26;
    pub const INSUFFICIENT_PRIVILEGES: u32 = 35;
    /// These refuse virtual, confidential, mining and MIG devices.
    pub const UNSUPPORTED_DEVICES: [u32; 5] = [33, 40, 41, 42, 43];
}

const PROFILER_TYPE_PM_SAMPLING: u32 = 1;
const KEEP_OLDEST: u32 = 0;
const STOPPED_AT_FULL_IMAGE: u32 = 1;

/// Declares each function that takes a struct of parameters, as that struct and a method of
/// [`PmSampling`]. Every such struct begins with its own size, which ends at its last field and
/// not after the padding.
macro_rules! functions {
    ($($method:ident = $symbol:literal, $parameters:ident { $($field:ident: $type:ty),* })*) => {
        function_table! {
            Functions {
                get_result_string = "cuptiGetResultString"(u32, *mut *const c_char) -> u32;
                $($method = $symbol(*mut c_void) -> u32;)*
            }
        }

        $(#[repr(C)]
        struct $parameters { struct_size: usize, private: usize, $($field: $type),* }

        impl PmSampling {
            /// # Safety
            /// The handles are live, and each pointer is valid for the size that goes with it.
            #[allow(clippy::too_many_arguments, reason = "They are the fields of CUPTI's struct.")]
            unsafe fn $method(&self, $($field: $type),*) -> Result<$parameters, CuptiError> {
                let ends = [
                    2 * size_of::<usize>(),
                    $(offset_of!($parameters, $field) + size_of::<$type>()),*
                ];
                let mut parameters =
                    $parameters { struct_size: ends[ends.len() - 1], private: 0, $($field),* };
                // SAFETY: the struct is laid out as in CUPTI's header.
                let code = unsafe { (self.functions.$method)((&raw mut parameters).cast()) };
                self.check($symbol, code).map(|()| parameters)
            }
        })*
    };
}

// The caller gives a zero for each field that CUPTI fills in.
functions! {
    initialize = "cuptiProfilerInitialize", Initialize {}
    get_chip_name = "cuptiDeviceGetChipName", ChipName { device: usize, name: *const c_char }
    get_availability = "cuptiPmSamplingGetCounterAvailability",
        Availability { device: usize, size: usize, image: *mut u8 }
    create_host = "cuptiProfilerHostInitialize",
        CreateHost { kind: u32, chip: *const c_char, availability: *const u8, host: Handle }
    destroy_host = "cuptiProfilerHostDeinitialize", DestroyHost { host: Handle }
    add_metrics = "cuptiProfilerHostConfigAddMetrics",
        AddMetrics { host: Handle, names: *const *const c_char, count: usize }
    get_config_size = "cuptiProfilerHostGetConfigImageSize",
        ConfigSize { host: Handle, size: usize }
    get_config = "cuptiProfilerHostGetConfigImage",
        Config { host: Handle, size: usize, config: *mut u8 }
    get_passes = "cuptiProfilerHostGetNumOfPasses",
        Passes { size: usize, config: *mut u8, passes: usize }
    evaluate = "cuptiProfilerHostEvaluateToGpuValues", Evaluate {
        host: Handle, image: *const u8, size: usize, index: usize,
        names: *const *const c_char, count: usize, values: *mut f64
    }
    enable = "cuptiPmSamplingEnable", Enable { device: usize, sampler: Handle }
    disable = "cuptiPmSamplingDisable", Disable { sampler: Handle }
    set_config = "cuptiPmSamplingSetConfig", SetConfig {
        sampler: Handle, size: usize, config: *const u8, buffer_bytes: usize,
        interval: u64, trigger: u32, append_mode: u32
    }
    get_image_size = "cuptiPmSamplingGetCounterDataSize", ImageSize {
        sampler: Handle, names: *const *const c_char, count: usize, samples: u32, size: usize
    }
    clear_image = "cuptiPmSamplingCounterDataImageInitialize",
        ClearImage { sampler: Handle, size: usize, image: *mut u8 }
    start = "cuptiPmSamplingStart", Start { sampler: Handle }
    stop = "cuptiPmSamplingStop", Stop { sampler: Handle }
    decode = "cuptiPmSamplingDecodeData",
        Decode { sampler: Handle, image: *mut u8, size: usize, stop_reason: u32, overflow: u8 }
    get_image_info = "cuptiPmSamplingGetCounterDataInfo", ImageInfo {
        image: *const u8, size: usize, total: usize, populated: usize, completed: usize
    }
    get_sample_time = "cuptiPmSamplingCounterDataGetSampleInfo", SampleTime {
        sampler: Handle, image: *const u8, size: usize, index: usize, start: u64, end: u64
    }
}

/// A CUPTI call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed with {name} ({code})")]
pub struct CuptiError {
    call: &'static str,
    name: String,
    pub code: u32,
}

/// A libcupti that can sample.
pub struct PmSampling {
    functions: Functions,
}

/// A kind of GPU, with the counters that the driver lets us have on it.
pub struct Chip {
    pub name: CString,
    availability: Vec<u8>,
}

/// Some metrics, and the configuration of a chip's counters from which they are computed.
pub struct MetricSet<'a> {
    cupti: &'a PmSampling,
    host: Handle,
    names: Vec<*const c_char>,
    config: Vec<u8>,
    /// Sampling can collect only the counters of one pass.
    pub passes: usize,
}

/// What makes a GPU take a sample.
#[derive(Clone, Copy, Debug)]
pub enum Trigger {
    SystemCycles(u64),
    Nanos(u64),
}

/// The sampling of one GPU, which ends when this is dropped.
pub struct Sampler<'a> {
    metrics: &'a MetricSet<'a>,
    handle: Handle,
    /// CUPTI decodes the GPU's buffer into this, which it calls the counter data image.
    image: Vec<u8>,
}

impl PmSampling {
    pub fn new(library: &Library) -> Result<Self, String> {
        let functions = Functions::from_library(library)
            .map_err(|why| format!("{why}; PM sampling needs CUPTI 12.6 or later"))?;
        // CUPTI opens these by their bare names, which fails in a wheel. If one is not beside it,
        // the loader's own search gets its chance.
        let folder = library.path.parent().unwrap_or(Path::new("/"));
        for name in ["libnvperf_host.so", "libnvperf_target.so"] {
            let _ = Library::load(&folder.join(name));
        }
        Ok(Self { functions })
    }

    /// This must succeed before any GPU is used.
    pub fn initialize_profiler(&self) -> Result<(), CuptiError> {
        // SAFETY: the call has no parameters.
        unsafe { self.initialize() }.map(drop)
    }

    /// `device` is CUDA's ordinal in this process.
    pub fn chip(&self, device: usize) -> Result<Chip, CuptiError> {
        // SAFETY: the name is a static string, and the image has the size that CUPTI asked for.
        unsafe {
            let name = c_bytes(self.get_chip_name(device, ptr::null())?.name);
            let mut availability = vec![0; self.get_availability(device, 0, ptr::null_mut())?.size];
            self.get_availability(device, availability.len(), availability.as_mut_ptr())?;
            Ok(Chip { name: CString::new(name).unwrap_or_default(), availability })
        }
    }

    fn check(&self, call: &'static str, code: u32) -> Result<(), CuptiError> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: `name` is valid for the call, and then null or a static string.
        let name = unsafe {
            (self.functions.get_result_string)(code, &mut name);
            String::from_utf8_lossy(c_bytes(name)).into_owned()
        };
        Err(CuptiError { call, name, code })
    }
}

impl<'a> MetricSet<'a> {
    /// Fails if the chip lacks one of the metrics.
    pub fn new(
        cupti: &'a PmSampling,
        chip: &Chip,
        names: impl Iterator<Item = &'static CStr>,
    ) -> Result<Self, CuptiError> {
        let (chip_name, availability) = (chip.name.as_ptr(), chip.availability.as_ptr());
        let names = Vec::from_iter(names.map(CStr::as_ptr));
        // SAFETY: the host object is live until the set is dropped, the names are static, and the
        // configuration has the size that CUPTI asked for.
        unsafe {
            let kind = PROFILER_TYPE_PM_SAMPLING;
            let host = cupti.create_host(kind, chip_name, availability, ptr::null_mut())?.host;
            let mut set = Self { cupti, host, names, config: Vec::new(), passes: 0 };
            cupti.add_metrics(host, set.names.as_ptr(), set.names.len())?;
            set.config.resize(cupti.get_config_size(host, 0)?.size, 0);
            cupti.get_config(host, set.config.len(), set.config.as_mut_ptr())?;
            set.passes = cupti.get_passes(set.config.len(), set.config.as_mut_ptr(), 0)?.passes;
            Ok(set)
        }
    }
}

impl Drop for MetricSet<'_> {
    fn drop(&mut self) {
        // SAFETY: the host object is live, and every sampler that borrowed it has ended.
        let _ = unsafe { self.cupti.destroy_host(self.host) };
    }
}

impl<'a> Sampler<'a> {
    /// The GPU writes to a buffer of `buffer_bytes`, from which up to `capacity` samples can be
    /// read at once.
    pub fn start(
        metrics: &'a MetricSet<'a>,
        device: usize,
        trigger: Trigger,
        buffer_bytes: usize,
        capacity: u32,
    ) -> Result<Self, CuptiError> {
        let MetricSet { cupti, names, config, .. } = metrics;
        let (mode, interval) = match trigger {
            Trigger::SystemCycles(cycles) => (0, cycles),
            Trigger::Nanos(nanos) => (1, nanos),
        };
        // SAFETY: the handle is live until the sampler is dropped, and each pointer is given with
        // its own length.
        unsafe {
            let handle = cupti.enable(device, ptr::null_mut())?.sampler;
            let mut sampler = Self { metrics, handle, image: Vec::new() };
            let (size, config) = (config.len(), config.as_ptr());
            cupti.set_config(handle, size, config, buffer_bytes, interval, mode, KEEP_OLDEST)?;
            let size = cupti.get_image_size(handle, names.as_ptr(), names.len(), capacity, 0)?.size;
            sampler.image.resize(size, 0);
            cupti.start(handle)?;
            Ok(sampler)
        }
    }

    /// Passes the new samples to `take`, each as its time and the values of the metrics. Returns
    /// whether there were more than the capacity, in which case the later ones are lost.
    pub fn read(&mut self, mut take: impl FnMut(Interval, &[f64])) -> Result<bool, CuptiError> {
        let &MetricSet { cupti, host, ref names, .. } = self.metrics;
        let (handle, image, size) = (self.handle, self.image.as_mut_ptr(), self.image.len());
        let mut values = vec![0.0; names.len()];
        // CUPTI stamps samples with the wall clock.
        let lead = clock::wall_lead();
        // SAFETY: both handles are live, `image` is valid for `size` bytes, and there is a value
        // for each name.
        unsafe {
            cupti.clear_image(handle, size, image)?;
            let decoded = cupti.decode(handle, image, size, 0, 0)?;
            for index in 0..cupti.get_image_info(image, size, 0, 0, 0)?.completed {
                let time = cupti.get_sample_time(handle, image, size, index, 0, 0)?;
                let (count, out) = (names.len(), values.as_mut_ptr());
                cupti.evaluate(host, image, size, index, names.as_ptr(), count, out)?;
                let [start, end] = [time.start, time.end].map(|time| time.saturating_sub(lead));
                take(Interval::new(start, end), &values);
            }
            Ok(decoded.stop_reason == STOPPED_AT_FULL_IMAGE)
        }
    }
}

impl Drop for Sampler<'_> {
    fn drop(&mut self) {
        let cupti = self.metrics.cupti;
        // SAFETY: the handle is live. Stopping fails, harmlessly, if sampling never started.
        unsafe {
            let _ = cupti.stop(self.handle);
            let _ = cupti.disable(self.handle);
        }
    }
}
