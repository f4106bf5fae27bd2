//! The backend for AMD GPUs. It gets its records from rocprofiler-sdk, which is called "the SDK"
//! here. `docs/amd.md` says how it gets into a program.

pub mod agent;
mod callbacks;
mod configure_symbol;
pub mod decode;
pub mod faults;
mod in_flight;
mod locate;
pub mod memory;
mod ordinals;
mod rccl;
mod records;
pub mod relay;
pub mod roctx;
pub mod sdk;
mod setup;
mod stream_location;
pub mod symbols;
mod tag;
pub mod tool;
pub mod version;

use std::sync::Mutex;
use std::sync::atomic::Ordering;

pub use setup::VENDOR;

use super::{Backend, CollectionSettings};
use crate::os::lock;
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Api, Count, Fact, Nanos};
use crate::tracer::intake::Intake;
use agent::Agent;
use callbacks::HipFunctionState;
use in_flight::{DeliveryProgress, InFlightCounts};
use records::BufferReceiver;
use symbols::KernelSymbols;
use tool::Tool;

static CALLBACK_STATE: PerProcess<CallbackState> = PerProcess::empty();

/// The state that the SDK's callbacks share with the backend. A forked child makes its own.
struct CallbackState {
    tool: &'static Tool,
    intake: &'static Intake,
    /// The state of each HIP function, indexed by the SDK's id for it.
    calls: Box<[HipFunctionState]>,
    /// These are in HIP's order, by the variables that the process had as it began to use ROCm.
    gpus: Vec<Agent>,
    in_flight: InFlightCounts,
    symbols: Mutex<KernelSymbols>,
    receiver: Mutex<BufferReceiver>,
}

/// The [`Backend`] that records HIP programs.
pub struct Rocm {
    shared: &'static CallbackState,
    progress: DeliveryProgress,
}

impl Rocm {
    pub fn new(intake: &'static Intake, tool: &'static Tool) -> Self {
        let gpus = ordinals::in_hip_order(&tool.gpus);
        let shared = CALLBACK_STATE.get_or_init(|| CallbackState {
            tool,
            intake,
            calls: (0..tool.functions.id_limit()).map(|_| HipFunctionState::default()).collect(),
            in_flight: InFlightCounts::default(),
            symbols: Mutex::default(),
            receiver: Mutex::new(BufferReceiver::new(gpus.clone())),
            gpus,
        });
        let mut backend = Self { shared, progress: DeliveryProgress::default() };
        // A forked child inherits its parent's context, which may have been started.
        backend.pause();
        backend
    }

    /// Forgets the work in flight, whose records will be ignored, and returns how much there is.
    fn give_up_on_work_in_flight(&mut self) -> u64 {
        let _no_records_meanwhile = lock(&self.shared.receiver);
        self.progress = DeliveryProgress::default();
        self.shared.in_flight.reset()
    }
}

impl Backend for Rocm {
    fn api(&self) -> Api {
        Api::Hip
    }

    fn start(&mut self, collection: &CollectionSettings) -> Result<(), String> {
        let CallbackState { tool, intake, calls, gpus, .. } = self.shared;
        for (call, wanted) in calls.iter().zip(tool.functions.wanted(collection)) {
            call.wanted.store(wanted, Ordering::Relaxed);
        }
        memory::find_functions();
        // A launch that overlapped the last stop is no part of this session.
        self.give_up_on_work_in_flight();
        tool.sdk.start_context(tool.context).map_err(not_traced)?;
        let (version, path) = (tool.sdk.version, tool.sdk.library.path.display());
        intake.inform(format!("rocprofiler-sdk {version} from {path}"));
        for gpu in gpus {
            intake.submit_fact(Fact::Device(Box::new(gpu.device.clone())));
        }
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        let CallbackState { tool, in_flight, .. } = self.shared;
        // A flush waits for one of the SDK's threads, which cannot start while a library's
        // constructor is starting us. So we flush only if there is work to collect. If the flush
        // fails, that work stays in flight, and is counted as lost when the session stops.
        if !in_flight.is_empty() {
            let _ = tool.sdk.flush(tool.buffer);
        }
        Some(self.progress.advance(in_flight, now))
    }

    /// The SDK chooses a record's contexts at the launch, so work in flight still gets its record
    /// if it ends before the SDK does. Any record that has not come by [`Self::stop`] is counted.
    fn pause(&mut self) {
        let CallbackState { tool, intake, .. } = self.shared;
        if let Err(why) = tool.sdk.stop_context(tool.context) {
            intake.warn(format!("HIP tracing stays on: {why}"));
        }
    }

    fn stop(&mut self) {
        let unfinished = self.give_up_on_work_in_flight();
        self.shared.intake.count(Count::LostInFlight, unfinished);
    }

    fn records_only_finished_work(&self) -> bool {
        true
    }
}

pub fn not_traced(why: String) -> String {
    format!("HIP is not traced: {why}")
}
