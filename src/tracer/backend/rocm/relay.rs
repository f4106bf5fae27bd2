//! Relays calls from AMD's register library, rocprofiler-register, to rocprofiler-sdk.
//!
//! HIP, HSA and ROCTx each hand their table of functions to the register library, which passes it
//! to the first `rocprofiler_set_api_table` in the process. Our library is preloaded and exports
//! that function. The usual way to name a tool, `ROCP_TOOL_LIBRARIES`, does two kinds of harm:
//!
//! - The register library aborts the program unless it can load `librocprofiler-sdk.so`.
//! - The SDK starts with the first table, in the constructor of the first library with GPU code.
//!   It takes tools only then, so `torch.profiler`, which is loaded later, is shut out.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{c_char, c_void};
use std::path::Path;

use super::locate;
use crate::os::library::c_bytes;
use crate::os::log::log;
use crate::os::per_process::PerProcess;

/// With any status other than 0, the runtime goes on as if there were no tool.
pub const DECLINED: i32 = 1;

type SetApiTable = unsafe extern "C" fn(*const c_char, u64, u64, *mut *mut c_void, u64) -> i32;

/// The arguments of `rocprofiler_set_api_table`.
pub struct ApiTables {
    pub name: *const c_char,
    pub version: u64,
    pub instance: u64,
    pub tables: *mut *mut c_void,
    pub len: u64,
}

/// Loads the SDK and passes `tables` to it. Returns the status for the register library, or the
/// reason why no SDK could be loaded.
///
/// # Safety
/// `tables` holds the arguments of a call from the register library that is in progress.
pub unsafe fn forward_to_sdk(tables: ApiTables, setting: Option<&Path>) -> Result<i32, String> {
    static SDK: PerProcess<Result<SetApiTable, String>> = PerProcess::empty();
    let ApiTables { name, version, instance, tables, len } = tables;
    // SAFETY: the register library passes a terminated string as the name.
    let library = String::from_utf8_lossy(unsafe { c_bytes(name) });
    log!(DEBUG, "a part of ROCm starts", library);
    // Constructors register this table as a library with GPU code is loaded, which is too early to
    // start the SDK. We do not need the table, but a tool in `ROCP_TOOL_LIBRARIES` may.
    let has_named_tools = env::var_os("ROCP_TOOL_LIBRARIES").is_some_and(|list| !list.is_empty());
    if library == "hip_compiler" && !has_named_tools {
        return Ok(DECLINED);
    }
    // SAFETY: this is the function's signature.
    let load = || unsafe { locate::sdk(setting)?.function("rocprofiler_set_api_table") };
    let set_api_table = SDK.get_or_init(load).clone()?;
    // SAFETY: the register library made these arguments for this function, and they are unchanged.
    Ok(unsafe { set_api_table(name, version, instance, tables, len) })
}
