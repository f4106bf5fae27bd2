//! AMD GPUs, through rocprofiler-sdk.

pub mod agent;
mod callbacks;
pub mod decode;
mod in_flight;
mod locate;
mod rccl;
mod records;
pub mod relay;
pub mod roctx;
pub mod sdk;
mod setup;
mod stream_place;
pub mod symbols;
mod tag;
pub mod tool;

use std::sync::Mutex;
use std::sync::atomic::Ordering;

pub use setup::VENDOR;

use super::{Backend, Collection};
use crate::os::lock;
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Api, Count, Fact, Nanos};
use crate::tracer::intake::Intake;
use callbacks::CallState;
use in_flight::{InFlight, Progress};
use records::Receiver;
use symbols::Symbols;
use tool::Tool;

static SHARED: PerProcess<Shared> = PerProcess::empty();

/// What the SDK's callbacks share with the backend. A forked child makes its own.
struct Shared {
    tool: &'static Tool,
    intake: &'static Intake,
    calls: Box<[CallState]>,
    in_flight: InFlight,
    symbols: Mutex<Symbols>,
    receiver: Mutex<Receiver>,
}

pub struct Rocm {
    shared: &'static Shared,
    progress: Progress,
}

impl Rocm {
    pub fn new(intake: &'static Intake, tool: &'static Tool) -> Self {
        let shared = SHARED.get_or_init(|| Shared {
            tool,
            intake,
            calls: (0..tool.functions.id_limit()).map(|_| CallState::default()).collect(),
            in_flight: InFlight::default(),
            symbols: Mutex::default(),
            receiver: Mutex::new(Receiver::new(tool.gpus.clone())),
        });
        let mut backend = Self { shared, progress: Progress::default() };
        // A forked child inherits the state of its parent's context.
        backend.pause();
        backend
    }

    /// Forgets the work in flight, whose records will be ignored, and returns how much there is.
    fn give_up_on_work_in_flight(&mut self) -> u64 {
        let _no_records_meanwhile = lock(&self.shared.receiver);
        self.progress = Progress::default();
        self.shared.in_flight.reset()
    }
}

impl Backend for Rocm {
    fn api(&self) -> Api {
        Api::Hip
    }

    fn start(&mut self, collection: &Collection) -> Result<(), String> {
        let Shared { tool, intake, calls, .. } = self.shared;
        for (call, wanted) in calls.iter().zip(tool.functions.wanted(collection)) {
            call.wanted.store(wanted, Ordering::Relaxed);
        }
        // A launch that overlapped the last stop is no part of this session.
        self.give_up_on_work_in_flight();
        tool.sdk.start_context(tool.context).map_err(not_traced)?;
        let (major, minor) = (tool.sdk.version / 10_000, tool.sdk.version / 100 % 100);
        let path = tool.sdk.library.path.display();
        intake.inform(format!("rocprofiler-sdk {major}.{minor} from {path}"));
        tool.gpus.iter().for_each(|gpu| intake.state(Fact::Device(Box::new(gpu.device.clone()))));
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        let Shared { tool, in_flight, .. } = self.shared;
        // A flush waits for a thread of the SDK's, which cannot get going while a library's
        // constructor is starting us. If it fails, the work stays in flight and is counted so.
        if !in_flight.is_empty() {
            let _ = tool.sdk.flush(tool.buffer);
        }
        Some(self.progress.advance(in_flight, now))
    }

    /// The SDK still records what was launched while the context was on.
    fn pause(&mut self) {
        let Shared { tool, intake, .. } = self.shared;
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
