//! Which command list and event a call named. Arrows for waits need that, and PTI's records of
//! calls do not have it. So we note it through a Level Zero tracer of our own.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;

use super::loader::{self, Description, Handle, SUCCESS};
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Interval, Nanos, ThreadId};

/// Gets a pointer to each of the call's parameters.
type Prologue = unsafe extern "C" fn(*const *const u64, u32, usize, usize);

/// Each is without its `ze`, and comes with the position of the event that it signals.
const WATCHED: [(&str, Prologue); 19] = [
    ("CommandListHostSynchronize", note::<0>),
    ("CommandListAppendBarrier", note::<1>),
    ("CommandListAppendSignalEvent", note::<1>),
    ("CommandListAppendMemoryRangesBarrier", note::<4>),
    ("CommandListImmediateAppendCommandListsExp", note::<3>),
    ("CommandListAppendLaunchKernel", note::<3>),
    ("CommandListAppendLaunchKernelIndirect", note::<3>),
    ("CommandListAppendLaunchCooperativeKernel", note::<3>),
    ("CommandListAppendLaunchKernelWithParameters", note::<4>),
    ("CommandListAppendLaunchKernelWithArguments", note::<6>),
    ("CommandListAppendMemoryCopy", note::<4>),
    ("CommandListAppendMemoryCopyFromContext", note::<5>),
    ("CommandListAppendMemoryCopyRegion", note::<9>),
    ("CommandListAppendMemoryFill", note::<5>),
    ("CommandListAppendImageCopy", note::<3>),
    ("CommandListAppendImageCopyRegion", note::<5>),
    ("CommandListAppendImageCopyToMemory", note::<4>),
    ("CommandListAppendImageCopyFromMemory", note::<4>),
    ("CommandListAppendGraphExt", note::<3>),
];
/// Beyond this many, a call goes without, and a wait that needed it is counted as unresolved.
const MAX_NOTES: usize = 64 << 10;

static IS_ON: AtomicBool = AtomicBool::new(false);
static NOTES: PerProcess<Mutex<Notes>> = PerProcess::empty();

#[derive(Clone, Copy)]
pub struct Handles {
    pub list: u64,
    /// The event that the call signals, or 0.
    pub event: u64,
}

#[derive(Default)]
struct Notes {
    by_thread: FxHashMap<ThreadId, VecDeque<(Nanos, Handles)>>,
    count: usize,
}

/// Must come before PTI starts: tracers run in order, and PTI's swaps a call's event for its own.
/// A tracer costs nothing until PTI switches the tracing layer on.
pub fn install() {
    type Create = unsafe extern "C" fn(*const Description, *mut Handle) -> u32;
    type Register = unsafe extern "C" fn(Handle, u32, Prologue) -> u32;
    type SetEnabled = unsafe extern "C" fn(Handle, bool) -> u32;
    const TRACER: Description = Description::new(1, [0; 4]);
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

/// Either way, earlier notes are forgotten.
pub fn switch(on: bool) {
    IS_ON.store(on, Ordering::SeqCst);
    *lock(NOTES.get_or_init(Mutex::default)) = Notes::default();
}

pub fn is_watched(function: &str) -> bool {
    WATCHED.iter().any(|&(name, _)| Some(name) == function.strip_prefix("ze"))
}

/// What was noted for the watched call that `thread` made at `time`.
pub fn take(thread: ThreadId, time: Interval) -> Option<Handles> {
    // A note is made a little before PTI's start time, and the next a little after its end.
    let middle = time.start.midpoint(time.end);
    let Notes { by_thread, count } = &mut *lock(NOTES.get()?);
    let notes = by_thread.get_mut(&thread)?;
    let made = notes.partition_point(|&(at, _)| at <= middle);
    let latest = notes.drain(..made).next_back();
    *count -= made;
    if notes.is_empty() {
        by_thread.remove(&thread);
    }
    latest.map(|(_, handles)| handles)
}

/// # Safety
/// The call's first parameter is a command list. That at `EVENT`, unless it is 0, is an event.
unsafe extern "C" fn note<const EVENT: usize>(
    parameters: *const *const u64,
    _result: u32,
    _tracer_data: usize,
    _call_data: usize,
) {
    let Some(notes) = NOTES.get().filter(|_| IS_ON.load(Ordering::Relaxed)) else { return };
    // SAFETY: the caller's promise.
    let handles = unsafe {
        Handles { list: **parameters, event: if EVENT == 0 { 0 } else { **parameters.add(EVENT) } }
    };
    os::contain((), || {
        let (thread, now) = (os::thread::current(), clock::now());
        let mut notes = lock(notes);
        if notes.count < MAX_NOTES {
            notes.count += 1;
            notes.by_thread.entry(thread).or_default().push_back((now, handles));
        }
    });
}
