//! Where a HIP function takes its stream. The SDK's records name only the hardware queue.
#![allow(unsafe_code)]

use std::ptr;

use super::sdk::{ARGUMENTS, CallbackRecord, Sdk};
use crate::tracer::backend::record::{Malformed, Record};
use crate::tracer::backend::registry::Function;

/// The offset of the stream in both `hipLaunchConfig_t` and `HIP_LAUNCH_CONFIG`.
const STREAM_IN_CONFIG: usize = 32;

pub enum StreamPlace {
    /// It takes none, and so uses the null stream.
    Nowhere,
    /// At this offset among the arguments.
    Argument(usize),
    /// In the launch configuration that its first argument points to.
    Config,
    /// It takes one for each GPU, and nothing says which dispatch went to which.
    Several,
}

impl StreamPlace {
    /// `record` is that of a call of `function`.
    pub fn of<const ADDED: usize>(
        function: &Function,
        sdk: &Sdk,
        record: CallbackRecord<ADDED>,
    ) -> Self {
        match &*function.call.name {
            "hipLaunchKernelExC" | "hipDrvLaunchKernelEx" => Self::Config,
            name if name.ends_with("MultiDevice") => Self::Several,
            _ => sdk.stream_offset(record).map_or(Self::Nowhere, Self::Argument),
        }
    }

    /// The call's one stream, if it has one.
    ///
    /// # Safety
    /// `payload` is that of a call of the function, in progress.
    pub unsafe fn read(&self, payload: Record) -> Result<Option<u64>, Malformed> {
        Ok(match *self {
            Self::Nowhere => Some(0),
            Self::Argument(offset) => Some(payload.u64(ARGUMENTS + offset)?),
            Self::Config => {
                let config = ptr::with_exposed_provenance::<u64>(payload.u64(ARGUMENTS)? as usize);
                // SAFETY: HIP is about to read the same, after the same check.
                (!config.is_null()).then(|| unsafe { config.byte_add(STREAM_IN_CONFIG).read() })
            }
            Self::Several => None,
        })
    }
}
