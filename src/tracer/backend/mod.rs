//! Backends load a vendor's library, switch it on and off, and translate its
//! records. They know nothing of protobuf, sessions or each other.

pub mod collectives;
pub mod cuda;
pub mod custom;
mod lender;
mod pool;
pub mod ranges;
mod record;
pub mod registry;
pub mod rocm;
pub mod vendor;
pub mod xpu;

use std::time::Duration;

pub use registry::CallRule;

use crate::trace::activity::{Api, CorrelationId, Nanos};

/// A source of GPU records, such as one vendor's tracing library.
///
/// A session calls `start`, then `flush` many times, then `pause`, `stop` and `detach`. Only one
/// thread calls at a time, and it is usually the worker. A backend sends its records to the
/// process's `Intake`.
pub trait Backend: Send {
    fn api(&self) -> Api;

    /// Starts collecting. The error is a message for the user, and the next session tries again.
    fn start(&mut self, collection: &CollectionSettings) -> Result<(), String>;

    /// Makes the vendor deliver the records that are complete. Returns a time such that all work
    /// launched before it has been delivered, if the vendor lets us know one.
    fn flush(&mut self, now: Nanos) -> Option<Nanos>;

    /// Returns the launches whose work has finished, although the vendor still holds their records
    /// back behind those of unfinished work.
    fn finished_but_undelivered(&mut self) -> Vec<CorrelationId> {
        Vec::new()
    }

    /// Stops recording new launches. The records of work that is in flight are still collected.
    fn pause(&mut self) {}

    /// Delivers all the remaining records, whether their work has finished or not.
    fn stop(&mut self) {}

    /// Returns whether the vendor gives no record of unfinished work. If so, the program's exit
    /// waits a moment for the work in flight, as the end of a session does.
    fn records_only_finished_work(&self) -> bool {
        false
    }

    /// Tries to detach from the vendor's library, so that an idle program pays nothing. It is
    /// called after the trace is written, and repeated until it returns [`DetachProgress::Done`].
    fn detach(&mut self, _is_last_try: bool) -> DetachProgress {
        DetachProgress::Done
    }

    /// Ends all collecting, but tears nothing down. At exit, this is called instead of further
    /// tries of [`Self::detach`].
    fn switch_off(&mut self) {}
}

/// Stands in for a backend whose vendor's library is missing. Each session is told why it cannot
/// start, and a dormant program prints nothing.
pub struct Unavailable {
    pub api: Api,
    pub why: String,
}

impl Backend for Unavailable {
    fn api(&self) -> Api {
        self.api
    }

    fn start(&mut self, _: &CollectionSettings) -> Result<(), String> {
        Err(self.why.clone())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        Some(now)
    }
}

/// The outcome of one try at detaching from a vendor's library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DetachProgress {
    /// Nothing is left to do.
    Done,
    /// The moment was not safe, so the worker should try again soon.
    Trying,
    /// Detaching needs a call from the program, which is making none. An idle program pays nothing
    /// for the wait, so the wait has no time limit.
    AwaitingProgram,
}

/// The settings that tell the backends what to collect, and how.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CollectionSettings {
    pub host_calls: HostCalls,
    /// These rules record single functions, or leave them out, whatever `host_calls` says.
    pub calls: Vec<CallRule>,
    pub sync: WaitSource,
    pub graphs: Graphs,
    /// Whether graphs are sampled although the user has not asked for that.
    pub samples_by_default: bool,
    /// Whether to record the time at which the GPU reaches each CUDA event.
    pub event_timestamps: bool,
    /// Whether to detach CUPTI after the last session. If this is `None`, CUPTI is detached only
    /// where it may leak.
    pub finalize: Option<bool>,
    /// Whether to keep CUPTI when the program's own profiler asks for it.
    pub keeps_cupti: bool,
    /// The total number of bytes that a version of CUPTI with a known leak is allowed to leak.
    pub max_leak: Option<u64>,
    /// The longest time that attaching may hold the program up, while it waits for running kernels.
    pub attach_wait: Option<Duration>,
    /// Whether to trace HIP even on a release of ROCm whose known faults can harm the job.
    pub ignores_rocm_faults: bool,
    /// Whether copies and fills are left out. A backend sets this, and the user cannot.
    pub omits_transfers: bool,
}

/// Which of the program's calls into the GPU's runtime are recorded, and by what means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostCalls {
    /// Records every call that is not noise, by the cheapest means.
    #[default]
    Chosen,
    /// Records the same calls, but takes them from the vendor's own records and not from callbacks.
    Records,
    All,
    None,
}

/// Where we learn which stream or event a call waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WaitSource {
    /// We read the call's parameters in its callback.
    #[default]
    Callbacks,
    /// The vendor delivers synchronization records.
    Records,
}

/// How a graph's replay is recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Graphs {
    /// Each kernel, copy and fill of the graph gets its own record.
    #[default]
    Nodes,
    /// The whole replay gets one record.
    Whole,
    /// A few replays of each graph are recorded as nodes, and the others whole.
    Sampled,
}

impl CollectionSettings {
    /// Returns whether waits are read from the vendor's synchronization records.
    pub fn uses_sync_records(&self) -> bool {
        match self.host_calls {
            HostCalls::Records => true,
            HostCalls::None => false,
            HostCalls::Chosen | HostCalls::All => self.sync == WaitSource::Records,
        }
    }
}
