//! When CUPTI is attached to the program, and when it is finalized.
//!
//! ```text
//!             start               stop               if wanted, at a safe moment
//! Detached ----------> Recording ------> Leaving -----------------------------------> Detached
//!                       ^  ^  |            |  |
//!                       |  +--|-- start ---+  +--> otherwise all goes off ----------> Parked
//!                       |     v                                                         |
//!                       +- GivingWay, while the program's own profiler has CUPTI        |
//!                       +------------------------------ start --------------------------+
//! ```
//!
//! Other threads cannot be held back while CUPTI is finalized, since one that waits in a callback
//! crashes on its return. So a first graph or a change of contexts could always fall into a
//! finalize, and each would harm the program. By default CUPTI is therefore finalized only where it
//! is likely to [leak](super::leak) without end. [`finalizing`] has the rule for the moment.

mod finalizing;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use self::finalizing::offer_moment;
use self::finalizing::{Ban, ban_for};
use super::attachment::Attachment;
use super::client::Client;
use super::cupti::{self, Cupti};
use super::decode::Flush;
use super::graphs::{self, History};
use super::leak::Leak;
use super::{kineto, other_tools, readiness, traffic};
use crate::os::log::log;
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Count, Nanos};
use crate::tracer::backend::{Collection, HostCalls};
use crate::tracer::intake::Intake;

/// How long another tool waits for the worker to be done with CUPTI.
const GIVE_WAY_WAIT: Duration = Duration::from_secs(3);
/// Another tool waits this long for the program's copies and fills to return. After that, it gets
/// CUPTI with our records still on.
const TRANSFER_WAIT: Duration = Duration::from_secs(1);

const HELD_BY_OTHER: &str = "another tool (such as torch.profiler or Nsight Systems) is using \
    CUPTI. The next session tries again";
const HELD_BY_KINETO: &str = "there are no copies, fills, Python stacks or operators: \
    torch.profiler keeps CUPTI's callbacks after it has run. Start the program with \
    TEARDOWN_CUPTI=1 to have it let them go";
const GAVE_WAY: &str = "the program's own profiler has taken CUPTI, so GPU work is missing until \
    that is done. The setting give_way=off keeps CUPTI instead";

static LIFECYCLE: PerProcess<Mutex<Lifecycle>> = PerProcess::empty();
/// Spares the program's threads the lock, except while a safe moment is wanted.
static WANTS_SAFE_MOMENT: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct Lifecycle {
    state: State,
    /// Once set, for good.
    ban: Option<Ban>,
    graphs: History,
    /// Another tool had CUPTI first, and may have launched graphs with its records off.
    came_second: bool,
    has_explained_ban: bool,
    has_warned_of_leak: bool,
    leak: Leak,
    /// None from the moment that the session is ending.
    session: Option<Session>,
}

/// The session that is under way.
struct Session {
    cupti: &'static Cupti,
    intake: &'static Intake,
    collection: Collection,
    saw_cuda_start: bool,
    has_explained_kineto: bool,
}

#[derive(Default)]
enum State {
    #[default]
    Detached,
    Recording(Attachment),
    Leaving {
        attachment: Attachment,
        since: Nanos,
    },
    GivingWay,
    Parked,
}

pub fn get() -> MutexGuard<'static, Lifecycle> {
    lock(LIFECYCLE.get_or_init(Mutex::default))
}

/// Called on a program's thread that has waited for its graph. If the worker is busy with CUPTI,
/// the thread leaves it for the next time.
pub fn flush_untaken_branches() {
    if let Some(Ok(mut lifecycle)) = LIFECYCLE.get().map(Mutex::try_lock)
        && let State::Recording(attachment) = &mut lifecycle.state
    {
        attachment.flush_untaken_branches();
    }
}

/// Called on a program's thread that is about to take CUPTI.
pub fn give_way(other_can_share: bool) {
    let Some(lifecycle) = LIFECYCLE.get() else { return };
    // The wait has a limit, since this thread may hold the loader's lock, which the worker needs.
    os::within(GIVE_WAY_WAIT, || {
        lifecycle.try_lock().map(|mut it| it.give_way(other_can_share)).is_ok()
    });
}

impl Lifecycle {
    pub fn start(
        &mut self,
        cupti: &'static Cupti,
        intake: &'static Intake,
        collection: &Collection,
    ) -> Result<(), String> {
        let refuse = |why| {
            intake.count(Count::Refusals, 1);
            format!("CUDA is not traced in this session: {why}")
        };
        self.leak.check(cupti.version, collection.max_leak).map_err(refuse)?;
        if matches!(self.state, State::Detached) {
            let ready = readiness::await_idle_gpus(collection.attach_wait).map_err(refuse)?;
            self.came_second |= ready.was_attached_before && self.graphs == History::Untouched;
        }
        if !collection.keeps_cupti {
            other_tools::watch(cupti);
        }
        let mut session = Session {
            cupti,
            intake,
            collection: collection.clone(),
            saw_cuda_start: !graphs::has_cuda_started(),
            has_explained_kineto: false,
        };
        match self.record(&mut session) {
            Ok(()) => self.session = Some(session),
            Err(error) if error.is_other_subscriber() => {
                return Err(refuse(HELD_BY_OTHER.to_owned()));
            }
            Err(error) => return Err(format!("CUDA is not traced: {error}")),
        }
        Ok(())
    }

    /// Records with the session's settings, or else without the callbacks that Kineto has kept.
    fn record(&mut self, session: &mut Session) -> Result<(), cupti::Error> {
        let Session { cupti, intake, ref collection, .. } = *session;
        match self.record_with(cupti, intake, collection) {
            Err(error) if error.is_other_subscriber() && kineto::is_idle() => {
                // Without callbacks, no moment is known at which the records of transfers could
                // safely go off again.
                let without_callbacks = Collection {
                    host_calls: HostCalls::Records,
                    omits_transfers: true,
                    ..collection.clone()
                };
                self.record_with(cupti, intake, &without_callbacks)?;
                // A session that goes on after each of many profiles says this once.
                if !std::mem::replace(&mut session.has_explained_kineto, true) {
                    intake.report_gap(HELD_BY_KINETO.to_owned());
                }
                Ok(())
            }
            result => result,
        }
    }

    fn record_with(
        &mut self,
        cupti: &'static Cupti,
        intake: &'static Intake,
        collection: &Collection,
    ) -> Result<(), cupti::Error> {
        if !matches!(self.state, State::Detached) || collection.host_calls == HostCalls::Records {
            self.leak.note_unwatched_time();
        }
        let version = cupti.version;
        let whole_graphs = self.graphs.asks_for_whole(collection.graphs, version);
        self.ban = self.ban.or(ban_for(version, collection));
        log!(DEBUG, "attaching CUPTI {version}", may_finalize = self.ban.is_none());
        let (attachment, enabled) = self.attach(cupti, intake, collection, whole_graphs);
        let remark = self.graphs.note(collection.graphs, attachment.has_whole_graphs());
        if self.graphs == History::HadWhole {
            self.ban.get_or_insert(Ban::Because(graphs::FAULT_AFTER_DETACH));
        }
        if let (Some(remark), Ok(())) = (remark, &enabled) {
            intake.warn(remark.to_owned());
        }
        if enabled.is_ok() {
            self.enter(State::Recording(attachment));
        } else {
            attachment.release();
        }
        enabled.inspect_err(|_| self.ban = Some(Ban::Known))
    }

    /// Goes on with the last session's attachment, else shares CUPTI, else takes it alone.
    fn attach(
        &mut self,
        cupti: &'static Cupti,
        intake: &'static Intake,
        collection: &Collection,
        whole_graphs: bool,
    ) -> (Attachment, Result<(), cupti::Error>) {
        let watch = self.ban.is_none();
        let enable = |mut attachment: Attachment| {
            let enabled = attachment.enable(collection, watch, whole_graphs);
            (attachment, enabled)
        };
        // Those records are for when there is no subscribing.
        let needs_sole = collection.host_calls == HostCalls::Records;
        if let State::Recording(earlier) | State::Leaving { attachment: earlier, .. } =
            self.enter(State::Parked)
        {
            if !(needs_sole && earlier.is_shared()) {
                return enable(earlier);
            }
            earlier.release();
        }
        if let Some(client) = (!needs_sole).then(|| Client::shared(cupti)).flatten() {
            match enable(Attachment::new(cupti, intake, client)) {
                // CUPTI 13.3 lets us subscribe after a sole client, and only then refuses.
                (attachment, Err(error)) => {
                    log!(DEBUG, "CUPTI is not shared: {error}");
                    attachment.release();
                }
                shared => return shared,
            }
        }
        enable(Attachment::new(cupti, intake, Client::sole(cupti)))
    }

    pub fn flush(&mut self, now: Nanos) -> Nanos {
        if matches!(self.state, State::GivingWay) && other_tools::has_finished(now) {
            self.resume();
        }
        let State::Recording(attachment) = &mut self.state else { return now };
        let delivered = attachment.flush(now);
        if let Some(Session { cupti, intake, collection, .. }) = &self.session {
            self.leak.add(cupti.version, attachment.take_kernels());
            if let Err(why) = self.leak.check(cupti.version, collection.max_leak) {
                intake.end_recordings(&why);
            }
        }
        delivered
    }

    /// Frees CUPTI for a tool of the program's own, unless both can record at once.
    fn give_way(&mut self, other_can_share: bool) {
        let (State::Recording(attachment) | State::Leaving { attachment, .. }) = &mut self.state
        else {
            return;
        };
        let keeps_cupti = self.session.as_ref().is_some_and(|it| it.collection.keeps_cupti);
        if keeps_cupti || other_can_share && attachment.is_shared() {
            return;
        }
        attachment.pause();
        os::within(TRANSFER_WAIT, || attachment.switch_records_off());
        attachment.take_the_rest(Flush::ForcedMidway);
        self.park(Ban::Known);
        if let Some(session) = &self.session {
            session.intake.report_gap(GAVE_WAY.to_owned());
            self.enter(State::GivingWay);
        }
    }

    fn resume(&mut self) {
        let Some(mut session) = self.session.take() else { return };
        log!(DEBUG, "the program's own profiler is done");
        if let Err(error) = self.record(&mut session) {
            session.intake.report_gap(format!("CUDA is not traced from here on: {error}"));
        }
        self.session = Some(session);
    }

    pub fn pause(&mut self) {
        if let Some(session) = self.session.take().filter(|it| it.collection.finalize.is_none()) {
            self.stay_unless_leaking(&session);
        }
        self.update_ban();
        if let State::Recording(attachment) = &mut self.state {
            attachment.pause();
            if self.ban.is_some() {
                attachment.switch_records_off();
            }
        }
    }

    pub fn stop(&mut self) {
        let State::Recording(mut attachment) = self.enter(State::Parked) else { return };
        if self.ban.is_some() || !attachment.has_delivered_all() {
            // This takes the records of running work too, so that we never hear of its end.
            attachment.take_the_rest(Flush::ForcedAtEnd);
            let running = Ban::Because("a kernel was still running when the recording ended");
            self.ban.get_or_insert(if attachment.is_displaced() { Ban::Known } else { running });
        }
        attachment.stop_decoding();
        traffic::forget_calls();
        self.enter(State::Leaving { attachment, since: clock::now() });
    }

    pub fn park_for_exit(&mut self) {
        self.ban = Some(Ban::Known);
        self.park(Ban::Known);
    }

    fn park(&mut self, ban: Ban) {
        if let State::Recording(attachment) | State::Leaving { attachment, .. } =
            self.enter(State::Parked)
        {
            log!(DEBUG, "switching CUPTI off, without finalizing it");
            other_tools::keep_cupti_attached();
            attachment.release();
        }
        self.ban.get_or_insert(ban);
        self.explain_staying();
    }

    /// Returns the state that was left.
    fn enter(&mut self, state: State) -> State {
        WANTS_SAFE_MOMENT.store(matches!(state, State::Leaving { .. }), Ordering::Relaxed);
        std::mem::replace(&mut self.state, state)
    }
}
