//! Registers gpufetto as a tool of rocprofiler-sdk. That happens once, as the SDK initializes, and
//! forked children inherit the registration.
//!
//! We create two of the SDK's contexts. Sessions start and stop one of them. The other always stays
//! on, to count collectives and to catch what the SDK reports only once, such as a kernel's name.
//! With queue interposition there is a third, which [`keep_interposition_on`] explains.

use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::agent::Agent;
use super::callbacks::{KERNEL_SYMBOL, on_tag_request};
use super::faults;
use super::rccl::RcclFunction;
use super::records::on_records;
use super::relay;
use super::sdk::{Sdk, callback_kind, record_kind};
use crate::os::gpu_numbering::GpuNumbering;
use crate::os::log::log;
use crate::trace::activity::Role;
use crate::tracer::backend::CollectionSettings;
use crate::tracer::backend::registry::FunctionRegistry;

/// Only the thread that initializes the SDK ever sets this, so no thread can block on it.
static TOOL: OnceLock<Result<Tool, String>> = OnceLock::new();

/// The SDK, and everything that we set up in it or learned from it when we registered.
pub struct Tool {
    pub(super) sdk: Sdk,
    pub(super) functions: FunctionRegistry,
    pub(super) rccl_functions: FxHashMap<u32, RcclFunction>,
    /// The SDK's id for `hipSetDevice`.
    pub(super) set_device: Option<u32>,
    /// These are in the kernel driver's order, which may not be HIP's.
    pub(super) gpus: Vec<Agent>,
    /// The context that sessions start and stop.
    pub(super) context: u64,
    pub(super) buffer: u64,
}

/// Sets up our contexts, which the SDK allows only during the tool's `initialize`. Later sessions
/// can record only the HIP calls that `collection` wants, and those that launch or wait.
pub fn register(sdk: Sdk, collection: &CollectionSettings) {
    let _ = TOOL.set(configure(sdk, collection));
}

/// Returns `None` until [`register`] has been called.
pub fn registered() -> Option<Result<&'static Tool, String>> {
    TOOL.get().map(|tool| tool.as_ref().map_err(String::clone))
}

fn configure(sdk: Sdk, collection: &CollectionSettings) -> Result<Tool, String> {
    if let Some(why) = relay::refusal() {
        return Err(why.clone());
    }
    faults::check(sdk.version, collection.ignores_rocm_faults)?;

    let functions = FunctionRegistry::new(|id| sdk.function_name(callback_kind::HIP, id));
    let mut gpus = sdk.gpus()?;
    let mut numbering = GpuNumbering::read();
    for gpu in &mut gpus {
        numbering.assign(&mut gpu.device);
    }
    let set_device = functions.iter().find(|(_, function)| &*function.call.name == "hipSetDevice");
    let set_device = set_device.map(|(id, _)| id);

    let permanent_context = sdk.create_context()?;
    sdk.trace_by_callback(permanent_context, callback_kind::CODE_OBJECT, &[KERNEL_SYMBOL])?;
    sdk.trace_by_callback(permanent_context, callback_kind::MARKER_NAME, &[0])?;
    if let Some(id) = set_device {
        sdk.trace_by_callback(permanent_context, callback_kind::HIP, &[id])?;
    }
    let rccl_functions = follow_rccl(&sdk, permanent_context);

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

    sdk.start_context(permanent_context)?;

    if faults::uses_interposition(sdk.version) {
        keep_interposition_on(&sdk)?;
    }
    Ok(Tool { sdk, functions, rccl_functions, set_device, gpus, context, buffer })
}

/// Starts a context that keeps the SDK's queue interposition switched on.
///
/// The SDK switches it on with the first context that traces kernels or scratch memory, and off
/// with the last. Neither switch takes a lock against the threads that are writing to a queue, so
/// either can hang the job. This context traces scratch memory, whose events are rare. It starts
/// before any queue is in use and is never stopped, so a session's start and stop switch nothing.
fn keep_interposition_on(sdk: &Sdk) -> Result<(), String> {
    let context = sdk.create_context()?;
    sdk.trace_by_callback(context, callback_kind::SCRATCH_MEMORY, &[])?;
    sdk.start_context(context)
}

/// Asks for RCCL's calls, and returns its functions by their ids. Everything else works without
/// those calls, so it is not an error if the SDK refuses.
fn follow_rccl(sdk: &Sdk, context: u64) -> FxHashMap<u32, RcclFunction> {
    if !sdk.version.reports_rccl() {
        return FxHashMap::default();
    }
    let names = (0..).map_while(|id| Some((id, sdk.function_name(callback_kind::RCCL, id)?)));
    let functions = names.filter_map(|(id, name)| Some((id, RcclFunction::named(&name)?)));
    let functions = FxHashMap::from_iter(functions);
    let ids = Vec::from_iter(functions.keys().copied());
    if !ids.is_empty()
        && let Err(why) = sdk.trace_by_callback(context, callback_kind::RCCL, &ids)
    {
        log!(DEBUG, "RCCL's calls are not followed: {why}");
    }
    functions
}
