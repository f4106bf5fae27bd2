//! CUPTI's callbacks, which run on the program's threads. They are the fast way to record host
//! calls.
//!
//! For most calls, a callback only updates atomics and thread-locals, and writes one entry to the
//! thread's journal. It never waits for the locks of the lifecycle or of the buffer pool itself.
//! These are the cases in which it does more:
//!
//! - A thread's first call registers thread-local destructors, which takes the loader's lock.
//! - A Python stack that is new allocates, and a journal that is filling up wakes the worker.
//! - A call that names a stream or a context asks CUPTI or the driver about it, under their locks.
//! - A copy or a fill waits while CUPTI's records go off. See [`transfers`].
//! - A call that has waited for the GPU may flush CUPTI (see [`untaken_branches`]) or finalize it
//!   (see [`lifecycle`]). It skips that if another thread has the lifecycle's lock.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use super::cupti::{Cupti, Handle, domain};
use super::decode::correlation;
use super::dependency::Parameters;
use super::traffic::{self, CallId};
use super::{CUPTI, device_launches, leak, lifecycle, older_graphs, transfers, untaken_branches};
use crate::os::{self, clock};
use crate::trace::activity::{Interval, Nanos, Role, Stack};
use crate::tracer::annotate;
use crate::tracer::backend::registry::{Function, MAX_CALL_ID};
use crate::tracer::backend::{Collection, HostCalls};
use crate::tracer::intake::{self, Entry, Intake};

/// `CUpti_CallbackIdResource`.
const CONTEXT_CREATED: u32 = 1;
const CONTEXT_ENDING: u32 = 2;
const MODULE_LOADED: u32 = 6;
const GRAPH_NODE_CREATED: u32 = 13;
const GRAPH_NODE_CLONED: u32 = 20;
pub const RESOURCE_EVENTS: [u32; 5] =
    [CONTEXT_CREATED, CONTEXT_ENDING, MODULE_LOADED, GRAPH_NODE_CREATED, GRAPH_NODE_CLONED];

/// Which of the driver's and the runtime's functions are recorded. Others are only watched.
static RECORDED: [[AtomicBool; MAX_CALL_ID as usize]; 2] =
    [const { [const { AtomicBool::new(false) }; MAX_CALL_ID as usize] }; 2];
/// Whether a driver call under a runtime call is recorded too.
static KEEP_NESTED: AtomicBool = AtomicBool::new(false);
/// Whether waits are read from the calls' parameters.
static READ_WAITS: AtomicBool = AtomicBool::new(false);
/// Set by each kernel launch that reaches a GPU, for the worker to clear.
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

/// The start of `CUpti_GraphData`.
#[repr(C)]
struct GraphData {
    graph: Handle,
    original_graph: Handle,
    node: Handle,
    original_node: Handle,
}

/// A call that has been entered.
#[derive(Clone, Copy)]
struct Open {
    correlation: u32,
    start: Nanos,
}

thread_local! {
    /// The thread's open driver call, and its open runtime call.
    static OPEN: [Cell<Option<Open>>; 2] = const { [Cell::new(None), Cell::new(None)] };
    /// Whether a graph got a node since the thread last entered a launch.
    static HAS_MADE_NODE: Cell<bool> = const { Cell::new(false) };
}

pub fn record(cupti: &Cupti, collection: &Collection) {
    KEEP_NESTED.store(collection.host_calls == HostCalls::All, Ordering::Relaxed);
    READ_WAITS.store(!collection.uses_sync_records(), Ordering::Relaxed);
    // The runtime's first, or a driver call under one would pass for the program's own.
    for domain in [domain::RUNTIME, domain::DRIVER] {
        for (id, function) in cupti.registry(domain).iter() {
            is_recorded(domain, id).store(function.is_wanted(collection), Ordering::Relaxed);
        }
    }
}

pub fn record_nothing() {
    RECORDED.as_flattened().iter().for_each(|flag| flag.store(false, Ordering::Relaxed));
}

#[inline]
fn is_recorded(domain: u32, id: u32) -> &'static AtomicBool {
    &RECORDED[usize::from(domain == domain::RUNTIME)][id as usize]
}

/// # Safety
/// Only CUPTI calls this, with the data that goes with `domain`.
pub unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // A module counts whichever thread loads it, and even if that one is working for us.
    if (domain, id) == (domain::RESOURCE, MODULE_LOADED) {
        // SAFETY: the caller's promise.
        return os::contain((), || unsafe { on_module(data.cast()) });
    }
    let Some(cupti) = CUPTI.get().filter(|_| !data.is_null() && !os::thread::is_ours()) else {
        return;
    };
    // SAFETY: the caller's promise.
    os::contain((), || unsafe {
        match (domain, id) {
            (domain::DRIVER | domain::RUNTIME, _) => on_call(cupti, domain, id, &*data.cast()),
            (domain::RESOURCE, CONTEXT_CREATED) => traffic::on_context_created(),
            (domain::RESOURCE, CONTEXT_ENDING) => traffic::on_context_change(),
            (domain::RESOURCE, GRAPH_NODE_CREATED | GRAPH_NODE_CLONED) => {
                HAS_MADE_NODE.set(true);
                if id == GRAPH_NODE_CLONED {
                    leak::on_instantiation();
                }
                if let Some(intake) = intake::recording() {
                    on_graph_node(cupti, intake, id, &*data.cast());
                }
            }
            _ => {}
        }
    });
}

/// # Safety
/// `data` is CUPTI's for the function `id`.
#[inline]
unsafe fn on_call(cupti: &'static Cupti, domain: u32, id: u32, data: &CallData) {
    let Some(function) = cupti.registry(domain).get(id) else { return };
    let role = function.call.role;
    let call = CallId { domain, correlation: data.correlation };
    if data.is_exit == 0 {
        if !function.is_noise {
            traffic::on_entry(call, role);
        }
        if role == Role::Transfer {
            transfers::on_entry(call);
        }
        if role.launches() {
            HAS_MADE_NODE.set(false);
        }
        return open(call, is_recorded(domain, id).load(Ordering::Relaxed));
    }
    if role == Role::Transfer {
        transfers::on_exit(call);
    }
    let status = match role {
        Role::Other => 0,
        // SAFETY: every function that has a role returns an error code.
        _ => unsafe { data.result.as_ref() }.map_or(0, |&code| code),
    };
    if matches!(role, Role::LaunchKernel | Role::Transfer) && HAS_MADE_NODE.get() {
        traffic::on_captured_launch();
    }
    if let (Some(start), Some(intake)) = (close(call), intake::recording()) {
        let time = Interval::new(start, clock::now());
        let stack = function.annotate(start, intake);
        // SAFETY: the caller's promise, and this is the exit.
        let entry = unsafe { entry_for(cupti, function, data, time, status, stack) };
        let wants_flush = matches!(entry, Entry::Call { dependency: Some(dependency), .. }
            if untaken_branches::on_call(dependency));
        intake.write(&[], entry);
        if wants_flush {
            lifecycle::flush_untaken_branches();
        }
    }
    if !function.is_noise && traffic::on_exit(call, role, status) && function.is_blocking {
        lifecycle::offer_moment();
    }
}

#[inline]
fn open(call: CallId, is_wanted: bool) {
    OPEN.with(|[driver, runtime]| {
        let is_this = |open: Open| open.correlation == call.correlation;
        let is_nested = call.domain == domain::DRIVER && runtime.get().is_some_and(is_this);
        let is_recorded = is_wanted && (!is_nested || KEEP_NESTED.load(Ordering::Relaxed));
        let slot = if call.domain == domain::RUNTIME { runtime } else { driver };
        slot.set(is_recorded.then(|| Open { correlation: call.correlation, start: clock::now() }));
    });
}

/// When the call began, if it is being recorded.
#[inline]
fn close(call: CallId) -> Option<Nanos> {
    let open = OPEN.with(|slots| slots[usize::from(call.domain == domain::RUNTIME)].take())?;
    (open.correlation == call.correlation).then_some(open.start)
}

/// # Safety
/// `data` is CUPTI's for the exit of a call of `function`, which returned `status`.
#[inline]
unsafe fn entry_for(
    cupti: &Cupti,
    function: &'static Function,
    data: &CallData,
    time: Interval,
    status: u32,
    stack: Option<Stack>,
) -> Entry {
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
            // SAFETY: the caller's promise, and the call succeeded.
            let parameters = unsafe { Parameters::new(cupti, function, data) };
            let is_read = role == Role::LaunchGraph || READ_WAITS.load(Ordering::Relaxed);
            let is_captured = traffic::is_capturing() && parameters.is_captured();
            (is_captured, is_read.then(|| parameters.dependency()).flatten())
        }
    };
    Entry::Call {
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
/// `data` is null, or CUPTI's for a module that is being loaded.
unsafe fn on_module(data: *const ResourceData<ModuleData>) {
    // SAFETY: the caller's promise, and the code stays for as long as the callback runs.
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

/// # Safety
/// `data` is CUPTI's for `id`, which is one of the two callbacks on graph nodes.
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
        let original =
            (id == GRAPH_NODE_CLONED).then(|| cupti.graph_node_id(graph.original_node)).flatten();
        if id == GRAPH_NODE_CLONED {
            older_graphs::on_node_instantiated(node);
        }
        let time = clock::now();
        let stack =
            original.is_none().then(|| annotate::on_call(Role::Other, time, intake)).flatten();
        intake.write(&[], Entry::GraphNode { time, node, original, stack });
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
    }
}
