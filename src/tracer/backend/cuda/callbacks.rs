//! CUPTI's callbacks, which run on the program's threads. They are the fast way to record host
//! calls.
//!
//! For most calls, a callback only updates atomics and thread-locals, and writes one entry to the
//! thread's journal. That takes no lock. These are the cases in which it can lock, allocate or
//! wait:
//!
//! - A thread's first call registers thread-local destructors, which takes the loader's lock.
//! - A stack that is new allocates, and a native one with a new call site locks the loader's list.
//! - A journal that is filling up wakes the worker, which can allocate and lock.
//! - A call that names a stream or a context asks CUPTI or the driver about it, under their locks.
//! - A call that allocates memory allocates a little itself, and asks the driver about a failure.
//! - A copy or a fill waits while CUPTI's records go off. See [`guarded_calls`].
//! - With `graphs=sampled`, the launch of a graph calls CUDA and CUPTI, and other threads' launches
//!   wait for it. See [`graph_sampling`].
//! - The first call that may lead to a copy between GPUs calls CUPTI. See [`peer_copies`].
//! - A call that has waited for the GPU may flush CUPTI (see [`untaken_branches`]) or finalize it
//!   (see [`lifecycle`]). It skips that if another thread has the lifecycle's lock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use super::call_state::{self, CallId};
use super::cupti::{Cupti, Handle, domain};
use super::decode::correlation;
use super::dependency::CallParameters;
use super::{
    CUPTI, device_launches, graph_sampling, guarded_calls, leak, lifecycle, memory, older_graphs,
    peer_copies, untaken_branches,
};
use crate::os::{self, clock};
use crate::trace::activity::{Interval, Nanos, Role, Stack};
use crate::tracer::backend::registry::{ApiFunction, MAX_CALL_ID};
use crate::tracer::backend::{CollectionSettings, HostCalls};
use crate::tracer::intake::{self, Intake, JournalEntry};
use crate::tracer::{annotate, sampler};

/// These are values of `CUpti_CallbackIdResource`.
const CONTEXT_CREATED: u32 = 1;
const CONTEXT_ENDING: u32 = 2;
const MODULE_LOADED: u32 = 6;
const GRAPH_NODE_CREATED: u32 = 13;
const EXECUTABLE_GRAPH_ENDING: u32 = 19;
const GRAPH_NODE_CLONED: u32 = 20;
pub const RESOURCE_EVENTS: [u32; 6] = [
    CONTEXT_CREATED,
    CONTEXT_ENDING,
    MODULE_LOADED,
    GRAPH_NODE_CREATED,
    EXECUTABLE_GRAPH_ENDING,
    GRAPH_NODE_CLONED,
];

/// These flags say which of the driver's and the runtime's functions are recorded. The others may
/// still have callbacks, which only feed [`call_state`] and [`guarded_calls`].
static RECORDED: [[AtomicBool; MAX_CALL_ID as usize]; 2] =
    [const { [const { AtomicBool::new(false) }; MAX_CALL_ID as usize] }; 2];
/// Whether a driver call that the runtime makes on the program's behalf is recorded too.
static KEEP_NESTED: AtomicBool = AtomicBool::new(false);
/// Whether waits are read from the calls' parameters.
static READ_WAITS: AtomicBool = AtomicBool::new(false);
/// Each kernel launch that reaches a GPU sets this flag. The worker clears it when it checks that
/// launches still lead to requests for our buffers.
pub static LAUNCHED: AtomicBool = AtomicBool::new(false);

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct CallData {
    is_exit: u32,
    function_name: *const c_char,
    pub parameters: *const Handle,
    result: *const u32,
    symbol_name: *const c_char,
    pub context: Handle,
    pub context_id: u32,
    scratch: *mut u64,
    correlation: u32,
}

/// `CUpti_ResourceData`.
#[repr(C)]
struct ResourceData<T> {
    context: Handle,
    stream: Handle,
    descriptor: *const T,
}

/// `CUpti_ModuleResourceData`.
#[repr(C)]
struct ModuleData {
    id: u32,
    size: usize,
    cubin: *const u8,
}

/// `CUpti_GraphData`.
#[repr(C)]
struct GraphData {
    graph: Handle,
    original_graph: Handle,
    node: Handle,
    original_node: Handle,
    node_type: u32,
    dependency: Handle,
    executable: Handle,
}

/// A recorded call that a thread has entered, and has not returned from yet.
#[derive(Clone, Copy)]
struct OpenCall {
    correlation: u32,
    start: Nanos,
}

thread_local! {
    /// The thread's open driver call, and its open runtime call.
    static OPEN: [Cell<Option<OpenCall>>; 2] = const { [Cell::new(None), Cell::new(None)] };
    /// Whether a graph got a node since the thread last entered a launch.
    static HAS_MADE_NODE: Cell<bool> = const { Cell::new(false) };
}

/// Starts recording the calls that `collection` asks for.
pub fn start_recording_calls(cupti: &Cupti, collection: &CollectionSettings) {
    KEEP_NESTED.store(collection.host_calls == HostCalls::All, Ordering::Relaxed);
    READ_WAITS.store(!collection.uses_sync_records(), Ordering::Relaxed);
    // The runtime's functions are switched on first. Otherwise a driver call inside a runtime call
    // would be taken for the program's own.
    for domain in [domain::RUNTIME, domain::DRIVER] {
        for (id, function) in cupti.registry(domain).iter() {
            is_recorded(domain, id).store(function.is_wanted(collection), Ordering::Relaxed);
        }
    }
}

pub fn stop_recording_calls() {
    for flag in RECORDED.as_flattened() {
        flag.store(false, Ordering::Relaxed);
    }
}

#[inline]
fn is_recorded(domain: u32, id: u32) -> &'static AtomicBool {
    &RECORDED[usize::from(domain == domain::RUNTIME)][id as usize]
}

/// Receives every callback that we have enabled in CUPTI.
///
/// # Safety
/// `data` is null, or points to the struct that CUPTI passes for `domain` and `id`.
pub unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // A module is examined whichever thread loads it, even a thread that is doing our own work.
    if (domain, id) == (domain::RESOURCE, MODULE_LOADED) {
        // SAFETY: for this callback, `data` is null or describes the module that is being loaded.
        return os::catch_panic((), || unsafe { on_module(data.cast()) });
    }
    let Some(cupti) = CUPTI.get() else { return };
    if data.is_null() || os::thread::is_ours() {
        return;
    }
    // SAFETY: `data` is not null, and each arm casts it to the struct that CUPTI passes for it.
    os::catch_panic((), || unsafe {
        match (domain, id) {
            (domain::DRIVER | domain::RUNTIME, _) => on_call(cupti, domain, id, &*data.cast()),
            (domain::RESOURCE, CONTEXT_CREATED) => call_state::on_context_created(),
            (domain::RESOURCE, CONTEXT_ENDING) => call_state::on_context_change(),
            (domain::RESOURCE, GRAPH_NODE_CREATED | GRAPH_NODE_CLONED) => {
                HAS_MADE_NODE.set(true);
                if id == GRAPH_NODE_CLONED {
                    leak::on_instantiation();
                }
                if let Some(intake) = intake::recording() {
                    on_graph_node(cupti, intake, id, &*data.cast());
                }
            }
            (domain::RESOURCE, EXECUTABLE_GRAPH_ENDING) => on_graph_ending(cupti, &*data.cast()),
            _ => {}
        }
    });
}

/// Handles the entry or the exit of a call into the driver or the runtime.
///
/// # Safety
/// CUPTI passed `data` to the running callback, for the function `id`.
#[inline]
unsafe fn on_call(cupti: &'static Cupti, domain: u32, id: u32, data: &CallData) {
    let Some(function) = cupti.registry(domain).get(id) else { return };
    let role = function.call.role;
    let call = CallId { domain, correlation: data.correlation };
    if data.is_exit == 0 {
        if !function.is_noise {
            call_state::on_entry(call, role);
        }
        let sampling = graph_sampling::get().filter(|_| role.launches());
        if role == Role::Transfer || sampling.is_some() {
            guarded_calls::on_entry(call);
        }
        if role.launches() {
            HAS_MADE_NODE.set(false);
        }
        if function.makes_condition {
            graph_sampling::on_conditional_node();
        }
        if let Some(kind) = function.memory {
            // SAFETY: `data` describes the entry of this call of `function`.
            unsafe { memory::on_entry(kind, call, data) };
        }
        open(call, is_recorded(domain, id).load(Ordering::Relaxed));
        // SAFETY: `data` describes the entry of this call of `function`.
        unsafe {
            peer_copies::on_entry(function, data);
            if let Some(sampling) = sampling {
                sampling.on_entry(cupti, function, call, data);
            }
        }
        return;
    }
    let status = match role {
        Role::Other if function.memory.is_none() => 0,
        // SAFETY: every function that has a role, or that allocates or frees, returns an error
        // code.
        _ => unsafe { data.result.as_ref() }.map_or(0, |&code| code),
    };
    let sampling = graph_sampling::get().filter(|_| role.launches());
    if let Some(sampling) = sampling {
        sampling.on_exit(call, status);
    }
    if role == Role::Transfer || sampling.is_some() {
        guarded_calls::on_exit(call);
    }
    if function.memory.is_some() {
        memory::on_exit(call, status);
    }
    if matches!(role, Role::LaunchKernel | Role::Transfer) && HAS_MADE_NODE.get() {
        call_state::on_captured_launch();
    }
    if let (Some(start), Some(intake)) = (close(call), intake::recording()) {
        let time = Interval::new(start, clock::now());
        sampler::on_call_end(role, time);
        let stack = function.annotate(start, intake);
        // SAFETY: `data` describes the exit of this call of `function`.
        let entry = unsafe { entry_for(cupti, function, data, time, status, stack) };
        let wants_flush = matches!(entry, JournalEntry::Call { dependency: Some(dependency), .. }
            if untaken_branches::on_call(dependency));
        intake.write(&[], entry);
        if wants_flush {
            lifecycle::flush_untaken_branches();
        }
    }
    if !function.is_noise && call_state::on_exit(call, role, status) && function.is_blocking {
        lifecycle::try_finalize_here();
    }
}

/// Notes when a call begins, if it is to be recorded.
#[inline]
fn open(call: CallId, is_wanted: bool) {
    OPEN.with(|[driver, runtime]| {
        let is_this = |open: OpenCall| open.correlation == call.correlation;
        let is_nested = call.domain == domain::DRIVER && runtime.get().is_some_and(is_this);
        let is_recorded = is_wanted && (!is_nested || KEEP_NESTED.load(Ordering::Relaxed));
        let slot = if call.domain == domain::RUNTIME { runtime } else { driver };
        if is_recorded {
            let start = clock::now();
            slot.set(Some(OpenCall { correlation: call.correlation, start }));
            sampler::on_call_begin(start);
        } else {
            slot.set(None);
        }
    });
}

/// Notes that a call has ended. Returns when it began, if it is being recorded.
#[inline]
fn close(call: CallId) -> Option<Nanos> {
    let open = OPEN.with(|slots| slots[usize::from(call.domain == domain::RUNTIME)].take())?;
    if open.correlation == call.correlation { Some(open.start) } else { None }
}

/// Builds the journal's entry for a call that is returning.
///
/// # Safety
/// CUPTI passed `data` to the running callback, for the exit of a call of `function` that returned
/// `status`.
#[inline]
unsafe fn entry_for(
    cupti: &Cupti,
    function: &'static ApiFunction,
    data: &CallData,
    time: Interval,
    status: u32,
    stack: Option<Stack>,
) -> JournalEntry {
    let (is_captured, dependency) = match function.call.role {
        _ if status != 0 => (false, None),
        Role::LaunchKernel if !HAS_MADE_NODE.get() => {
            // A plain store would bounce the cache line between launching threads.
            if !LAUNCHED.load(Ordering::Relaxed) {
                LAUNCHED.store(true, Ordering::Relaxed);
            }
            (false, None)
        }
        Role::LaunchKernel | Role::Transfer => (HAS_MADE_NODE.get(), None),
        role => {
            // SAFETY: `data` describes the exit of a call of `function`, and its status is 0.
            let parameters = unsafe { CallParameters::new(cupti, function, data) };
            let is_read = role == Role::LaunchGraph || READ_WAITS.load(Ordering::Relaxed);
            let is_captured = call_state::is_capturing() && parameters.is_captured();
            (is_captured, if is_read { parameters.dependency() } else { None })
        }
    };
    JournalEntry::Call {
        function: &function.call,
        time,
        correlation: correlation(data.correlation),
        status,
        is_captured: Some(is_captured),
        dependency,
        stack,
    }
}

/// # Safety
/// `data` is null, or CUPTI passed it to the running callback for a module that is being loaded.
unsafe fn on_module(data: *const ResourceData<ModuleData>) {
    // SAFETY: each pointer is null or valid, and the module's `size` bytes of code live for as long
    // as the callback runs.
    unsafe {
        let module = data.as_ref().and_then(|data| data.descriptor.as_ref());
        if let Some(module) = module.filter(|module| !module.cubin.is_null()) {
            device_launches::on_module_loaded(std::slice::from_raw_parts(
                module.cubin,
                module.size,
            ));
        }
    }
}

/// Records that a graph node was created, with the stack that created it, or that it was cloned
/// from another node.
///
/// # Safety
/// CUPTI passed `data` to the running callback `id`, which is one of the two on graph nodes.
unsafe fn on_graph_node(
    cupti: &Cupti,
    intake: &'static Intake,
    id: u32,
    data: &ResourceData<GraphData>,
) {
    // SAFETY: these two callbacks come with graph data, whose nodes are live.
    unsafe {
        let Some(graph) = data.descriptor.as_ref() else { return };
        let Some(node) = cupti.graph_node_id(graph.node) else { return };
        let mut original = None;
        if id == GRAPH_NODE_CLONED {
            original = cupti.graph_node_id(graph.original_node);
            older_graphs::on_node_instantiated(node);
        }
        let time = clock::now();
        let stack = if original.is_none() { annotate::on_graph_node(time, intake) } else { None };
        intake.write(&[], JournalEntry::GraphNode { time, node, original, stack });
    }
}

/// # Safety
/// CUPTI passed `data` to the running callback, for an executable graph that is being destroyed.
unsafe fn on_graph_ending(cupti: &Cupti, data: &ResourceData<GraphData>) {
    let Some(sampling) = graph_sampling::get() else { return };
    // SAFETY: this callback comes with graph data, whose executable graph is still live.
    let id = unsafe {
        data.descriptor.as_ref().and_then(|graph| cupti.executable_graph_id(graph.executable))
    };
    if let Some(id) = id {
        sampling.forget_graph(id);
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::{
        CUpti_CallbackData, CUpti_GraphData, CUpti_ModuleResourceData, CUpti_ResourceData,
    };

    use super::*;

    #[test]
    fn structs_agree_with_the_bindings_of_cudarc() {
        assert_eq!(
            offset_of!(CallData, parameters),
            offset_of!(CUpti_CallbackData, functionParams)
        );
        assert_eq!(
            offset_of!(CallData, result),
            offset_of!(CUpti_CallbackData, functionReturnValue)
        );
        assert_eq!(offset_of!(CallData, context_id), offset_of!(CUpti_CallbackData, contextUid));
        assert_eq!(
            offset_of!(CallData, correlation),
            offset_of!(CUpti_CallbackData, correlationId)
        );
        assert_eq!(
            offset_of!(ResourceData<GraphData>, descriptor),
            offset_of!(CUpti_ResourceData, resourceDescriptor)
        );
        assert_eq!(offset_of!(ModuleData, cubin), offset_of!(CUpti_ModuleResourceData, pCubin));
        assert_eq!(offset_of!(GraphData, original_node), offset_of!(CUpti_GraphData, originalNode));
        assert_eq!(offset_of!(GraphData, executable), offset_of!(CUpti_GraphData, graphExec));
    }
}
