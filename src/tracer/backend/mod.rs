//! Backends load a vendor's library, switch it on and off, and translate its
//! records. They know nothing of protobuf, sessions or each other.

mod collectives;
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

use crate::trace::activity::{Api, Nanos};

/// Methods are called by one thread at a time, mostly the worker. Records go to the process's `Intake`.
pub trait Backend: Send {
    fn api(&self) -> Api;

    /// Starts collecting. The error is a line for the user, and the next session tries again.
    fn start(&mut self, collection: &Collection) -> Result<(), String>;

    /// Has the vendor hand over what is complete. Returns a time such that all
    /// work launched before it has been handed over, if the vendor lets us know one.
    fn flush(&mut self, now: Nanos) -> Option<Nanos>;

    /// Nothing launched from here on is wanted. The records of work in flight still are.
    fn pause(&mut self) {}

    /// Hands over the rest, finished or not.
    fn stop(&mut self) {}

    /// If so, the program's exit waits a moment for work in flight, as a session's stop does.
    fn records_only_finished_work(&self) -> bool {
        false
    }

    /// After the trace is written: a try at costing nothing.
    fn detach(&mut self, _is_last_try: bool) -> Detaching {
        Detaching::Done
    }

    /// In place of further tries, at exit: ends all collecting, and tears nothing down.
    fn switch_off(&mut self) {}
}

/// In place of a backend whose vendor's library is missing. Each session is told why, and a
/// dormant program says nothing.
pub struct Unavailable {
    pub api: Api,
    pub why: String,
}

impl Backend for Unavailable {
    fn api(&self) -> Api {
        self.api
    }

    fn start(&mut self, _: &Collection) -> Result<(), String> {
        Err(self.why.clone())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        Some(now)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detaching {
    Done,
    Trying,
    /// It takes a call of the program's, which is making none. So waiting costs nothing.
    AwaitingProgram,
}

/// What to collect.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Collection {
    pub host_calls: HostCalls,
    pub calls: Vec<CallRule>,
    pub sync: SyncSource,
    pub graphs: Graphs,
    pub event_timestamps: bool,
    /// Whether to detach CUPTI after the last session. None does so only where it may leak.
    pub finalize: Option<bool>,
    /// Whether to keep CUPTI when the program's own profiler asks for it.
    pub keeps_cupti: bool,
    /// How many bytes a CUPTI that is known to leak may leak in all.
    pub max_leak: Option<u64>,
    /// How long attaching may hold the program up, waiting for its running kernels.
    pub attach_wait: Option<Duration>,
    /// Whether copies and fills are left out. A backend sets this, and the user cannot.
    pub omits_transfers: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostCalls {
    /// All but the noise, by the cheapest means.
    #[default]
    Chosen,
    /// The same calls, from the vendor's own records.
    Records,
    All,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SyncSource {
    #[default]
    Callbacks,
    Records,
}

/// How a graph's replay is recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Graphs {
    #[default]
    Nodes,
    Whole,
}

impl Collection {
    pub fn uses_sync_records(&self) -> bool {
        match self.host_calls {
            HostCalls::Records => true,
            HostCalls::None => false,
            HostCalls::Chosen | HostCalls::All => self.sync == SyncSource::Records,
        }
    }
}
