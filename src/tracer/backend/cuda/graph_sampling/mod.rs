//! Implements `graphs=sampled`, which records a few replays of each graph node by node, and the
//! others as one slice each.
//!
//! CUPTI's own records of whole graphs cannot serve: they have to be on before a graph is made, and
//! CUPTI 13.5 cannot go back from them. So the launching thread does this for an unsampled replay:
//!
//! ```text
//! start marker -> kernel records off -> the graph's launch -> kernel records on -> end marker
//! ```
//!
//! [`schedule`] chooses the samples and their decoys. [`markers`] are fills that CUPTI times for us,
//! and [`replays`] makes a slice of each pair. [`kernel_records`] keeps other threads' work from being
//! lost. If any step cannot be taken safely, the replay is recorded node by node.
#![allow(unsafe_code)]

mod kernel_records;
mod markers;
mod replays;
mod schedule;

use std::cell::Cell;
use std::env;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

use self::kernel_records::KernelRecords;
pub use self::markers::{MARKER_BYTES, Marker};
use self::markers::{MarkerMemory, MarkerTarget};
pub use self::replays::UnsampledReplays;
pub use self::schedule::GraphSizes;
use self::schedule::{GraphLaunch, Replay, Schedule};
use super::call_state::CallId;
use super::callbacks::CallData;
use super::client::KindSwitch;
use super::cupti::{Cupti, Handle, Version};
use super::dependency::stream_meant_by;
use super::driver::Driver;
use super::{guarded_calls, other_tools};
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Count, Role};
use crate::tracer::backend::registry::ApiFunction;
use crate::tracer::backend::{CollectionSettings, HostCalls};
use crate::tracer::intake;

/// The user is told of other threads' launches once they have spoiled this many replays.
const CROWDED_REPLAYS_TO_EXPLAIN: u32 = 100;

const CROWDED: &str = "other threads often launch work or copy memory at the same time";
const LONG_LAUNCH: &str = "another thread had to wait too long for the launch of a graph";
const HAS_CONDITIONS: &str = "the program makes graphs with conditional nodes, and the kernels in \
    those cannot be scaled up from a sample";
const WOULD_LEAK: &str = "this CUPTI leaks once a graph is made, and sampling could keep it from \
    being detached. Install 13.4 or later, or set graphs=sampled yourself to take that risk";
const CANNOT_SWITCH: &str = "CUPTI did not switch its kernel records";

/// This is empty unless some session has asked for sampling.
static SAMPLING: PerProcess<Sampling> = PerProcess::empty();
/// Whether the program has made a conditional node, in any session.
static HAS_CONDITIONAL_NODES: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The launch of a graph that the thread is in.
    static OPEN: Cell<Option<OpenLaunch>> = const { Cell::new(None) };
}

/// The state of sampling in this process. No thread calls CUDA while it holds one of these locks,
/// since such a call can wait for the GPU.
#[derive(Default)]
pub struct Sampling {
    is_on: AtomicBool,
    schedule: Mutex<Schedule>,
    kernel_records: KernelRecords,
    marker_memory: MarkerMemory,
    replays: Mutex<UnsampledReplays>,
    crowded_replays: AtomicU32,
    /// The latest reason why a replay that was not due as a sample was recorded node by node.
    obstacle: Mutex<Option<&'static str>>,
}

/// A launch of a graph that has not returned yet.
#[derive(Clone, Copy)]
struct OpenLaunch {
    call: CallId,
    launch: GraphLaunch,
    stream: Handle,
    replay: Replay,
    /// Where the end marker goes. It is `None` for a sample.
    target: Option<MarkerTarget>,
}

#[inline]
pub fn get() -> Option<&'static Sampling> {
    SAMPLING.get()
}

/// Rules sampling out, since the program is making a conditional node. CUPTI does not say which
/// launch the kernels inside one belong to, so they could not be scaled up from a sample.
///
/// The sign is the call that makes the node's condition, because CUPTI 13.0's callbacks on nodes do
/// not show that one is conditional.
pub fn on_conditional_node() {
    HAS_CONDITIONAL_NODES.store(true, SeqCst);
}

/// Starts sampling for a session, or notes why it has to record nodes.
pub fn start(cupti: &Cupti, switch: KindSwitch, collection: &CollectionSettings, had_whole: bool) {
    let sampling = SAMPLING.get_or_init(Sampling::default);
    lock(&sampling.schedule).begin_session();
    *lock(&sampling.replays) = UnsampledReplays::default();
    sampling.crowded_replays.store(0, SeqCst);
    // Only finalizing ends a leak, and a sampled graph that is never replayed again rules that out.
    // The job can start the leak at any later time, so the user has to ask for this risk.
    let risks_leak = cupti.version.leaks_after_graphs() && collection.finalize != Some(false);
    let obstacle = if cupti.version < Version::CUDA_13_0_UPDATE_1 {
        Some("before CUDA 13.0 Update 1, CUPTI can deadlock as its records go off")
    } else if collection.host_calls == HostCalls::Records {
        Some("sampling needs CUPTI's callbacks, which this recording does not have")
    } else if collection.keeps_cupti {
        Some("with give_way=off, another tool could detach CUPTI when that is not safe")
    } else if had_whole {
        Some("an earlier recording had graphs whole")
    } else if env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value != "0") {
        Some("CUDA_LAUNCH_BLOCKING hides when a replay begins")
    } else if risks_leak && collection.samples_by_default {
        Some(WOULD_LEAK)
    } else {
        None
    };
    *lock(&sampling.obstacle) = obstacle;
    if obstacle.is_none() {
        sampling.kernel_records.allow_switching(switch, cupti.version);
        sampling.is_on.store(true, SeqCst);
    }
}

impl Sampling {
    /// Ends sampling, and leaves the kernel records on. It has to precede any other switching of them.
    pub fn stop(&self) {
        self.is_on.store(false, SeqCst);
        self.kernel_records.forbid_switching();
    }

    /// Has the rest of the session recorded node by node, for the reason `why`.
    pub fn give_up(&self, why: &'static str) {
        if self.is_on.swap(false, SeqCst) {
            self.note_obstacle(why);
        }
    }

    pub fn obstacle(&self) -> Option<&'static str> {
        *lock(&self.obstacle)
    }

    pub fn replays(&self) -> MutexGuard<'_, UnsampledReplays> {
        lock(&self.replays)
    }

    pub fn is_marker_memory(&self, address: u64) -> bool {
        self.marker_memory.contains(address)
    }

    pub fn note_sizes(&self, sizes: GraphSizes) {
        lock(&self.schedule).note_sizes(sizes);
    }

    pub fn forget_graph(&self, graph: u32) {
        lock(&self.schedule).forget(graph);
    }

    /// Returns whether some graph's latest replay had the kernel records off. Such a graph faults
    /// on the GPU once CUPTI is finalized. One more replay with the records on makes it safe again,
    /// as measured with CUPTI 13.0 and 13.5. On 13.0, `cuGraphUpload` does not, whether it is called
    /// before or after finalizing.
    pub fn would_fault_after_detach(&self) -> bool {
        lock(&self.schedule).has_unrecorded_latest_replay()
    }

    /// Handles the entry of a call that launches work. The thread has already told [`guarded_calls`].
    ///
    /// # Safety
    /// CUPTI passed `data` to the running callback, for the entry of `call` of `function`.
    pub unsafe fn on_entry(
        &self,
        cupti: &Cupti,
        function: &ApiFunction,
        call: CallId,
        data: &CallData,
    ) {
        // The driver's call inside the runtime's is the same launch.
        if OPEN.get().is_some_and(|open| open.call.correlation == call.correlation) {
            return;
        }
        if !self.kernel_records.await_on() {
            self.give_up(LONG_LAUNCH);
            self.switch_records_on();
        }
        if function.call.role != Role::LaunchGraph || data.parameters.is_null() {
            return;
        }
        // SAFETY: the parameters of every function that launches a graph are the graph and the stream.
        let [executable, stream] = unsafe { data.parameters.cast::<[Handle; 2]>().read() };
        let stream = stream_meant_by(function, stream);
        // SAFETY: the program is about to pass this handle to CUDA itself.
        let Some(graph) = (unsafe { cupti.executable_graph_id(executable) }) else { return };
        let launch = GraphLaunch { graph, correlation: call.correlation, time: clock::now() };
        if HAS_CONDITIONAL_NODES.load(SeqCst) {
            self.give_up(HAS_CONDITIONS);
        }
        let is_on = self.is_on.load(SeqCst);
        let planned = if is_on { lock(&self.schedule).plan(launch) } else { Replay::Sample };
        // SAFETY: the same holds for the stream.
        let target = os::thread::as_ours(|| unsafe { self.begin(launch, planned, stream) });
        let replay = if target.is_some() { planned } else { Replay::Sample };
        OPEN.set(Some(OpenLaunch { call, launch, stream, replay, target }));
    }

    /// Handles the exit of a call that launches work, and that is returning `status`.
    pub fn on_exit(&self, call: CallId, status: u32) {
        let Some(open) = OPEN.get().filter(|open| open.call == call) else { return };
        OPEN.set(None);
        os::thread::as_ours(|| {
            if let Some(target) = open.target {
                self.end(call, target, status);
            }
            let has_run = |driver: &Driver| {
                // SAFETY: the stream is live if the call has just succeeded with it.
                status == 0 && unsafe { driver.is_capturing(open.stream) } == Some(false)
            };
            if open.replay != Replay::Unrecorded && Driver::known().is_some_and(has_run) {
                lock(&self.schedule).note(open.launch, open.replay);
            }
        });
    }

    /// Puts the start marker in `stream`, and switches the records off, as far as `replay` needs
    /// that. Returns `None` if the replay is a sample, or has to become one.
    ///
    /// # Safety
    /// `stream` is live.
    unsafe fn begin(
        &self,
        launch: GraphLaunch,
        replay: Replay,
        stream: Handle,
    ) -> Option<MarkerTarget> {
        if replay == Replay::Sample {
            return None;
        }
        // SAFETY: the stream is live.
        let target = unsafe { self.marker_memory.target_in(stream) };
        let target = target.inspect_err(|why| self.note_obstacle(why)).ok()??;
        if !guarded_calls::is_alone() {
            self.note_crowding();
            return None;
        }
        if !self.replays().begin(launch.correlation, launch.graph) {
            return None;
        }
        if !target.enqueue(Marker::Start, launch.correlation) {
            self.replays().forget(launch.correlation);
            return None;
        }
        if replay == Replay::Unrecorded && !self.switch_records_off(launch) {
            self.replays().cancel(launch.correlation);
            return None;
        }
        Some(target)
    }

    /// Returns whether the records have gone off for `launch`.
    fn switch_records_off(&self, launch: GraphLaunch) -> bool {
        // These come first, since the session may end before the launch returns.
        other_tools::keep_cupti_attached();
        lock(&self.schedule).note(launch, Replay::Unrecorded);
        let result = self.kernel_records.switch_off();
        match result {
            Ok(true) => {}
            Ok(false) => self.note_crowding(),
            Err(_) => {
                self.give_up(CANNOT_SWITCH);
                self.switch_records_on();
            }
        }
        matches!(result, Ok(true))
    }

    fn end(&self, call: CallId, target: MarkerTarget, status: u32) {
        self.replays().note_launched(call.correlation, clock::now());
        self.switch_records_on();
        if status == 0 && target.enqueue(Marker::End, call.correlation) {
            return;
        }
        self.replays().cancel(call.correlation);
        if let (0, Some(intake)) = (status, intake::recording()) {
            intake.count(Count::LostUntimed, 1);
        }
    }

    fn switch_records_on(&self) {
        if let Err(why) = self.kernel_records.switch_on() {
            self.give_up(CANNOT_SWITCH);
            if let Some(intake) = intake::recording() {
                intake.report_gap(format!("kernels may be missing: {why}"));
            }
        }
    }

    fn note_crowding(&self) {
        if self.crowded_replays.fetch_add(1, SeqCst) + 1 == CROWDED_REPLAYS_TO_EXPLAIN {
            self.note_obstacle(CROWDED);
        }
    }

    fn note_obstacle(&self, why: &'static str) {
        *lock(&self.obstacle) = Some(why);
    }
}
