//! Intel GPUs, through PTI. `docs/intel.md` says how the parts fit.

mod buffers;
pub mod decode;
mod fork;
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

use super::lender::Lender;
use super::registry::Registry;
use super::{Backend, Collection, HostCalls};
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Api, Count, MILLISECOND, Nanos};
use crate::tracer::intake::Intake;
use decode::{Decoder, kind};
use loader::SignalledEvent;
use pti::{API_GROUPS, Pti};
use sharing::Sharing;

/// Once a launch is this old, we stop counting on the program to wait for its work.
const OVERDUE: Nanos = 200 * MILLISECOND;

const TAKEN: &str = "another tool (such as torch.profiler) has PTI, so GPU work is missing until \
                     that is done";

static PTI: PerProcess<Pti> = PerProcess::empty();

/// Call whenever Level Zero has initialised. Returns true once, when the backend is to be added.
pub fn claim_attachment(wants_counters: impl FnOnce() -> bool) -> bool {
    // A forked child inherits both: Level Zero does not start afresh there, and nor does PTI.
    static HAS_TRACER: AtomicBool = AtomicBool::new(false);
    static IS_ATTACHED: AtomicBool = AtomicBool::new(false);
    if !HAS_TRACER.swap(true, Ordering::SeqCst) {
        if wants_counters() {
            sysman::start_in_job();
        }
        handles::install();
    }
    // PTI initialises Level Zero as it starts, and would deadlock if we called it back from there.
    // The program's own call is still to come.
    !IS_ATTACHED.load(Ordering::SeqCst)
        && !intercept::is_called_from(locate::CORE)
        && !IS_ATTACHED.swap(true, Ordering::SeqCst)
}

pub struct Xpu {
    intake: &'static Intake,
    lender: &'static Lender<Decoder>,
    library_setting: Option<PathBuf>,
    registries: Vec<Registry>,
    collection: Collection,
    state: State,
    is_paused: bool,
    signalled_event: Option<SignalledEvent>,
}

/// Within a session, as of the last flush.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Collecting,
    /// Another tool has PTI.
    Waiting,
    Failed,
}

impl Xpu {
    pub fn new(intake: &'static Intake, library_setting: Option<&Path>) -> Self {
        Self {
            intake,
            lender: buffers::LENDER.get_or_init(Lender::default),
            library_setting: library_setting.map(Path::to_owned),
            registries: Vec::new(),
            collection: Collection::default(),
            state: State::Failed,
            is_paused: false,
            signalled_event: None,
        }
    }

    /// Only when a session starts, since PTI brings a thread.
    fn start_pti(&mut self) -> Result<&'static Pti, String> {
        if let Some(pti) = PTI.get() {
            return Ok(pti);
        }
        let pti = Pti::start(self.library_setting.as_deref())?;
        self.registries = API_GROUPS.map(|group| pti.functions(group)).into();
        fork::prepare();
        Ok(PTI.get_or_init(|| pti))
    }

    fn take(&mut self, pti: &Pti, sharing: &mut Sharing) -> Result<(), String> {
        let required = [kind::KERNEL, kind::COPY, kind::FILL, kind::PEER_COPY];
        // Even if no call is wanted: only its launch shows that work is in flight.
        let mut optional = vec![kind::SYNCHRONIZATION, kind::DRIVER_CALL];
        if self.collection.host_calls != HostCalls::None || !self.collection.calls.is_empty() {
            optional.extend([kind::RUNTIME_CALL, kind::EXTERNAL_ID]);
        }
        // There are several of these for each launch.
        if self.collection.host_calls == HostCalls::All {
            optional.push(kind::OVERHEAD);
        }
        let result = sharing.take(pti, &required, &optional);
        self.state = if result.is_ok() { State::Collecting } else { State::Failed };
        result
    }

    /// Says so if another tool has PTI, and takes it back when that is done.
    fn follow_other_tool(&mut self, pti: &Pti, sharing: &mut Sharing) {
        if self.state == State::Collecting && !sharing.is_ours() {
            self.state = State::Waiting;
            self.intake.report_gap(TAKEN.to_owned());
            self.intake.count(Count::VendorLossUnknown, 1);
            // Their work goes to the other tool.
            self.with_decoder(|decoder| decoder.in_flight.take_all());
        }
        if self.state == State::Waiting
            && sharing.is_free()
            && !self.is_paused
            && let Err(why) = self.take(pti, sharing)
        {
            self.intake.report_gap(untraced(why));
        }
    }

    /// Has PTI hand over its records. Returns when the oldest launch still in flight was made.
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

    fn start(&mut self, collection: &Collection) -> Result<(), String> {
        let pti = self.start_pti().map_err(untraced)?;
        (self.collection, self.is_paused) = (collection.clone(), false);
        *lock(&self.lender.decoder) = Some(Decoder::new(&self.registries, collection));
        let mut sharing = sharing::get();
        if sharing.is_free() {
            self.take(pti, &mut sharing).map_err(untraced)?;
        } else {
            // As if it had just been taken from us.
            self.state = State::Collecting;
            self.follow_other_tool(pti, &mut sharing);
        }
        self.intake.inform(format!("PTI from {}", pti.path.display()));
        Ok(())
    }

    fn flush(&mut self, now: Nanos) -> Option<Nanos> {
        // A flush waits for PTI's thread, which cannot get going while the program's thread that
        // we have borrowed holds the loader's lock.
        let pti = PTI.get().filter(|_| os::thread::is_spawned())?;
        let mut sharing = sharing::get();
        self.follow_other_tool(pti, &mut sharing);
        if !sharing.is_ours() {
            return Some(now);
        }
        let mut oldest = self.collect(pti);
        if oldest.is_some_and(|oldest| self.is_paused || oldest + OVERDUE < now) {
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
        let mut sharing = sharing::get();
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

fn untraced(why: String) -> String {
    format!("Level Zero is not traced: {why}")
}
