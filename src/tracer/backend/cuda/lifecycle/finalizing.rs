//! When it is safe enough to finalize CUPTI, where that is wanted.
//!
//! A graph that is launched with records off, or while CUPTI is being finalized, faults on the GPU
//! afterwards. Finalizing also crashes beside a capture, and waits for running kernels. So records
//! stay on, unread, until a safe moment: no work is in flight, no capture is open, no thread is in a
//! call, the process is not exiting, and no thread but the finalizing one has ever used graphs. A
//! program that changes contexts has no safe moment, because the next attach could fall into a
//! change. Nor has one whose graphs were recorded whole, or in which another tool shares CUPTI. If
//! records go off in any other way, CUPTI is parked, and is never finalized in this process.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{LIFECYCLE, Lifecycle, Session, State, WANTS_SAFE_MOMENT};
use crate::os::log::log;
use crate::os::{self, clock};
use crate::trace::activity::{MILLISECOND, Nanos};
use crate::tracer::backend::cuda::cupti::{Cupti, Version};
use crate::tracer::backend::cuda::traffic::{self, GraphUser};
use crate::tracer::backend::cuda::{CUPTI, leak};
use crate::tracer::backend::{Collection, Detaching, HostCalls};

/// How long the worker leaves finalizing to the program's own threads. They are the better
/// choice, since a thread that is finalizing cannot start on a graph.
const HEAD_START: Nanos = 200 * MILLISECOND;
/// For threads that CUPTI was just calling back to get out of it.
const CALLBACK_GRACE: Duration = Duration::from_millis(1);

const STAYS_ATTACHED: &str = "CUPTI stays attached, since detaching it can crash a job. That slows \
    launch-bound work by about 6%; the setting finalize=on detaches it";
const CHANGES_CONTEXTS: &str = "the program makes, destroys or resets contexts";

/// Why CUPTI is not to be finalized.
#[derive(Clone, Copy)]
pub enum Ban {
    /// The user asked for it, or has been told already.
    Known,
    Because(&'static str),
}

/// Called on a program's thread that has waited for the GPU, and is about to leave CUDA.
#[inline]
pub fn offer_moment() {
    if WANTS_SAFE_MOMENT.load(Ordering::Relaxed)
        && let Some(Ok(mut lifecycle)) = LIFECYCLE.get().map(Mutex::try_lock)
    {
        let _ = lifecycle.finalize_if_safe();
    }
}

impl Lifecycle {
    /// Rules finalizing out unless CUPTI is likely to leak. This is called as a session ends, if
    /// the setting `finalize` is unset.
    pub(super) fn stay_unless_leaking(&mut self, session: &Session) {
        let version = session.cupti.version;
        // A job that is still starting has yet to make its graphs.
        if !leak::is_expected(version) && !session.saw_cuda_start {
            self.ban = Some(Ban::Known);
        }
        if matches!(self.ban, Some(Ban::Known))
            && !os::exit::has_begun()
            && !mem::replace(&mut self.has_explained_ban, true)
        {
            session.intake.warn(leak::with_later_leak_warning(STAYS_ATTACHED, version));
        }
    }

    /// Tells the user, once each, why CUPTI has been parked and that it leaks.
    pub(super) fn explain_staying(&mut self) {
        let Some(&Cupti { version, .. }) = CUPTI.get() else { return };
        if let Some(Ban::Because(why)) = self.ban
            && !mem::replace(&mut self.has_explained_ban, true)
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

    pub fn leave(&mut self, is_last_try: bool) -> Detaching {
        let State::Leaving { since, .. } = self.state else { return Detaching::Done };
        if os::thread::is_spawned() && clock::now() < since + HEAD_START && !is_last_try {
            self.update_ban();
        } else if let (Err(obstacle), true) = (self.finalize_if_safe(), is_last_try) {
            self.ban.get_or_insert(Ban::Because(obstacle));
        }
        if let (Some(ban), State::Leaving { attachment, .. }) = (self.ban, &mut self.state) {
            if !attachment.switch_records_off() {
                return Detaching::AwaitingProgram;
            }
            self.park(ban);
        }
        match (&self.state, traffic::graph_user()) {
            (State::Leaving { .. }, GraphUser::Another) if !traffic::has_been_called() => {
                Detaching::AwaitingProgram
            }
            (State::Leaving { .. }, _) => Detaching::Trying,
            _ => Detaching::Done,
        }
    }

    /// The error is what stood in the way.
    fn finalize_if_safe(&mut self) -> Result<(), &'static str> {
        self.update_ban();
        let (State::Leaving { attachment, .. }, None) = (&mut self.state, self.ban) else {
            return Ok(());
        };
        check_threads()?;
        if !attachment.is_gpu_idle() {
            return Err("the GPU was never idle");
        }
        // Asking took a while.
        check_threads()?;
        let is_silent = attachment.stop_callbacks();
        std::thread::sleep(CALLBACK_GRACE);
        // The last callbacks may have brought news, and there is no watching for another moment.
        if let Err(obstacle) = check_graphs_and_contexts() {
            self.park(Ban::Because(obstacle));
        } else if !is_silent {
            self.park(Ban::Known);
        } else if let State::Leaving { attachment, .. } = self.enter(State::Detached) {
            match attachment.finalize() {
                Ok(()) => log!(DEBUG, "finalized CUPTI"),
                Err(why) => {
                    os::warn(&format!("CUPTI stays attached: {why}"));
                    self.park(Ban::Known);
                }
            }
        }
        Ok(())
    }

    pub(super) fn update_ban(&mut self) {
        let (State::Recording(attachment) | State::Leaving { attachment, .. }) = &self.state else {
            return;
        };
        self.ban = self.ban.or(match traffic::graph_user() {
            _ if attachment.is_another_tools() => Some(Ban::Known),
            _ if traffic::has_changed_contexts() => Some(Ban::Because(CHANGES_CONTEXTS)),
            GraphUser::Several => Some(Ban::Because("several threads use graphs")),
            GraphUser::ThisThread | GraphUser::Another if self.came_second => {
                Some(Ban::Because("another tool may have had it while graphs were launched"))
            }
            _ => None,
        });
    }
}

pub fn ban_for(version: Version, collection: &Collection) -> Option<Ban> {
    if !collection.finalize.unwrap_or(version.leaks_after_graphs()) {
        Some(Ban::Known)
    } else if version < Version::CUDA_12_6 {
        Some(Ban::Because("before CUDA 12.6 it can crash when started again"))
    } else if collection.host_calls == HostCalls::Records {
        Some(Ban::Because("host_calls=records does not show when detaching is safe"))
    } else {
        None
    }
}

fn check_threads() -> Result<(), &'static str> {
    check_graphs_and_contexts()?;
    if os::exit::has_begun() {
        Err("the program is exiting")
    } else if traffic::is_anyone_inside() {
        Err("some thread was always in a CUDA call")
    } else {
        Ok(())
    }
}

fn check_graphs_and_contexts() -> Result<(), &'static str> {
    if traffic::has_changed_contexts() {
        Err(CHANGES_CONTEXTS)
    } else if traffic::is_capturing() {
        Err("a stream was being captured")
    } else if matches!(traffic::graph_user(), GraphUser::Another | GraphUser::Several) {
        Err("the thread that uses graphs did not wait for an idle GPU")
    } else {
        Ok(())
    }
}
