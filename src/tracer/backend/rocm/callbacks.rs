//! The callbacks that the SDK makes on the program's threads. They report calls of HIP, RCCL and
//! ROCTx, and the names of kernels as they are loaded.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::sdk::{ARGUMENTS, CallbackRecord, callback_kind, size_prefixed};
use super::stream_location::StreamLocation;
use super::tag::{self, HandleNumbers, LaunchTag};
use super::{CALLBACK_STATE, CallbackState, memory, rccl, roctx};
use crate::os::library::string_at;
use crate::os::{self, clock, lock};
use crate::trace::activity::{
    Api, CorrelationId, Dependency, EventId, Fact, Interval, Role, ThreadId, name_from_bytes,
};
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::backend::registry::ApiFunction;
use crate::tracer::intake::{self, JournalEntry};
use crate::tracer::sampler;

pub const KERNEL_SYMBOL: u32 = 2;
const PHASE_ENTER: u32 = 1;

static STREAMS: HandleNumbers = HandleNumbers::new();
static GRAPHS: HandleNumbers = HandleNumbers::new();

/// The state that is kept for each HIP function.
#[derive(Default)]
pub struct HipFunctionState {
    /// Whether the current session records calls of the function.
    pub wanted: AtomicBool,
    /// Where the function takes its stream, which is found out at its first call.
    stream: OnceLock<StreamLocation>,
}

thread_local! {
    /// The device that the thread last passed to `hipSetDevice`.
    static DEVICE: Cell<u32> = const { Cell::new(0) };
    /// The tag for the next dispatch or copy of the HIP call that the thread is in.
    static TAG: Cell<Option<LaunchTag>> = const { Cell::new(None) };
}

/// The SDK calls this on entering and on leaving each operation that we have asked for. It keeps
/// the word at `scratch` for us from the first call to the second.
///
/// # Safety
/// `record` describes an operation in progress, in the layout of the SDK's version. `scratch` is
/// null or valid for reads and writes.
pub unsafe extern "C" fn on_callback<const ADDED: usize>(
    record: CallbackRecord<ADDED>,
    scratch: *mut u64,
    _: *mut c_void,
) {
    let Some(shared) = CALLBACK_STATE.get() else { return };
    // SAFETY: the payload is the struct for the record's kind, and it and its strings stay valid
    // until this callback returns.
    let handled = os::catch_panic(Err(Malformed), || unsafe {
        let payload = size_prefixed(record.payload);
        let is_enter = record.phase == PHASE_ENTER;
        match record.kind {
            callback_kind::HIP => on_hip_call(shared, record, payload, scratch.as_mut()),
            callback_kind::MARKER => roctx::on_sdk_call(record.operation, is_enter, payload),
            callback_kind::MARKER_NAME if is_enter => on_thread_name(record.thread, payload),
            callback_kind::CODE_OBJECT => on_kernel_symbol(shared, is_enter, payload),
            callback_kind::RCCL => match shared.tool.rccl_functions.get(&record.operation) {
                Some(&function) => rccl::on_call(function, is_enter, payload),
                None => Ok(()),
            },
            _ => Ok(()),
        }
    });
    if let (Err(Malformed), Some(intake)) = (handled, intake::recording()) {
        intake.count(crate::trace::activity::Count::LostMalformed, 1);
    }
}

/// The SDK calls this as each dispatch or copy is launched, and stores `word` in its record.
///
/// # Safety
/// `word` is valid for writes.
pub unsafe extern "C" fn on_tag_request(
    _: u64,
    _: u64,
    _: u32,
    _: u32,
    _: u64,
    word: *mut u64,
    _: *mut c_void,
) -> i32 {
    let epoch = CALLBACK_STATE.get().map_or(0, |shared| shared.in_flight.launch());
    let tag = TAG.get();
    TAG.set(tag.map(|tag| LaunchTag { node: tag.node.wrapping_add(1), ..tag }));
    // SAFETY: the SDK passes a pointer that is valid for writes.
    unsafe { word.write(tag::pack(tag, epoch)) };
    0
}

/// # Safety
/// `record` and `payload` are those of a HIP call in progress.
unsafe fn on_hip_call<const ADDED: usize>(
    shared: &'static CallbackState,
    record: CallbackRecord<ADDED>,
    payload: RecordBytes,
    start: Option<&mut u64>,
) -> Result<(), Malformed> {
    let (tool, id) = (shared.tool, record.operation);
    let (Some(function), Some(start)) = (tool.functions.get(id), start) else { return Ok(()) };
    if Some(id) == tool.set_device {
        DEVICE.set(payload.u32(ARGUMENTS)?);
    }
    let state = &shared.calls[id as usize];
    let correlation = CorrelationId::new(Api::Hip, record.correlation);
    let is_memory_call = function.memory.is_some() && memory::is_followed(function);
    if record.phase == PHASE_ENTER {
        if is_memory_call {
            memory::on_entry(function, correlation, payload)?;
        }
        if function.call.role != Role::Other {
            let location =
                state.stream.get_or_init(|| StreamLocation::of(function, &tool.sdk, record));
            // SAFETY: `payload` is that of a call of this function, which is in progress.
            let tag = match unsafe { location.read(payload) }? {
                Some(stream) => tag_for(function, payload, stream)?,
                None => None,
            };
            TAG.set(tag);
        }
        *start = clock::now();
        if state.wanted.load(Ordering::Relaxed) {
            sampler::on_call_begin(*start);
        }
        return Ok(());
    }
    if is_memory_call {
        // SAFETY: `payload` is that of this call, which is returning.
        unsafe { memory::on_exit(correlation, DEVICE.get(), payload) }?;
    }
    let tag = if function.call.role == Role::Other { None } else { TAG.take() };
    // A forked child can start tracing in the middle of a call.
    let is_wanted = *start != 0 && state.wanted.load(Ordering::Relaxed);
    if is_wanted && let Some(intake) = intake::recording() {
        let time = Interval::new(*start, clock::now());
        sampler::on_call_end(function.call.role, time);
        let entry = JournalEntry::Call {
            function: &function.call,
            time,
            correlation,
            status: 0,
            is_captured: None,
            dependency: tag.map_or(Ok(None), |tag| dependency(function.call.role, tag, payload))?,
            stack: function.annotate(*start, intake),
        };
        intake.write(&[], entry);
    }
    Ok(())
}

fn tag_for(
    function: &ApiFunction,
    payload: RecordBytes,
    stream: u64,
) -> Result<Option<LaunchTag>, Malformed> {
    // These are the handles `hipStreamLegacy` and `hipStreamPerThread`.
    const LEGACY: u64 = 1;
    const PER_THREAD: u64 = 2;
    // The address of a thread-local variable serves as the handle of the thread's own stream.
    let own_stream =
        || STREAMS.number(DEVICE.with(|device| std::ptr::from_ref(device).addr() as u64));
    let stream = match stream {
        0 if function.per_thread_stream => own_stream(),
        0 | LEGACY => Some(0),
        PER_THREAD => own_stream(),
        handle => STREAMS.number(handle),
    };
    let graph = match function.call.role {
        Role::LaunchGraph => GRAPHS.number(payload.u64(ARGUMENTS)?).unwrap_or(0),
        _ => 0,
    };
    Ok(stream.map(|stream| LaunchTag { device: DEVICE.get(), stream, graph, node: 0 }))
}

fn dependency(
    role: Role,
    tag: LaunchTag,
    payload: RecordBytes,
) -> Result<Option<Dependency>, Malformed> {
    let event = |index: usize| payload.u64(ARGUMENTS + 8 * index).map(EventId);
    let stream = tag.stream_id();
    Ok(Some(match role {
        Role::RecordEvent => Dependency::RecordEvent { event: event(0)?, stream },
        Role::StreamWaitEvent => Dependency::StreamWaitEvent { stream, event: event(1)? },
        Role::SynchronizeEvent => Dependency::SynchronizeEvent(event(0)?),
        Role::SynchronizeStream => Dependency::SynchronizeStream(stream),
        Role::SynchronizeDevice => {
            Dependency::SynchronizeContext { api: Api::Hip, context: tag.device }
        }
        Role::StreamMemoryOperation => Dependency::StreamMemoryOperation(stream),
        Role::LaunchGraph => Dependency::LaunchGraph(stream),
        _ => return Ok(None),
    }))
}

/// # Safety
/// `payload` is that of a `roctxNameOsThread` in progress.
unsafe fn on_thread_name(thread: u64, payload: RecordBytes) -> Result<(), Malformed> {
    // SAFETY: the call's first argument is a terminated string, which lives as long as the call.
    let name = name_from_bytes(unsafe { string_at(payload.u64(ARGUMENTS)?) });
    if let Some(intake) = intake::current() {
        intake.submit_fact(Fact::ThreadLabel(ThreadId(thread as u32), name));
    }
    Ok(())
}

/// # Safety
/// `payload` is that of a kernel symbol being loaded or unloaded.
unsafe fn on_kernel_symbol(
    shared: &CallbackState,
    is_load: bool,
    payload: RecordBytes,
) -> Result<(), Malformed> {
    const ID: usize = 8;
    const NAME: usize = 24;
    const VECTOR_REGISTERS: usize = 60;
    let id = payload.u64(ID)?;
    if is_load {
        // SAFETY: the symbol's name is a terminated string, which lives as long as the callback.
        let name = unsafe { string_at(payload.u64(NAME)?) };
        let registers = payload.u32(VECTOR_REGISTERS)?;
        lock(&shared.symbols).load(id, name, registers);
    } else {
        lock(&shared.symbols).unload(id);
    }
    Ok(())
}
