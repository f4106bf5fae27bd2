//! Decides when CUPTI is attached to the program, and when it is finalized.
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
//! Other threads cannot be held back while CUPTI is finalized, since a thread that waits in a
//! callback crashes on its return. So a program could always use its first graph, or change
//! contexts, during a finalize, and either would harm it. By default, CUPTI is therefore finalized
//! only where it is likely to [leak](super::leak) without end. [`finalizing`] has the rule for
//! choosing the moment.

mod finalizing;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use self::finalizing::try_finalize_here;
use self::finalizing::{NoFinalize, no_finalize_for};
use super::attachment::Attachment;
use super::client::Client;
use super::cupti::{self, Cupti};
use super::decode::Flush;
use super::graphs::{self, GraphHistory};
use super::leak::Leak;
use super::{call_state, graph_sampling, held_records, kineto, other_tools, readiness};
use crate::os::log::log;
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::{CorrelationId, Count, Nanos};
use crate::tracer::backend::{CollectionSettings, Graphs, HostCalls};
use crate::tracer::intake::Intake;

/// Another tool waits at most this long for the worker to be done with CUPTI.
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
const LEAK_IS_HALFWAY: &str = "CUPTI's leak has reached half of max_leak, and CUPTI can be detached \
    only after each graph has had one more replay recorded in full";

static LIFECYCLE: PerProcess<Mutex<Lifecycle>> = PerProcess::empty();
/// This is set in the state `Leaving`. At all other times it saves the program's threads from
/// trying the lock.
static WANTS_SAFE_MOMENT: AtomicBool = AtomicBool::new(false);

/// The state of CUPTI in this process, and what earlier sessions have ruled out for later ones.
#[derive(Default)]
pub struct Lifecycle {
    state: CuptiState,
    /// The reason why CUPTI must not be finalized. Once it is set, it is never cleared.
    no_finalize: Option<NoFinalize>,
    graphs: GraphHistory,
    /// Whether another tool had CUPTI before us. Graphs may then have been launched with its
    /// records off.
    another_tool_came_first: bool,
    has_explained_staying: bool,
    has_warned_of_leak: bool,
    leak: Leak,
    /// The session that is under way. It is `None` from the moment that the session begins to end.
    session: Option<CuptiSession>,
}

/// What is needed to attach again for the current session, after giving way to another tool.
struct CuptiSession {
    cupti: &'static Cupti,
    intake: &'static Intake,
    collection: CollectionSettings,
    /// Whether the session began before the program started CUDA.
    saw_cuda_start: bool,
    has_explained_kineto: bool,
}

/// The states in the diagram at the top of this file.
#[derive(Default)]
enum CuptiState {
    /// We have not attached CUPTI yet, or we have finalized it.
    #[default]
    Detached,
    Recording(Attachment),
    /// The session has ended, and we are waiting for a moment to finalize CUPTI or to switch it
    /// off.
    Leaving {
        attachment: Attachment,
        since: Nanos,
    },
    /// A session is under way, but the program's own profiler has CUPTI.
    GivingWay,
    /// CUPTI stays attached, with our records and callbacks off.
    Parked,
}

/// Locks the process's lifecycle, and waits if necessary. The program's callbacks only try the
/// lock.
pub fn get() -> MutexGuard<'static, Lifecycle> {
    lock(LIFECYCLE.get_or_init(Mutex::default))
}

/// Takes back the buffers that untaken branches hold. It is called on a program's thread that has
/// waited for its graph. If the worker is busy with CUPTI, the thread skips the flush until its
/// next wait.
pub fn flush_untaken_branches() {
    if let Some(Ok(mut lifecycle)) = LIFECYCLE.get().map(Mutex::try_lock)
        && let CuptiState::Recording(attachment) = &mut lifecycle.state
    {
        attachment.flush_untaken_branches();
    }
}

/// Frees CUPTI for another tool. It is called on the program's thread on which that tool is about
/// to take CUPTI.
pub fn give_way(other_can_share: bool) {
    let Some(lifecycle) = LIFECYCLE.get() else { return };
    // The wait has a limit, since this thread may hold the loader's lock, which the worker needs.
    os::poll_until(GIVE_WAY_WAIT, || {
        lifecycle.try_lock().map(|mut lifecycle| lifecycle.give_way(other_can_share)).is_ok()
    });
}

impl Lifecycle {
    /// Starts a session, unless that would harm the job or another tool. The error is a message for
    /// the user.
    pub fn start(
        &mut self,
        cupti: &'static Cupti,
        intake: &'static Intake,
        collection: &CollectionSettings,
    ) -> Result<(), String> {
        let refuse = |why| {
            intake.count(Count::Refusals, 1);
            format!("CUDA is not traced in this session: {why}")
        };
        self.leak.check(cupti.version, collection.max_leak).map_err(refuse)?;
        if matches!(self.state, CuptiState::Detached) {
            let ready = readiness::await_idle_gpus(collection.attach_wait).map_err(refuse)?;
            self.another_tool_came_first |=
                ready.was_attached_before && self.graphs == GraphHistory::Untouched;
        }
        if !collection.keeps_cupti {
            other_tools::intercept_cupti(cupti);
        }
        let mut session = CuptiSession {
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

    /// Starts recording with the session's settings. If an idle Kineto has kept CUPTI's callbacks,
    /// it records without callbacks instead.
    fn record(&mut self, session: &mut CuptiSession) -> Result<(), cupti::CuptiError> {
        let CuptiSession { cupti, intake, ref collection, .. } = *session;
        match self.record_with(cupti, intake, collection) {
            Err(error) if error.is_other_subscriber() && kineto::is_idle() => {
                // Without callbacks, no moment is known at which the records of transfers could
                // safely go off again.
                let without_callbacks = CollectionSettings {
                    host_calls: HostCalls::Records,
                    omits_transfers: true,
                    ..collection.clone()
                };
                self.record_with(cupti, intake, &without_callbacks)?;
                // A session that resumes after each of many profiles gives this warning only once.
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
        collection: &CollectionSettings,
    ) -> Result<(), cupti::CuptiError> {
        if !matches!(self.state, CuptiState::Detached)
            || collection.host_calls == HostCalls::Records
        {
            self.leak.note_time_without_callbacks();
        }
        let version = cupti.version;
        let whole_graphs = self.graphs.asks_for_whole(collection.graphs, version);
        self.no_finalize = self.no_finalize.or(no_finalize_for(version, collection));
        log!(DEBUG, "attaching CUPTI {version}", may_finalize = self.no_finalize.is_none());
        let (attachment, enabled) = self.attach(cupti, intake, collection, whole_graphs);
        let warning = self.graphs.note(collection.graphs, attachment.has_whole_graphs());
        if self.graphs == GraphHistory::HadWhole {
            self.no_finalize.get_or_insert(NoFinalize::Because(graphs::FAULT_AFTER_DETACH));
        }
        if let (Some(warning), Ok(())) = (warning, &enabled) {
            intake.warn(warning.to_owned());
        }
        if enabled.is_ok() {
            if collection.graphs == Graphs::Sampled && !attachment.has_whole_graphs() {
                attachment.sample_graphs(self.graphs == GraphHistory::HadWhole);
            }
            self.enter(CuptiState::Recording(attachment));
        } else {
            attachment.release();
            self.no_finalize = Some(NoFinalize::AlreadyReported);
        }
        enabled
    }

    /// Attaches to CUPTI and switches it on. It reuses the previous session's attachment if there
    /// is one. Otherwise it tries to share CUPTI, and failing that becomes its sole client.
    fn attach(
        &mut self,
        cupti: &'static Cupti,
        intake: &'static Intake,
        collection: &CollectionSettings,
        whole_graphs: bool,
    ) -> (Attachment, Result<(), cupti::CuptiError>) {
        let watch_all_calls = self.no_finalize.is_none();
        let enable = |mut attachment: Attachment| {
            let enabled = attachment.enable(collection, watch_all_calls, whole_graphs);
            (attachment, enabled)
        };
        // `host_calls=records` exists for when we cannot subscribe, so it needs a sole client's
        // functions.
        let needs_sole = collection.host_calls == HostCalls::Records;
        if let CuptiState::Recording(earlier) | CuptiState::Leaving { attachment: earlier, .. } =
            self.enter(CuptiState::Parked)
        {
            if !(needs_sole && earlier.is_shared()) {
                return enable(earlier);
            }
            earlier.release();
        }
        if !needs_sole && let Some(client) = Client::shared(cupti) {
            match enable(Attachment::new(cupti, intake, client)) {
                // After a sole client has used it, CUPTI 13.3 accepts a shared subscription, and
                // refuses only the calls that follow.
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
        if matches!(self.state, CuptiState::GivingWay) && other_tools::has_finished(now) {
            self.resume();
        }
        let CuptiState::Recording(attachment) = &mut self.state else { return now };
        let delivered = attachment.flush(now);
        if let Some(CuptiSession { cupti, intake, collection, .. }) = &self.session {
            self.leak.add(cupti.version, attachment.take_kernels());
            if let Some(sampling) = graph_sampling::get()
                && self.no_finalize.is_none()
                && self.leak.is_halfway(collection.max_leak)
            {
                sampling.give_up(LEAK_IS_HALFWAY);
            }
            if let Err(why) = self.leak.check(cupti.version, collection.max_leak) {
                intake.end_recordings(&why);
            }
        }
        delivered
    }

    /// A shared client's records have layouts that come only with their buffers, so it gets none.
    pub fn finished_but_undelivered(&self) -> Vec<CorrelationId> {
        match (&self.state, &self.session) {
            (CuptiState::Recording(attachment), Some(session)) if !attachment.is_shared() => {
                held_records::finished_launches(session.cupti)
            }
            _ => Vec::new(),
        }
    }

    /// Frees CUPTI for a tool of the program's own, unless both can record at once.
    fn give_way(&mut self, other_can_share: bool) {
        let (CuptiState::Recording(attachment) | CuptiState::Leaving { attachment, .. }) =
            &mut self.state
        else {
            return;
        };
        let keeps_cupti =
            self.session.as_ref().is_some_and(|session| session.collection.keeps_cupti);
        if keeps_cupti || other_can_share && attachment.is_shared() {
            return;
        }
        attachment.pause();
        os::poll_until(TRANSFER_WAIT, || attachment.switch_records_off());
        attachment.take_remaining_records(Flush::ForcedMidway);
        self.park(NoFinalize::AlreadyReported);
        if let Some(session) = &self.session {
            session.intake.report_gap(GAVE_WAY.to_owned());
            self.enter(CuptiState::GivingWay);
        }
    }

    /// Attaches again for the current session, after the program's own profiler has finished.
    fn resume(&mut self) {
        let Some(mut session) = self.session.take() else { return };
        log!(DEBUG, "the program's own profiler is done");
        if let Err(error) = self.record(&mut session) {
            session.intake.report_gap(format!("CUDA is not traced from here on: {error}"));
        }
        self.session = Some(session);
    }

    pub fn pause(&mut self) {
        if let Some(session) = self.session.take()
            && session.collection.finalize.is_none()
        {
            self.stay_unless_leaking(&session);
        }
        self.update_no_finalize();
        if let CuptiState::Recording(attachment) = &mut self.state {
            attachment.pause();
            // A replay with the records off overwrites the times of the graph's previous one, so
            // they stay on until those times have been delivered.
            if self.no_finalize.is_some() && !attachment.has_seen_graphs() {
                attachment.switch_records_off();
            }
        }
    }

    pub fn stop(&mut self) {
        let CuptiState::Recording(mut attachment) = self.enter(CuptiState::Parked) else { return };
        let has_delivered_all = attachment.has_delivered_all();
        if self.no_finalize.is_some() || !has_delivered_all {
            // This also takes the records of running work, so we would never learn when that work
            // ends. No later moment can then be known to be safe.
            let has_later_work = has_delivered_all && attachment.has_seen_graphs();
            attachment.take_remaining_records(if has_later_work {
                Flush::ForcedAfterEnd
            } else {
                Flush::ForcedAtEnd
            });
            let running =
                NoFinalize::Because("a kernel was still running when the recording ended");
            self.no_finalize.get_or_insert(if attachment.was_displaced() {
                NoFinalize::AlreadyReported
            } else {
                running
            });
        }
        attachment.stop_decoding();
        call_state::reset_has_been_called();
        self.enter(CuptiState::Leaving { attachment, since: clock::now() });
    }

    pub fn park_for_exit(&mut self) {
        self.no_finalize = Some(NoFinalize::AlreadyReported);
        self.park(NoFinalize::AlreadyReported);
    }

    /// Switches our records and callbacks off, and leaves CUPTI attached for good.
    fn park(&mut self, no_finalize: NoFinalize) {
        if let CuptiState::Recording(attachment) | CuptiState::Leaving { attachment, .. } =
            self.enter(CuptiState::Parked)
        {
            log!(DEBUG, "switching CUPTI off, without finalizing it");
            other_tools::keep_cupti_attached();
            attachment.release();
        }
        self.no_finalize.get_or_insert(no_finalize);
        self.explain_staying();
    }

    /// Changes to `state`, and returns the previous one.
    fn enter(&mut self, state: CuptiState) -> CuptiState {
        WANTS_SAFE_MOMENT.store(matches!(state, CuptiState::Leaving { .. }), Ordering::Relaxed);
        std::mem::replace(&mut self.state, state)
    }
}
