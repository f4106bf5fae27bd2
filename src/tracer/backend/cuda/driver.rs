//! The calls that we make to the CUDA driver. In a traced program, we never initialize the driver
//! or make a context.
#![allow(unsafe_code)]

use std::ffi::c_char;

use super::cupti::Handle;
use super::gpu::GpuProperties;
use crate::os::library::{Library, function_table};
use crate::os::per_process::PerProcess;

pub const LIBRARY_NAME: &str = "libcuda.so.1";

function_table! {
    Functions {
        init = "cuInit"(u32) -> u32;
        get_version = "cuDriverGetVersion"(*mut i32) -> u32;
        get_count = "cuDeviceGetCount"(*mut i32) -> u32;
        get_device = "cuDeviceGet"(*mut i32, i32) -> u32;
        get_name = "cuDeviceGetName"(*mut c_char, i32, i32) -> u32;
        get_uuid = "cuDeviceGetUuid_v2"(*mut [u8; 16], i32) -> u32;
        get_memory = "cuDeviceTotalMem_v2"(*mut usize, i32) -> u32;
        get_attribute = "cuDeviceGetAttribute"(*mut i32, u32, i32) -> u32;
        get_current_device = "cuCtxGetDevice"(*mut i32) -> u32;
        get_free_memory = "cuMemGetInfo_v2"(*mut usize, *mut usize) -> u32;
        is_capturing = "cuStreamIsCapturing"(Handle, *mut u32) -> u32;
        exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut u32) -> u32;
        get_current_context = "cuCtxGetCurrent"(*mut Handle) -> u32;
        get_stream_context = "cuStreamGetCtx"(Handle, *mut Handle) -> u32;
        allocate = "cuMemAlloc_v2"(*mut u64, usize) -> u32;
        fill = "cuMemsetD32Async"(u64, u32, usize, Handle) -> u32;
        get_pointer_attribute = "cuPointerGetAttribute"(*mut u64, u32, u64) -> u32;
        get_primary_context_state = "cuDevicePrimaryCtxGetState"(i32, *mut u32, *mut i32) -> u32;
    }
}

function_table! {
    /// The driver has this function from CUDA 12.4 on.
    GreenContexts {
        as_context = "cuCtxFromGreenCtx"(*mut Handle, Handle) -> u32;
    }
}

static DRIVER: PerProcess<Driver> = PerProcess::empty();

/// The functions of a loaded libcuda.
pub struct Driver {
    api: Functions,
    green_contexts: Option<GreenContexts>,
}

impl Driver {
    /// Returns the driver if the process has already loaded it. The first success takes the
    /// loader's lock, and so does every failure.
    pub fn loaded() -> Option<&'static Self> {
        Self::known().or_else(|| {
            let library = Library::already_loaded(LIBRARY_NAME)?;
            let driver = Self::from_library(&library).ok()?;
            Some(DRIVER.get_or_init(|| driver))
        })
    }

    /// Returns the driver if [`Self::loaded`] has found it before. This takes no lock.
    pub fn known() -> Option<&'static Self> {
        DRIVER.get()
    }

    pub fn from_library(library: &Library) -> Result<Self, String> {
        Ok(Self {
            api: Functions::from_library(library)?,
            green_contexts: GreenContexts::from_library(library).ok(),
        })
    }

    /// Returns whether `stream` is being captured, or `None` if the driver does not say.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn is_capturing(&self, stream: Handle) -> Option<bool> {
        // SAFETY: the stream is live, and the pointer is valid for the call.
        out_parameter(|status| unsafe { (self.api.is_capturing)(stream, status) })
            .map(|status| status != 0)
    }

    /// Runs `calls` in the relaxed capture mode. In any other mode, a call such as allocating or
    /// querying an event invalidates the captures of other streams.
    pub fn beside_captures<T>(&self, calls: impl FnOnce() -> T) -> T {
        const RELAXED: u32 = 2;
        let mut mode = RELAXED;
        // SAFETY: the pointer is valid for the call.
        let mut exchange = || unsafe { (self.api.exchange_capture_mode)(&mut mode) };
        exchange();
        let result = calls();
        exchange();
        result
    }

    /// Returns the context of `stream`, if that is the calling thread's current one.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn context_if_current(&self, stream: Handle) -> Option<Handle> {
        // SAFETY: the stream is live, and the pointers are valid for the calls.
        unsafe {
            let current = out_parameter(|context| (self.api.get_current_context)(context))?;
            out_parameter(|context| (self.api.get_stream_context)(stream, context))
                .filter(|&own| own == current)
        }
    }

    /// Allocates device memory in the calling thread's context, and returns its address.
    pub fn allocate(&self, bytes: usize) -> Option<u64> {
        // SAFETY: the pointer is valid for the call.
        out_parameter(|address| unsafe { (self.api.allocate)(address, bytes) })
    }

    /// Has `stream` write `value` to `address`, and returns whether the driver accepted that.
    ///
    /// # Safety
    /// `stream` is live, and `address` is that of four bytes that we allocated in its context.
    pub unsafe fn fill_word(&self, address: u64, value: u32, stream: Handle) -> bool {
        // SAFETY: the caller vouches for the stream and the address.
        unsafe { (self.api.fill)(address, value, 1, stream) == 0 }
    }

    /// Returns the id of the allocation that holds `address`. No other allocation ever gets that id.
    pub fn buffer_id(&self, address: u64) -> Option<u64> {
        const BUFFER_ID: u32 = 7;
        self.pointer_attribute(BUFFER_ID, address)
    }

    /// Returns the ordinal of the GPU that `address` was allocated for, if CUDA allocated it.
    pub fn gpu_of(&self, address: u64) -> Option<u64> {
        const DEVICE_ORDINAL: u32 = 9;
        self.pointer_attribute(DEVICE_ORDINAL, address)
    }

    fn pointer_attribute(&self, attribute: u32, address: u64) -> Option<u64> {
        // SAFETY: the driver only looks the address up, and our attributes have at most 8 bytes.
        out_parameter(|value| unsafe {
            (self.api.get_pointer_attribute)(value, attribute, address)
        })
    }

    /// Returns the GPUs on which the program has a primary context.
    pub fn devices_in_use(&self) -> impl Iterator<Item = i32> {
        let is_active = |&device: &i32| {
            // SAFETY: both pointers are valid for the call.
            out_parameter(|active| unsafe {
                (self.api.get_primary_context_state)(device, &mut 0, active)
            })
            .is_some_and(|active| active != 0)
        };
        self.devices().into_iter().filter(is_active)
    }

    /// Returns the ordinary context that stands for a green one.
    ///
    /// # Safety
    /// `green` is a live green context.
    pub unsafe fn context_of(&self, green: Handle) -> Option<Handle> {
        let as_context = self.green_contexts.as_ref()?.as_context;
        // SAFETY: the green context is live, and the pointer is valid for the call.
        out_parameter(|context| unsafe { as_context(context, green) })
    }

    /// Returns the ordinal of the calling thread's GPU, if the thread has a context.
    pub fn current_device(&self) -> Option<u32> {
        // SAFETY: the pointer is valid for the call.
        out_parameter(|device| unsafe { (self.api.get_current_device)(device) })?.try_into().ok()
    }

    /// Returns how much memory is free on the calling thread's GPU, if the thread has a context.
    pub fn free_bytes(&self) -> Option<u64> {
        // SAFETY: both pointers are valid for the call.
        out_parameter(|free| unsafe { (self.api.get_free_memory)(free, &mut 0) })
            .map(|bytes| bytes as u64)
    }

    /// Calls `cuInit`. Only our own command line does this, since a traced program starts CUDA when
    /// it chooses.
    pub fn initialize(&self) -> Result<(), u32> {
        // SAFETY: the argument is a number.
        match unsafe { (self.api.init)(0) } {
            0 => Ok(()),
            code => Err(code),
        }
    }

    /// Returns the major and minor version of the newest CUDA that the driver can run.
    pub fn version(&self) -> Option<(u32, u32)> {
        // SAFETY: the pointer is valid for the call.
        let version =
            out_parameter(|version| unsafe { (self.api.get_version)(version) })?.cast_unsigned();
        Some((version / 1000, version % 1000 / 10))
    }

    pub fn gpus(&self) -> Option<Vec<GpuProperties>> {
        Some((0..self.gpu_count()?).filter_map(|ordinal| self.gpu(ordinal)).collect())
    }

    /// Returns the number of GPUs that the program can see, or `None` until it has initialized the
    /// driver.
    pub fn gpu_count(&self) -> Option<i32> {
        // SAFETY: the pointer is valid for the call.
        out_parameter(|count| unsafe { (self.api.get_count)(count) })
    }

    /// Returns the driver's handles for the GPUs that the program can see.
    pub fn devices(&self) -> Vec<i32> {
        (0..self.gpu_count().unwrap_or(0)).filter_map(|ordinal| self.device(ordinal)).collect()
    }

    fn device(&self, ordinal: i32) -> Option<i32> {
        // SAFETY: the pointer is valid for the call.
        out_parameter(|device| unsafe { (self.api.get_device)(device, ordinal) })
    }

    fn gpu(&self, ordinal: i32) -> Option<GpuProperties> {
        let device = self.device(ordinal)?;
        let mut name = [0_u8; 256];
        // SAFETY: each pointer is valid for its call, and `name` for the length given.
        unsafe {
            (self.api.get_name)(name.as_mut_ptr().cast(), name.len() as i32 - 1, device);
            let name = name.split(|&byte| byte == 0).next()?;
            let uuid = out_parameter(|uuid| (self.api.get_uuid)(uuid, device));
            let memory =
                out_parameter(|bytes| (self.api.get_memory)(bytes, device)).unwrap_or(0) as u64;
            let attribute = |id| {
                out_parameter(|value| (self.api.get_attribute)(value, id, device)).unwrap_or(0)
            };
            Some(GpuProperties::new(ordinal.cast_unsigned(), name, uuid, memory, |id| {
                attribute(id).cast_unsigned()
            }))
        }
    }
}

/// Gives `call` a pointer to write its result to, and returns that result if `call` returns 0.
#[inline]
pub fn out_parameter<T: Default>(call: impl FnOnce(*mut T) -> u32) -> Option<T> {
    let mut value = T::default();
    if call(&mut value) == 0 { Some(value) } else { None }
}
