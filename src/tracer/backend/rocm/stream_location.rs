//! Finds the stream among a HIP call's arguments. The SDK's records name only the hardware queue.
#![allow(unsafe_code)]

use std::ptr;

use super::sdk::{ARGUMENTS, CallbackRecord, Sdk};
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::backend::registry::ApiFunction;

/// The offset of the stream in both `hipLaunchConfig_t` and `HIP_LAUNCH_CONFIG`.
const STREAM_IN_CONFIG: usize = 32;

/// Where a HIP function takes its stream.
pub enum StreamLocation {
    /// The function takes no stream, and so uses the null stream.
    Nowhere,
    /// The stream is at this offset among the arguments.
    Argument(usize),
    /// The stream is in the launch configuration that the first argument points to.
    Config,
    /// The function takes a stream for each GPU, and nothing says which dispatch went to which.
    Several,
}

impl StreamLocation {
    /// Works out where `function` takes its stream, from the `record` of one of its calls.
    pub fn of<const ADDED: usize>(
        function: &ApiFunction,
        sdk: &Sdk,
        record: CallbackRecord<ADDED>,
    ) -> Self {
        match &*function.call.name {
            "hipLaunchKernelExC" | "hipDrvLaunchKernelEx" => Self::Config,
            name if name.ends_with("MultiDevice") => Self::Several,
            _ => sdk.stream_offset(record).map_or(Self::Nowhere, Self::Argument),
        }
    }

    /// Returns the handle of the call's stream, or `None` if the call has no single stream.
    ///
    /// # Safety
    /// `payload` is that of a call of the function, in progress.
    pub unsafe fn read(&self, payload: RecordBytes) -> Result<Option<u64>, Malformed> {
        Ok(match *self {
            Self::Nowhere => Some(0),
            Self::Argument(offset) => Some(payload.u64(ARGUMENTS + offset)?),
            Self::Config => {
                let config = ptr::with_exposed_provenance::<u64>(payload.u64(ARGUMENTS)? as usize);
                if config.is_null() {
                    return Ok(None);
                }
                // SAFETY: HIP is about to read the same field, after the same check for null.
                Some(unsafe { config.byte_add(STREAM_IN_CONFIG).read() })
            }
            Self::Several => None,
        })
    }
}
