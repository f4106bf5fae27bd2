//! Logs which command list and event each Level Zero call was given.
//!
//! The arrows to waits need these handles, and PTI's records of calls do not have them. So we
//! install a Level Zero tracer of our own, and the decoder matches its log to PTI's records by
//! time.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;

use super::loader::{self, SUCCESS, ZeDescriptor, ZeHandle};
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Interval, Nanos, ThreadId};

/// A callback that runs before a call. Its first argument is an array with a pointer to each of the
/// call's parameters.
type Prologue = unsafe extern "C" fn(*const *const u64, u32, usize, usize);

/// The functions whose handles are logged, without the prefix `ze`. Each number is the position of
/// the parameter for the event that the call signals, or 0 if there is none.
const WATCHED: [(&str, Prologue); 19] = [
    ("CommandListHostSynchronize", log_handles::<0>),
    ("CommandListAppendBarrier", log_handles::<1>),
    ("CommandListAppendSignalEvent", log_handles::<1>),
    ("CommandListAppendMemoryRangesBarrier", log_handles::<4>),
    ("CommandListImmediateAppendCommandListsExp", log_handles::<3>),
    ("CommandListAppendLaunchKernel", log_handles::<3>),
    ("CommandListAppendLaunchKernelIndirect", log_handles::<3>),
    ("CommandListAppendLaunchCooperativeKernel", log_handles::<3>),
    ("CommandListAppendLaunchKernelWithParameters", log_handles::<4>),
    ("CommandListAppendLaunchKernelWithArguments", log_handles::<6>),
    ("CommandListAppendMemoryCopy", log_handles::<4>),
    ("CommandListAppendMemoryCopyFromContext", log_handles::<5>),
    ("CommandListAppendMemoryCopyRegion", log_handles::<9>),
    ("CommandListAppendMemoryFill", log_handles::<5>),
    ("CommandListAppendImageCopy", log_handles::<3>),
    ("CommandListAppendImageCopyRegion", log_handles::<5>),
    ("CommandListAppendImageCopyToMemory", log_handles::<4>),
    ("CommandListAppendImageCopyFromMemory", log_handles::<4>),
    ("CommandListAppendGraphExt", log_handles::<3>),
];
/// When the log is this long, further calls are not logged. A wait that needed one of them is
/// counted as unresolved.
const MAX_ENTRIES: usize = 64 << 10;

static IS_ON: AtomicBool = AtomicBool::new(false);
static HANDLE_LOG: PerProcess<Mutex<HandleLog>> = PerProcess::empty();

/// The handles that were passed to one call.
#[derive(Clone, Copy)]
pub struct CallHandles {
    pub list: u64,
    /// The event that the call signals, or 0.
    pub event: u64,
}

/// The calls whose records PTI has not delivered yet, in order of time for each thread.
#[derive(Default)]
struct HandleLog {
    by_thread: FxHashMap<ThreadId, VecDeque<(Nanos, CallHandles)>>,
    count: usize,
}

/// Installs our tracer, which costs nothing until PTI switches the tracing layer on.
///
/// This must be called before PTI starts. Tracers run in the order of their creation, and PTI's
/// tracer replaces a call's event with one of its own.
pub fn install() {
    type Create = unsafe extern "C" fn(*const ZeDescriptor, *mut ZeHandle) -> u32;
    type Register = unsafe extern "C" fn(ZeHandle, u32, Prologue) -> u32;
    type SetEnabled = unsafe extern "C" fn(ZeHandle, bool) -> u32;
    const TRACER: ZeDescriptor = ZeDescriptor::new(1, [0; 4]);
    const BEFORE_THE_CALL: u32 = 0;

    let Some(loader) = loader::loaded() else { return };
    let mut tracer = 0;
    // SAFETY: these are the signatures in the loader's headers, and the tracer is never destroyed.
    unsafe {
        let Ok(create) = loader.function::<Create>("zelTracerCreate") else { return };
        let Ok(enable) = loader.function::<SetEnabled>("zelTracerSetEnabled") else { return };
        if create(&TRACER, &mut tracer) != SUCCESS {
            return;
        }
        for (name, prologue) in WATCHED {
            // An older loader lacks some of the calls.
            let name = format!("zelTracer{name}RegisterCallback");
            if let Ok(register) = loader.function::<Register>(&name) {
                register(tracer, BEFORE_THE_CALL, prologue);
            }
        }
        enable(tracer, true);
    }
}

/// Starts or stops logging. In both cases, the log is cleared.
pub fn set_enabled(is_on: bool) {
    IS_ON.store(is_on, Ordering::SeqCst);
    *lock(HANDLE_LOG.get_or_init(Mutex::default)) = HandleLog::default();
}

pub fn is_watched(function: &str) -> bool {
    WATCHED.iter().any(|&(name, _)| Some(name) == function.strip_prefix("ze"))
}

/// Returns the handles of the watched call that `thread` made at `time`. That entry and the
/// thread's older ones are removed.
pub fn take(thread: ThreadId, time: Interval) -> Option<CallHandles> {
    // A call is logged a little before PTI's start time, and the next one after PTI's end time.
    let middle = time.start.midpoint(time.end);
    let HandleLog { by_thread, count } = &mut *lock(HANDLE_LOG.get()?);
    let entries = by_thread.get_mut(&thread)?;
    let earlier = entries.partition_point(|&(logged_at, _)| logged_at <= middle);
    let latest = entries.drain(..earlier).next_back();
    *count -= earlier;
    if entries.is_empty() {
        by_thread.remove(&thread);
    }
    latest.map(|(_, handles)| handles)
}

/// # Safety
/// `parameters` points to an array of pointers to the call's parameters. The first parameter is a
/// command list. Unless `EVENT` is 0, the parameter at that position is an event.
unsafe extern "C" fn log_handles<const EVENT: usize>(
    parameters: *const *const u64,
    _result: u32,
    _tracer_data: usize,
    _call_data: usize,
) {
    if !IS_ON.load(Ordering::Relaxed) {
        return;
    }
    let Some(log) = HANDLE_LOG.get() else { return };
    // SAFETY: the pointers at 0 and at `EVENT` lead to handles, which are 64 bits wide.
    let handles = unsafe {
        CallHandles {
            list: **parameters,
            event: if EVENT == 0 { 0 } else { **parameters.add(EVENT) },
        }
    };
    os::catch_panic((), || {
        let (thread, now) = (os::thread::current(), clock::now());
        let mut log = lock(log);
        if log.count < MAX_ENTRIES {
            log.count += 1;
            log.by_thread.entry(thread).or_default().push_back((now, handles));
        }
    });
}
