//! Our registration with rocprofiler-sdk, which takes it once, as it initialises. Forked children
//! inherit it.
//!
//! There are two contexts: one that sessions start and stop, and one that stays on for what is
//! said only once, such as a kernel's name, and for counting collectives.

use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::agent::Agent;
use super::callbacks::{KERNEL_SYMBOL, on_tag_request};
use super::rccl;
use super::records::on_records;
use super::sdk::{Sdk, callback_kind, record_kind};
use crate::os::log::log;
use crate::os::pci;
use crate::trace::activity::Role;
use crate::tracer::backend::Collection;
use crate::tracer::backend::registry::Registry;

/// Only ever set by the SDK's one initialising thread, so nobody waits for it.
static TOOL: OnceLock<Result<Tool, String>> = OnceLock::new();

pub struct Tool {
    pub(super) sdk: Sdk,
    pub(super) functions: Registry,
    pub(super) rccl_functions: FxHashMap<u32, rccl::Function>,
    pub(super) set_device: Option<u32>,
    pub(super) gpus: Vec<Agent>,
    /// The one that sessions start and stop.
    pub(super) context: u64,
    pub(super) buffer: u64,
}

/// Must be called from the tool's `initialize`. Sessions can record only the HIP calls that
/// `collection` wants, and those that launch or wait.
pub fn register(sdk: Sdk, collection: &Collection) {
    let _ = TOOL.set(configure(sdk, collection));
}

/// None until [`register`] has been called.
pub fn registered() -> Option<Result<&'static Tool, String>> {
    TOOL.get().map(|tool| tool.as_ref().map_err(String::clone))
}

fn configure(sdk: Sdk, collection: &Collection) -> Result<Tool, String> {
    let functions = Registry::new(|id| sdk.function_name(callback_kind::HIP, id));
    let mut gpus = sdk.gpus()?;
    gpus.iter_mut().for_each(|gpu| pci::number(&mut gpu.device));
    let set_device = functions.iter().find(|(_, function)| &*function.call.name == "hipSetDevice");
    let set_device = set_device.map(|(id, _)| id);

    let always = sdk.create_context()?;
    sdk.trace_by_callback(always, callback_kind::CODE_OBJECT, &[KERNEL_SYMBOL])?;
    sdk.trace_by_callback(always, callback_kind::MARKER_NAME, &[0])?;
    if let Some(id) = set_device {
        sdk.trace_by_callback(always, callback_kind::HIP, &[id])?;
    }
    let rccl_functions = follow_rccl(&sdk, always);

    let context = sdk.create_context()?;
    let buffer = sdk.create_buffer(context, on_records)?;
    for kind in record_kind::ALL {
        sdk.trace_to_buffer(context, kind, buffer)?;
    }
    sdk.request_tags(context, on_tag_request)?;
    sdk.trace_by_callback(context, callback_kind::MARKER, &[])?;
    let calls = functions.iter().filter(|&(id, function)| {
        Some(id) != set_device
            && (function.call.role != Role::Other || function.is_wanted(collection))
    });
    sdk.trace_by_callback(context, callback_kind::HIP, &Vec::from_iter(calls.map(|(id, _)| id)))?;

    sdk.start_context(always)?;
    Ok(Tool { sdk, functions, rccl_functions, set_device, gpus, context, buffer })
}

/// Everything else works without it, so a refusal is no error.
fn follow_rccl(sdk: &Sdk, context: u64) -> FxHashMap<u32, rccl::Function> {
    let ids = (0..).take_while(|_| sdk.reports_rccl());
    let names = ids.map_while(|id| Some((id, sdk.function_name(callback_kind::RCCL, id)?)));
    let functions = names.filter_map(|(id, name)| Some((id, rccl::Function::named(&name)?)));
    let functions = FxHashMap::from_iter(functions);
    let ids = Vec::from_iter(functions.keys().copied());
    if !ids.is_empty()
        && let Err(why) = sdk.trace_by_callback(context, callback_kind::RCCL, &ids)
    {
        log!(DEBUG, "RCCL's calls are not followed: {why}");
    }
    functions
}
