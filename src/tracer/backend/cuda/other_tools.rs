//! Lets the program's own profiler have CUPTI, even in the middle of our session.
//!
//! CUPTI refuses a second subscriber, and the profilers of PyTorch and JAX never try again once
//! they were refused. CUPTI does not tell us of such a try. So from our first session on, the few
//! functions with which a tool takes or leaves CUPTI lead here first.
#![allow(unsafe_code)]

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use super::cupti::{Cupti, Handle};
use super::sharing::Parameters;
use super::{kineto, lifecycle};
use crate::os::log::log;
use crate::os::redirect::{Redirection, redirect};
use crate::os::{self, thread};
use crate::trace::activity::{Nanos, SECOND};

/// The libraries with a profiler that may have looked these functions up before our first session.
const PROFILERS: [&str; 3] = ["libtorch_cpu.so", "xla_cuda_plugin.so", "libproton.so"];
/// A tool goes on taking its records for a moment after its last call that we see.
const QUIET_TIME: Nanos = SECOND;

/// CUPTI's own functions. They are not per process, since a forked child inherits the redirections.
static SUBSCRIBE: AtomicUsize = AtomicUsize::new(0);
static SUBSCRIBE_V2: AtomicUsize = AtomicUsize::new(0);
static REGISTER_BUFFERS: AtomicUsize = AtomicUsize::new(0);
static REGISTER_CLOCK: AtomicUsize = AtomicUsize::new(0);
static UNSUBSCRIBE: AtomicUsize = AtomicUsize::new(0);
static FINALIZE: AtomicUsize = AtomicUsize::new(0);

static LAST_CALL: AtomicU64 = AtomicU64::new(0);
static HAS_UNSUBSCRIBED: AtomicBool = AtomicBool::new(false);
static MUST_STAY_ATTACHED: AtomicBool = AtomicBool::new(false);

/// Only the first call acts.
pub fn watch(cupti: &Cupti) {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, SeqCst) {
        return;
    }
    let functions: [(&str, &AtomicUsize, *const ()); 6] = [
        ("cuptiSubscribe", &SUBSCRIBE, subscribe as _),
        ("cuptiSubscribe_v2", &SUBSCRIBE_V2, subscribe_v2 as _),
        ("cuptiActivityRegisterCallbacks", &REGISTER_BUFFERS, register_buffers as _),
        ("cuptiActivityRegisterTimestampCallback", &REGISTER_CLOCK, register_clock as _),
        ("cuptiUnsubscribe", &UNSUBSCRIBE, unsubscribe as _),
        ("cuptiFinalize", &FINALIZE, finalize as _),
    ];
    let mut redirections = Vec::new();
    for (name, original, ours) in functions {
        if let Some(from) = cupti.address_of(name) {
            original.store(from, SeqCst);
            redirections.push(Redirection { from, to: ours.expose_provenance() });
        }
    }
    // SAFETY: each of ours has the signature of CUPTI's, and neither library is ever unloaded.
    if let Err(error) = unsafe { redirect(&redirections, &PROFILERS) } {
        log!(DEBUG, "the program's own profiler may find CUPTI taken: {error}");
    }
}

/// Whether the tool that last took CUPTI has stopped recording.
pub fn has_finished(now: Nanos) -> bool {
    LAST_CALL.load(SeqCst) + QUIET_TIME < now
        && (HAS_UNSUBSCRIBED.load(SeqCst) || kineto::is_idle())
}

/// From now on graphs may be launched with CUPTI attached and its records off. They would fault on
/// the GPU if another tool finalized CUPTI, as JAX's profiler does when it stops.
pub fn keep_cupti_attached() {
    MUST_STAY_ATTACHED.store(true, SeqCst);
}

fn note_call(is_leaving: bool) {
    LAST_CALL.store(os::clock::now(), SeqCst);
    HAS_UNSUBSCRIBED.store(is_leaving, SeqCst);
}

fn give_way(other_can_share: bool) {
    if thread::is_ours() {
        return;
    }
    note_call(false);
    os::contain((), || {
        let _borrowed = thread::Borrowed::this_thread();
        lifecycle::give_way(other_can_share);
    });
}

/// # Safety
/// `F` is the type of the function that `watch` stored.
unsafe fn original<F>(address: &AtomicUsize) -> F {
    // SAFETY: the caller's promise. Nothing leads to our functions before `watch` has stored it.
    unsafe { mem::transmute_copy(&std::ptr::with_exposed_provenance::<()>(address.load(SeqCst))) }
}

unsafe extern "C" fn subscribe(handle: Handle, callback: Handle, data: Handle) -> u32 {
    give_way(false);
    // SAFETY: the other tool's arguments are passed on as they are.
    unsafe { original::<unsafe extern "C" fn(_, _, _) -> u32>(&SUBSCRIBE)(handle, callback, data) }
}

unsafe extern "C" fn subscribe_v2(
    handle: Handle,
    callback: Handle,
    data: Handle,
    parameters: *const Parameters,
) -> u32 {
    // SAFETY: the other tool's arguments are as CUPTI wants them, and are passed on as they are.
    unsafe {
        give_way(Parameters::allow_others(parameters));
        let function = original::<unsafe extern "C" fn(_, _, _, _) -> u32>(&SUBSCRIBE_V2);
        function(handle, callback, data, parameters)
    }
}

unsafe extern "C" fn register_buffers(request: Handle, complete: Handle) -> u32 {
    give_way(false);
    // SAFETY: the other tool's arguments are passed on as they are.
    unsafe { original::<unsafe extern "C" fn(_, _) -> u32>(&REGISTER_BUFFERS)(request, complete) }
}

unsafe extern "C" fn register_clock(clock: Handle) -> u32 {
    give_way(false);
    // SAFETY: the other tool's argument is passed on as it is.
    unsafe { original::<unsafe extern "C" fn(_) -> u32>(&REGISTER_CLOCK)(clock) }
}

/// Tools call this and the next from CUPTI's callbacks, so neither may take a lock of ours.
unsafe extern "C" fn unsubscribe(handle: Handle) -> u32 {
    note_call(true);
    // SAFETY: the other tool's argument is passed on as it is.
    unsafe { original::<unsafe extern "C" fn(_) -> u32>(&UNSUBSCRIBE)(handle) }
}

unsafe extern "C" fn finalize() -> u32 {
    note_call(true);
    if MUST_STAY_ATTACHED.load(SeqCst) {
        return 0;
    }
    // SAFETY: it takes no arguments.
    unsafe { original::<unsafe extern "C" fn() -> u32>(&FINALIZE)() }
}
