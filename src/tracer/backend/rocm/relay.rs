//! Relays calls from AMD's register library, rocprofiler-register, to rocprofiler-sdk.
//!
//! HIP, HSA and ROCTx each hand their table of functions to the register library, which passes it
//! to the first `rocprofiler_set_api_table` in the process. Our library is preloaded and exports
//! that function. The usual way to name a tool, `ROCP_TOOL_LIBRARIES`, does two kinds of harm:
//!
//! - The register library aborts the program unless it can load `librocprofiler-sdk.so`.
//! - The SDK starts with the first table, in the constructor of the first library with GPU code.
//!   Before version 1.3.2 it takes tools only then, so `torch.profiler`, which is loaded later,
//!   is shut out.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{c_char, c_void};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::version::SdkVersion;
use super::{configure_symbol, locate};
use crate::os::library::c_bytes;
use crate::os::log::log;
use crate::os::per_process::PerProcess;

/// With any status other than 0, the runtime goes on as if there were no tool.
pub const DECLINED: i32 = 1;

/// These two are not `PerProcess`, because a forked child inherits the state of the SDK and of HIP.
static HAS_SDK_STARTED: AtomicBool = AtomicBool::new(false);
/// The register library hands out one table at a time, so no thread can block on this.
static REFUSAL: OnceLock<String> = OnceLock::new();

type SetApiTable = unsafe extern "C" fn(*const c_char, u64, u64, *mut *mut c_void, u64) -> i32;

/// The arguments of `rocprofiler_set_api_table`.
pub struct ApiTables {
    pub name: *const c_char,
    pub version: u64,
    pub instance: u64,
    pub tables: *mut *mut c_void,
    pub len: u64,
}

/// Notes that the SDK has started, whether we started it or another tool did.
pub fn on_sdk_start() {
    HAS_SDK_STARTED.store(true, Ordering::Release);
}

/// Returns why a table was kept from the SDK, if one was. We then stay out for good, even if
/// another tool starts the SDK later.
pub fn refusal() -> Option<&'static String> {
    REFUSAL.get()
}

/// Loads the SDK and passes `tables` to it. Returns the status for the register library, or the
/// reason why there is no SDK to pass them to. `check` can refuse a version of the SDK, but only
/// while no other tool needs the tables.
///
/// # Safety
/// `tables` holds the arguments of a call from the register library that is in progress.
pub unsafe fn forward_to_sdk(
    tables: ApiTables,
    setting: Option<&Path>,
    check: impl Fn(SdkVersion) -> Result<(), String>,
) -> Result<i32, String> {
    static SDK: PerProcess<SetApiTable> = PerProcess::empty();
    let ApiTables { name, version, instance, tables, len } = tables;
    // SAFETY: the register library passes a terminated string as the name.
    let library = String::from_utf8_lossy(unsafe { c_bytes(name) });
    log!(DEBUG, "a part of ROCm starts", library);
    // A tool that joins late has all tables handed out again, and the register library stops at the
    // first that is declined. So an SDK that has started gets every table.
    let is_sdk_in_use = HAS_SDK_STARTED.load(Ordering::Acquire) || has_named_tools();
    // Constructors register this table as a library with GPU code is loaded, which is too early to
    // start the SDK. We do not need the table.
    if library == "hip_compiler" && !is_sdk_in_use {
        configure_symbol::hide_if_the_sdk_needs_no_search();
        return Ok(DECLINED);
    }
    let set_api_table = match SDK.get() {
        Some(function) => function,
        None => {
            let function = if is_sdk_in_use || configure_symbol::is_exported_by_another_library() {
                load_sdk(setting, |_| Ok(()))
            } else {
                refusal().map_or_else(|| load_sdk(setting, check), |why| Err(why.clone()))
            };
            let function = function.inspect_err(|why| _ = REFUSAL.set(why.clone()))?;
            SDK.get_or_init(|| function)
        }
    };
    // SAFETY: the register library made these arguments for this function, and they are unchanged.
    let status = unsafe { set_api_table(name, version, instance, tables, len) };
    // The SDK looks for tools only as it starts, and it has started by now.
    configure_symbol::hide();
    Ok(status)
}

fn has_named_tools() -> bool {
    env::var_os("ROCP_TOOL_LIBRARIES").is_some_and(|list| !list.is_empty())
}

fn load_sdk(
    setting: Option<&Path>,
    check: impl Fn(SdkVersion) -> Result<(), String>,
) -> Result<SetApiTable, String> {
    let (sdk, _) = locate::sdk(setting, check)?;
    // The list may name our library, and then the SDK looks the symbol up there.
    if !has_named_tools() {
        configure_symbol::hide_if_the_sdk_needs_no_search();
    }
    // SAFETY: this is the function's signature.
    unsafe { sdk.function("rocprofiler_set_api_table") }
}
