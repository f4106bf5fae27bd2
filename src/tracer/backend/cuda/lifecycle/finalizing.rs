//! Decides when it is safe enough to finalize CUPTI, in a process where that is wanted.
//!
//! A graph that is launched with records off, or while CUPTI is being finalized, faults on the GPU
//! afterwards. Finalizing also crashes beside a capture, and waits for running kernels. So the
//! records stay on, unread, until a safe moment, at which all of these hold:
//!
//! - No work is in flight, and no capture is open.
//! - No thread is in a CUDA call, and the process is not exiting.
//! - No thread but the finalizing one has ever used graphs.
//! - Each graph that was sampled has had the records on in its latest replay.
//!
//! A program that changes contexts has no safe moment, because the next attach could happen during
//! such a change. Nor is there one if graphs were recorded whole, or if another tool shares CUPTI.
//! If the records go off in any other way, CUPTI is parked: it stays attached, and is never
//! finalized in this process.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{CuptiSession, CuptiState, LIFECYCLE, Lifecycle, WANTS_SAFE_MOMENT};
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos};
use crate::tracer::backend::cuda::call_state::{self, GraphUser};
use crate::tracer::backend::cuda::cupti::{Cupti, Version};
use crate::tracer::backend::cuda::{CUPTI, graph_sampling, leak};
use crate::tracer::backend::{CollectionSettings, DetachProgress, HostCalls};

/// For this long, the worker leaves finalizing to the program's own threads. They are the better
/// choice, since a thread that is busy finalizing cannot launch or capture a graph at the same
/// time.
const HEAD_START: Nanos = 200 * MILLISECOND;
/// After the callbacks go off, threads that were inside one get this long to leave CUPTI.
const CALLBACK_GRACE: Duration = Duration::from_millis(1);

const STAYS_ATTACHED: &str = "CUPTI stays attached, since detaching it can crash a job. That slows \
    launch-bound work by about 6%; the setting finalize=on detaches it";
const CHANGES_CONTEXTS: &str = "the program makes, destroys or resets contexts";

/// The reason why CUPTI must not be finalized in this process.
#[derive(Clone, Copy)]
pub enum NoFinalize {
    /// The user needs no explanation, having chosen this or having been told already.
    AlreadyReported,
    /// The user is told this reason when CUPTI is parked.
    Because(&'static str),
}

/// Finalizes CUPTI on the calling thread, if that is wanted and safe. It is called on a program's
/// thread that has waited for the GPU and is about to leave CUDA, and it never waits for the
/// lifecycle's lock.
#[inline]
pub fn try_finalize_here() {
    if WANTS_SAFE_MOMENT.load(Ordering::Relaxed)
        && let Some(Ok(mut lifecycle)) = LIFECYCLE.get().map(Mutex::try_lock)
    {
        let _ = lifecycle.finalize_if_safe();
    }
}

impl Lifecycle {
    /// Rules finalizing out unless CUPTI is likely to leak. This is called as a session ends, if
    /// the setting `finalize` is unset.
    pub(super) fn stay_unless_leaking(&mut self, session: &CuptiSession) {
        let version = session.cupti.version;
        // A session that saw CUDA start may have ended before the job made its graphs.
        if !leak::is_expected(version) && !session.saw_cuda_start {
            self.no_finalize = Some(NoFinalize::AlreadyReported);
        }
        if matches!(self.no_finalize, Some(NoFinalize::AlreadyReported))
            && !os::exit::has_begun()
            && !mem::replace(&mut self.has_explained_staying, true)
        {
            session.intake.warn(leak::with_later_leak_warning(STAYS_ATTACHED, version));
        }
    }

    /// Tells the user why CUPTI has been parked, and that it leaks if it does. Each is said only
    /// once.
    pub(super) fn explain_staying(&mut self) {
        let Some(&Cupti { version, .. }) = CUPTI.get() else { return };
        if let Some(NoFinalize::Because(why)) = self.no_finalize
            && !mem::replace(&mut self.has_explained_staying, true)
        {
            let line = format!("CUPTI stays attached, which slows launches: {why}");
            os::warn(&leak::with_later_leak_warning(&line, version));
        }
        if leak::is_expected(version)
            && self.session.is_none()
            && !os::exit::has_begun()
            && !mem::replace(&mut self.has_warned_of_leak, true)
        {
            os::warn(&leak::warning(version));
        }
    }

    /// Makes one try at finalizing CUPTI after a session. It parks CUPTI instead if finalizing is
    /// ruled out, or if the last try finds no safe moment.
    pub fn try_detach(&mut self, is_last_try: bool) -> DetachProgress {
        let CuptiState::Leaving { since, .. } = self.state else { return DetachProgress::Done };
        if os::thread::is_spawned() && clock::now() < since + HEAD_START && !is_last_try {
            self.update_no_finalize();
        } else if let Err(obstacle) = self.finalize_if_safe()
            && is_last_try
        {
            self.no_finalize.get_or_insert(NoFinalize::Because(obstacle));
        }
        if let (Some(no_finalize), CuptiState::Leaving { attachment, .. }) =
            (self.no_finalize, &mut self.state)
        {
            if !attachment.switch_records_off() {
                return DetachProgress::AwaitingProgram;
            }
            self.park(no_finalize);
        }
        match (&self.state, call_state::graph_user()) {
            (CuptiState::Leaving { .. }, GraphUser::Another) if !call_state::has_been_called() => {
                DetachProgress::AwaitingProgram
            }
            (CuptiState::Leaving { .. }, _) => DetachProgress::Trying,
            _ => DetachProgress::Done,
        }
    }

    /// Finalizes CUPTI if it is wanted and this moment is safe. The error says what made the moment
    /// unsafe, and a later try may succeed.
    fn finalize_if_safe(&mut self) -> Result<(), &'static str> {
        self.update_no_finalize();
        let (CuptiState::Leaving { attachment, .. }, None) = (&mut self.state, self.no_finalize)
        else {
            return Ok(());
        };
        check_threads()?;
        if !attachment.is_gpu_idle() {
            return Err("the GPU was never idle");
        }
        // The flush in `is_gpu_idle` took a while, in which a thread may have entered CUDA.
        check_threads()?;
        let are_callbacks_off = attachment.stop_callbacks();
        std::thread::sleep(CALLBACK_GRACE);
        // Check again, since one of the last callbacks may have seen a graph or a change of
        // contexts. The callbacks are off now, so we cannot wait for another moment, and have to
        // park instead.
        if let Err(obstacle) = check_graphs_and_contexts() {
            self.park(NoFinalize::Because(obstacle));
        } else if !are_callbacks_off {
            self.park(NoFinalize::AlreadyReported);
        } else if let CuptiState::Leaving { attachment, .. } = self.enter(CuptiState::Detached) {
            match attachment.finalize() {
                Ok(()) => log!(DEBUG, "finalized CUPTI"),
                Err(why) => {
                    os::warn(&format!("CUPTI stays attached: {why}"));
                    self.park(NoFinalize::AlreadyReported);
                }
            }
        }
        Ok(())
    }

    /// Rules finalizing out for good if the program, or another tool, has done something that
    /// leaves no safe moment.
    pub(super) fn update_no_finalize(&mut self) {
        let (CuptiState::Recording(attachment) | CuptiState::Leaving { attachment, .. }) =
            &self.state
        else {
            return;
        };
        self.no_finalize = self.no_finalize.or(match call_state::graph_user() {
            _ if attachment.is_displaced() => Some(NoFinalize::AlreadyReported),
            _ if call_state::has_changed_contexts() => Some(NoFinalize::Because(CHANGES_CONTEXTS)),
            GraphUser::Several => Some(NoFinalize::Because("several threads use graphs")),
            GraphUser::ThisThread | GraphUser::Another if self.another_tool_came_first => {
                Some(NoFinalize::Because("another tool may have had it while graphs were launched"))
            }
            _ => None,
        });
    }
}

/// Returns the reason, if there is one, why the settings or CUPTI's version rule finalizing out.
pub fn no_finalize_for(version: Version, collection: &CollectionSettings) -> Option<NoFinalize> {
    if !collection.finalize.unwrap_or(version.leaks_after_graphs()) {
        Some(NoFinalize::AlreadyReported)
    } else if version < Version::CUDA_12_6 {
        Some(NoFinalize::Because("before CUDA 12.6 it can crash when started again"))
    } else if collection.host_calls == HostCalls::Records {
        Some(NoFinalize::Because("host_calls=records does not show when detaching is safe"))
    } else {
        None
    }
}

/// Fails, with the reason, if what the program's threads are doing makes this moment unsafe.
fn check_threads() -> Result<(), &'static str> {
    check_graphs_and_contexts()?;
    if os::exit::has_begun() {
        Err("the program is exiting")
    } else if call_state::is_any_thread_in_cuda() {
        Err("some thread was always in a CUDA call")
    } else {
        Ok(())
    }
}

fn check_graphs_and_contexts() -> Result<(), &'static str> {
    if call_state::has_changed_contexts() {
        Err(CHANGES_CONTEXTS)
    } else if call_state::is_capturing() {
        Err("a stream was being captured")
    } else if graph_sampling::get().is_some_and(|sampling| sampling.would_fault_after_detach()) {
        Err("a graph was not replayed again after graphs=sampled, and would fault without it")
    } else if matches!(call_state::graph_user(), GraphUser::Another | GraphUser::Several) {
        Err("the thread that uses graphs did not wait for an idle GPU")
    } else {
        Ok(())
    }
}
