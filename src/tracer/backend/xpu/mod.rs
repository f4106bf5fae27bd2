//! The backend for Intel GPUs. It gets its records from PTI, Intel's Profiling Tools Interfaces
//! library, which traces Level Zero and SYCL. `docs/intel.md` says how it gets into a program.

mod buffers;
pub mod decode;
mod fork;
mod gpus;
mod handles;
mod in_flight;
pub mod intercept;
#[path = "../../inject/interposer/hooks.rs"]
pub mod interposer_hooks;
pub mod loader;
mod locate;
mod pti;
mod setup;
pub mod sharing;
pub mod subscriber;
pub mod sysman;
pub mod teardown;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

pub use setup::VENDOR;

use super::lender::BufferLender;
use super::registry::FunctionRegistry;
use super::{Backend, CollectionSettings, HostCalls};
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Api, Count, MILLISECOND, Nanos};
use crate::tracer::intake::Intake;
use decode::{Decoder, kind};
use loader::SignalledEvent;
use pti::{API_GROUPS, Pti};
use sharing::PtiSharing;

/// PTI notices finished work only when the program waits for it. Once a launch is this old, we make
/// PTI look for its work ourselves.
const OVERDUE_AFTER: Nanos = 200 * MILLISECOND;

const OTHER_TOOL_HAS_PTI: &str = "another tool (such as torch.profiler) has PTI, so GPU work is missing until \
                     that is done";

static PTI: PerProcess<Pti> = PerProcess::empty();

/// This must be called after each successful initialization of Level Zero. It returns true at most
/// once, and the caller must then add the backend.
pub fn claim_attachment(wants_counters: impl FnOnce() -> bool) -> bool {
    // A forked child inherits both flags, because neither Level Zero nor PTI starts afresh there.
    static HAS_TRACER: AtomicBool = AtomicBool::new(false);
    static IS_ATTACHED: AtomicBool = AtomicBool::new(false);
    if !HAS_TRACER.swap(true, Ordering::SeqCst) {
        if wants_counters() {
            sysman::start_in_job();
        }
        handles::install();
    }
    // PTI initializes Level Zero as it starts, and would deadlock if we called PTI from inside that
    // call. So we wait for the program's own call, which is still to come.
    !IS_ATTACHED.load(Ordering::SeqCst)
        && !intercept::is_called_from(locate::CORE)
        && !IS_ATTACHED.swap(true, Ordering::SeqCst)
}

/// The [`Backend`] that records Level Zero and SYCL programs.
pub struct Xpu {
    intake: &'static Intake,
    lender: &'static BufferLender<Decoder>,
    library_setting: Option<PathBuf>,
    registries: Vec<FunctionRegistry>,
    collection: CollectionSettings,
    state: CollectionState,
    is_paused: bool,
    signalled_event: Option<SignalledEvent>,
}

/// Whether the current session was getting PTI's records at the last flush.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CollectionState {
    Collecting,
    /// Another tool is using PTI, and collecting resumes when it has finished.
    Waiting,
    /// PTI refused to start, and the next session tries again.
    Failed,
}

impl Xpu {
    pub fn new(intake: &'static Intake, library_setting: Option<&Path>) -> Self {
        Self {
            intake,
            lender: buffers::LENDER.get_or_init(BufferLender::default),
            library_setting: library_setting.map(Path::to_owned),
            registries: Vec::new(),
            collection: CollectionSettings::default(),
            state: CollectionState::Failed,
            is_paused: false,
            signalled_event: None,
        }
    }

    /// Starts PTI unless it is running. PTI starts a thread, so this waits for the first session.
    fn start_pti(&mut self) -> Result<&'static Pti, String> {
        if let Some(pti) = PTI.get() {
            return Ok(pti);
        }
        let pti = Pti::start(self.library_setting.as_deref())?;
        self.registries = API_GROUPS.map(|group| pti.functions(group)).into();
        fork::prepare();
        Ok(PTI.get_or_init(|| pti))
    }

    /// Takes PTI, which must be free, and enables the views that the session needs.
    fn start_collecting(&mut self, pti: &Pti, sharing: &mut PtiSharing) -> Result<(), String> {
        let required = [kind::KERNEL, kind::COPY, kind::FILL, kind::PEER_COPY];
        // Driver calls are needed even if no host call is to be recorded, because only a launch
        // shows that work is in flight.
        let mut optional = vec![kind::SYNCHRONIZATION, kind::DRIVER_CALL];
        if self.collection.host_calls != HostCalls::None || !self.collection.calls.is_empty() {
            optional.extend([kind::RUNTIME_CALL, kind::EXTERNAL_ID]);
        }
        // PTI makes several overhead records for each launch, so they are off by default.
        if self.collection.host_calls == HostCalls::All {
            optional.push(kind::OVERHEAD);
        }
        let result = sharing.take(pti, &required, &optional);
        self.state =
            if result.is_ok() { CollectionState::Collecting } else { CollectionState::Failed };
        result
    }

    /// Reports a gap if another tool has taken PTI, and takes PTI back once that tool has finished.
    fn follow_other_tool(&mut self, pti: &Pti, sharing: &mut PtiSharing) {
        if self.state == CollectionState::Collecting && !sharing.is_ours() {
            self.state = CollectionState::Waiting;
            self.intake.report_gap(OTHER_TOOL_HAS_PTI.to_owned());
            self.intake.count(Count::VendorLossUnknown, 1);
            // The other tool will get the records of the work that is in flight.
            self.with_decoder(|decoder| decoder.in_flight.take_all());
        }
        if self.state == CollectionState::Waiting
            && sharing.is_free()
            && !self.is_paused
            && let Err(why) = self.start_collecting(pti, sharing)
        {
            self.intake.report_gap(not_traced(why));
        }
    }

    /// Makes PTI hand over its records. Returns the time of the oldest launch still in flight.
    fn collect(&self, pti: &Pti) -> Option<Nanos> {
        if pti.flush().is_err() {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
        self.with_decoder(|decoder| decoder.in_flight.oldest()).flatten()
    }

    fn make_pti_look_for_finished_work(&mut self) {
        self.with_decoder(|decoder| decoder.own_thread = Some(os::thread::current()));
        if self.signalled_event.is_none() {
            self.signalled_event = SignalledEvent::new();
        }
        if let Some(event) = &self.signalled_event {
            event.query();
        }
    }

    fn with_decoder<T>(&self, body: impl FnOnce(&mut Decoder) -> T) -> Option<T> {
        lock(&self.lender.decoder).as_mut().map(body)
    }
}

impl Backend for Xpu {
    fn api(&self) -> Api {
        Api::LevelZero
    }

    fn start(&mut self, collection: &CollectionSettings) -> Result<(), String> {
        let pti = self.start_pti().map_err(not_traced)?;
        self.collection = collection.clone();
        self.is_paused = false;
        *lock(&self.lender.decoder) = Some(Decoder::new(&self.registries, collection));
        let mut sharing = sharing::lock_state();
        if sharing.is_free() {
            self.start_collecting(pti, &mut sharing).map_err(not_traced)?;
        } else {
            // This reports the gap in the same way as if the other tool had just taken PTI.
            self.state = CollectionState::Collecting;
            self.follow_other_tool(pti, &mut sharing);
        }
        self.intake.inform(format!("PTI from {}", pti.path.display()));
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        // A flush waits for PTI's thread. If we are on a thread borrowed from the program, it may
        // hold the dynamic loader's lock, and PTI's thread could then never start.
        if !os::thread::is_spawned() {
            return None;
        }
        let pti = PTI.get()?;
        let mut sharing = sharing::lock_state();
        self.follow_other_tool(pti, &mut sharing);
        if !sharing.is_ours() {
            return Some(now);
        }
        let mut oldest = self.collect(pti);
        if oldest.is_some_and(|oldest| self.is_paused || oldest + OVERDUE_AFTER < now) {
            self.make_pti_look_for_finished_work();
            oldest = self.collect(pti);
        }
        Some(oldest.map_or(now, |oldest| oldest.min(now)))
    }

    fn pause(&mut self) {
        self.is_paused = true;
        self.with_decoder(|decoder| decoder.in_flight.end_at(os::clock::now()));
    }

    fn stop(&mut self) {
        let Some(pti) = PTI.get() else { return };
        let mut sharing = sharing::lock_state();
        self.follow_other_tool(pti, &mut sharing);
        sharing.release(pti);
        let mut unfinished = Vec::new();
        self.with_decoder(|decoder| decoder.give_up_on_work_in_flight(&mut unfinished));
        self.intake.submit_all(&mut unfinished);
        if self.lender.close() > 0 {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
    }
}

fn not_traced(why: String) -> String {
    format!("Level Zero is not traced: {why}")
}
