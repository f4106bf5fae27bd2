//! CUPTI's callbacks on the program's own threads: the tuned path for host calls.
//! Nothing here locks or allocates.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use super::cupti::{Cupti, Handle, domain};
use super::decode::{correlation, stream_id};
use super::{CUPTI, teardown};
use crate::activity::{Api, Dependency, EventId, Interval, Nanos, Role};
use crate::backend::registry::Function;
use crate::intake::{self, Entry, Intake};
use crate::os::{self, clock};

/// `CUpti_CallbackIdResource`.
pub const GRAPH_NODE_CREATED: u32 = 13;
pub const GRAPH_NODE_CLONED: u32 = 20;

/// Whether a driver call under a runtime call is recorded too.
pub static KEEP_NESTED: AtomicBool = AtomicBool::new(false);
/// Whether waits are read from the calls' parameters.
pub static READ_WAITS: AtomicBool = AtomicBool::new(false);
/// Set by each kernel launch, for the worker to clear.
pub static LAUNCHED: AtomicBool = AtomicBool::new(false);

/// `CUpti_CallbackData`.
#[repr(C)]
pub struct CallData {
    is_exit: u32,
    function_name: *const c_char,
    parameters: *const Handle,
    result: *const u32,
    symbol_name: *const c_char,
    context: Handle,
    context_id: u32,
    scratch: *mut u64,
    correlation: u32,
}

/// `CUpti_ResourceData`, as it is for graphs.
#[repr(C)]
struct ResourceData {
    context: Handle,
    stream: Handle,
    graph: *const GraphData,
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
}

/// # Safety
/// Only CUPTI calls this, with the data that goes with `domain`.
pub unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let Some(cupti) = CUPTI.get().filter(|_| !data.is_null() && !os::thread::is_ours()) else {
        return;
    };
    // SAFETY: the caller's promise.
    os::contain((), || unsafe {
        match (domain, intake::recording()) {
            (domain::DRIVER | domain::RUNTIME, _) if teardown::is_watching() => {
                teardown::on_call(cupti, (*data.cast::<CallData>()).is_exit != 0);
            }
            (domain::DRIVER | domain::RUNTIME, Some(intake)) => {
                on_call(cupti, intake, domain, id, &*data.cast());
            }
            (domain::RESOURCE, Some(intake)) => on_graph_node(cupti, intake, id, &*data.cast()),
            _ => {}
        }
    });
}

/// # Safety
/// `data` is CUPTI's for the function `id`.
#[inline]
unsafe fn on_call(
    cupti: &'static Cupti,
    intake: &'static Intake,
    domain: u32,
    id: u32,
    data: &CallData,
) {
    let open = OPEN.with(|[driver, runtime]| {
        let slot = if domain == domain::RUNTIME { runtime } else { driver };
        let is_this = |open: &Open| open.correlation == data.correlation;
        if data.is_exit != 0 {
            return slot.take().filter(is_this);
        }
        let is_nested = domain == domain::DRIVER && runtime.get().as_ref().is_some_and(is_this);
        let is_recorded = !is_nested || KEEP_NESTED.load(Ordering::Relaxed);
        slot.set(is_recorded.then(|| Open { correlation: data.correlation, start: clock::now() }));
        None
    });
    let (Some(open), Some(function)) = (open, cupti.registry(domain).get(id)) else { return };
    let time = Interval::new(open.start, clock::now());
    let role = function.call.role;
    let status = if role == Role::Other {
        0
    } else {
        // SAFETY: every function that has a role returns an error code.
        unsafe { data.result.as_ref() }.map_or(0, |&code| code)
    };
    let dependency = match role {
        _ if status != 0 => None,
        Role::LaunchKernel => {
            // A plain store would bounce the cache line between launching threads.
            if !LAUNCHED.load(Ordering::Relaxed) {
                LAUNCHED.store(true, Ordering::Relaxed);
            }
            None
        }
        // SAFETY: the caller's promise, and the call succeeded.
        _ => unsafe { dependency(cupti, function, data) },
    };
    let function = &function.call;
    let correlation = correlation(data.correlation);
    intake.write(&[], Entry::Call { function, time, correlation, status, dependency });
}

/// # Safety
/// `data` is CUPTI's for the exit of a successful call of `function`.
unsafe fn dependency(cupti: &Cupti, function: &Function, data: &CallData) -> Option<Dependency> {
    let role = function.call.role;
    if role != Role::LaunchGraph && !READ_WAITS.load(Ordering::Relaxed) {
        return None;
    }
    // SAFETY: the roles below are given by exact name, to functions whose
    // parameters start with the handles that are read for them.
    let handle =
        |index| (!data.parameters.is_null()).then(|| unsafe { *data.parameters.add(index) });
    let event = |index| Some(EventId(handle(index)?.addr() as u64));
    // SAFETY: the call accepted the stream, and has not returned yet.
    let stream = |index| unsafe {
        cupti.stream_id(data.context, handle(index)?, function.per_thread_stream).map(stream_id)
    };
    Some(match role {
        Role::RecordEvent => Dependency::RecordEvent { event: event(0)?, stream: stream(1)? },
        Role::StreamWaitEvent => {
            Dependency::StreamWaitEvent { stream: stream(0)?, event: event(1)? }
        }
        Role::SynchronizeEvent => Dependency::SynchronizeEvent(event(0)?),
        Role::SynchronizeStream => Dependency::SynchronizeStream(stream(0)?),
        Role::SynchronizeDevice => {
            Dependency::SynchronizeContext { api: Api::Cuda, context: data.context_id }
        }
        Role::LaunchGraph => Dependency::LaunchGraph(stream(1)?),
        _ => return None,
    })
}

/// # Safety
/// `data` is CUPTI's for the resource callback `id`.
unsafe fn on_graph_node(cupti: &Cupti, intake: &'static Intake, id: u32, data: &ResourceData) {
    if id != GRAPH_NODE_CREATED && id != GRAPH_NODE_CLONED {
        return;
    }
    // SAFETY: these two callbacks come with graph data, whose nodes are live.
    unsafe {
        let Some(graph) = data.graph.as_ref() else { return };
        let Some(node) = cupti.graph_node_id(graph.node) else { return };
        let original =
            (id == GRAPH_NODE_CLONED).then(|| cupti.graph_node_id(graph.original_node)).flatten();
        intake.write(&[], Entry::GraphNode { time: clock::now(), node, original });
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::{CUpti_CallbackData, CUpti_GraphData, CUpti_ResourceData};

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
            offset_of!(ResourceData, graph),
            offset_of!(CUpti_ResourceData, resourceDescriptor)
        );
        assert_eq!(offset_of!(GraphData, original_node), offset_of!(CUpti_GraphData, originalNode));
    }
}
