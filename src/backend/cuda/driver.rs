//! Asks the CUDA driver about its GPUs. Never initialises it or makes a context.
#![allow(unsafe_code)]

use std::ffi::c_char;

use super::gpu::Gpu;
use crate::os::library::{Library, function_table};

pub const LIBRARY_NAME: &str = "libcuda.so.1";

function_table! {
    Driver {
        init = "cuInit"(u32) -> u32;
        get_version = "cuDriverGetVersion"(*mut i32) -> u32;
        get_count = "cuDeviceGetCount"(*mut i32) -> u32;
        get_device = "cuDeviceGet"(*mut i32, i32) -> u32;
        get_name = "cuDeviceGetName"(*mut c_char, i32, i32) -> u32;
        get_uuid = "cuDeviceGetUuid_v2"(*mut [u8; 16], i32) -> u32;
        get_memory = "cuDeviceTotalMem_v2"(*mut usize, i32) -> u32;
        get_attribute = "cuDeviceGetAttribute"(*mut i32, u32, i32) -> u32;
    }
}

impl Driver {
    /// The driver that the process has already loaded.
    pub fn loaded() -> Option<Self> {
        Self::from_library(&Library::already_loaded(LIBRARY_NAME)?).ok()
    }

    /// Only for our own command line: a traced program starts CUDA when it chooses.
    pub fn initialize(&self) -> Result<(), u32> {
        // SAFETY: the argument is a number.
        match unsafe { (self.init)(0) } {
            0 => Ok(()),
            code => Err(code),
        }
    }

    /// The newest CUDA that the driver runs, as major and minor.
    pub fn version(&self) -> Option<(u32, u32)> {
        // SAFETY: the pointer is valid for the call.
        let version = output(|version| unsafe { (self.get_version)(version) })?.cast_unsigned();
        Some((version / 1000, version % 1000 / 10))
    }

    /// None until the program has initialised the driver.
    pub fn gpus(&self) -> Option<Vec<Gpu>> {
        // SAFETY: the pointer is valid for the call.
        let count = output(|count| unsafe { (self.get_count)(count) })?;
        Some((0..count).filter_map(|ordinal| self.gpu(ordinal)).collect())
    }

    fn gpu(&self, ordinal: i32) -> Option<Gpu> {
        let mut name = [0_u8; 256];
        // SAFETY: each pointer is valid for its call, and `name` for the length given.
        unsafe {
            let device = output(|device| (self.get_device)(device, ordinal))?;
            (self.get_name)(name.as_mut_ptr().cast(), name.len() as i32 - 1, device);
            let name = name.split(|&byte| byte == 0).next()?;
            let uuid = output(|uuid| (self.get_uuid)(uuid, device));
            let memory = output(|bytes| (self.get_memory)(bytes, device)).unwrap_or(0) as u64;
            let attribute =
                |id| output(|value| (self.get_attribute)(value, id, device)).unwrap_or(0);
            Some(Gpu::new(ordinal.cast_unsigned(), name, uuid, memory, |id| {
                attribute(id).cast_unsigned()
            }))
        }
    }
}

/// What `call` stores, if it succeeds.
fn output<T: Default>(call: impl FnOnce(*mut T) -> u32) -> Option<T> {
    let mut value = T::default();
    (call(&mut value) == 0).then_some(value)
}
