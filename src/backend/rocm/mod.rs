//! AMD GPUs, through rocprofiler-sdk.
//!
//! The SDK lets a tool set up only while it initialises, so all is configured
//! then, in two contexts: one that sessions start and stop, and one that stays on
//! for what is said only once, such as a kernel's name.

pub mod agent;
mod callbacks;
pub mod decode;
pub mod sdk;
mod setup;
pub mod symbols;
mod tag;

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

pub use setup::VENDOR;

use super::registry::Registry;
use super::{Backend, Collection};
use crate::activity::{Activity, Api, Count, Fact, Nanos, Role};
use crate::intake::{self, Intake};
use crate::os::per_process::PerProcess;
use crate::os::{self, lock, pci};
use agent::Agent;
use callbacks::CallState;
use decode::Decoder;
use sdk::{RecordHeader, Sdk, callback_kind, record_kind};
use symbols::Symbols;

static TOOL: PerProcess<Tool> = PerProcess::empty();

/// What the callbacks need.
struct Tool {
    sdk: Sdk,
    functions: Registry,
    calls: Box<[CallState]>,
    set_device: Option<u32>,
    gpus: Vec<Agent>,
    symbols: Mutex<Symbols>,
    decoder: Mutex<(Decoder, Vec<Activity>)>,
}

pub struct Rocm {
    intake: &'static Intake,
    tool: &'static Tool,
    context: u64,
    buffer: u64,
}

impl Rocm {
    /// Must be called from the tool's `initialize`. Sessions can record only the
    /// HIP calls that `collection` wants, and those that launch or wait.
    pub fn configure(
        sdk: Sdk,
        collection: &Collection,
        intake: &'static Intake,
    ) -> Result<Self, String> {
        let functions = sdk.hip_functions();
        let mut gpus = sdk.gpus()?;
        gpus.iter_mut().for_each(|gpu| pci::number(&mut gpu.device));
        let set_device =
            functions.iter().find(|(_, function)| &*function.call.name == "hipSetDevice");
        let tool = Tool {
            calls: functions.wanted(collection).iter().map(|_| CallState::default()).collect(),
            set_device: set_device.map(|(id, _)| id),
            decoder: Mutex::new((Decoder::new(gpus.clone()), Vec::new())),
            symbols: Mutex::default(),
            sdk,
            functions,
            gpus,
        };
        let tool = TOOL.get_or_init(|| tool);
        let sdk = &tool.sdk;

        let always = sdk.create_context()?;
        sdk.trace_by_callback(always, callback_kind::CODE_OBJECT, &[callbacks::KERNEL_SYMBOL])?;
        sdk.trace_by_callback(always, callback_kind::MARKER_NAME, &[0])?;
        if let Some(id) = tool.set_device {
            sdk.trace_by_callback(always, callback_kind::HIP, &[id])?;
        }

        let context = sdk.create_context()?;
        let buffer = sdk.create_buffer(context, on_records)?;
        record_kind::ALL
            .into_iter()
            .try_for_each(|kind| sdk.trace_to_buffer(context, kind, buffer))?;
        sdk.request_tags(context, callbacks::on_tag_request)?;
        sdk.trace_by_callback(context, callback_kind::MARKER, &[])?;
        let calls = tool.functions.iter().filter(|&(id, function)| {
            Some(id) != tool.set_device
                && (function.call.role != Role::Other || function.is_wanted(collection))
        });
        sdk.trace_by_callback(
            context,
            callback_kind::HIP,
            &Vec::from_iter(calls.map(|(id, _)| id)),
        )?;

        sdk.switch_context(always, true)?;
        Ok(Self { intake, tool, context, buffer })
    }
}

impl Backend for Rocm {
    fn api(&self) -> Api {
        Api::Hip
    }

    fn start(&mut self, collection: &Collection) -> Result<(), String> {
        let Tool { sdk, functions, calls, gpus, .. } = self.tool;
        for (call, wanted) in calls.iter().zip(functions.wanted(collection)) {
            call.wanted.store(wanted, Ordering::Relaxed);
        }
        sdk.switch_context(self.context, true)
            .map_err(|why| format!("HIP is not traced: {why}"))?;
        let major = sdk.version / 10_000;
        let minor = sdk.version / 100 % 100;
        let path = sdk.library.path.display();
        self.intake.inform(format!("rocprofiler-sdk {major}.{minor} from {path}"));
        gpus.iter().for_each(|gpu| self.intake.state(Fact::Device(Box::new(gpu.device.clone()))));
        Ok(())
    }

    /// Records are made when work completes, so what is in flight is not known.
    fn flush(&mut self, _now: Nanos) -> Option<Nanos> {
        // It fails while the SDK is flushing by itself, which serves as well.
        let _ = self.tool.sdk.flush(self.buffer);
        None
    }

    fn stop(&mut self) {
        if let Err(why) = self.tool.sdk.switch_context(self.context, false) {
            self.intake.warn(format!("HIP tracing stays on: {why}"));
        }
        if self.tool.sdk.flush(self.buffer).is_err() {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
    }
}

/// # Safety
/// Only the SDK calls this, with `len` headers of live records.
#[allow(unsafe_code)]
unsafe extern "C" fn on_records(
    _: u64,
    _: u64,
    headers: *const *const RecordHeader,
    len: usize,
    _: *mut c_void,
    dropped: u64,
) {
    const TRACING: u32 = 1;
    let (Some(tool), Some(intake)) = (TOOL.get(), intake::current()) else { return };
    intake.count(Count::LostByVendor, dropped);
    let decoded = os::contain(0, || {
        let (decoder, records) = &mut *lock(&tool.decoder);
        // SAFETY: the caller's promise.
        let headers = (0..len).filter_map(|index| unsafe { headers.add(index).read().as_ref() });
        records.extend(headers.filter(|header| header.category == TRACING).filter_map(|header| {
            // SAFETY: the caller's promise.
            let record = unsafe { sdk::sized(header.payload) };
            decoder
                .decode(header.kind, record.0, |id| lock(&tool.symbols).get(id))
                .ok()
                .map(Activity::Work)
        }));
        let decoded = records.len();
        intake.submit_all(records);
        decoded
    });
    intake.count(Count::LostMalformed, (len - decoded) as u64);
}
