//! Lets the program's own profiler have CUPTI, even in the middle of our session.
//!
//! CUPTI refuses a second subscriber, and the profilers of PyTorch and JAX never try again once
//! they were refused. CUPTI does not tell us of such a try. So from our first session on, we
//! intercept the few functions with which a tool takes or leaves CUPTI.
#![allow(unsafe_code)]

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use super::cupti::{Cupti, Handle};
use super::sharing::SubscriberParameters;
use super::{kineto, lifecycle};
use crate::os::log::log;
use crate::os::redirect::{Redirection, redirect};
use crate::os::{self, thread};
use crate::trace::activity::{Nanos, SECOND};

/// These libraries have a profiler that may have looked the functions up before our first session.
const PROFILERS: [&str; 3] = ["libtorch_cpu.so", "xla_cuda_plugin.so", "libproton.so"];
/// We wait this long after the last call that we see from a tool, since it goes on collecting its
/// records for a moment.
const QUIET_TIME: Nanos = SECOND;

/// These hold the addresses of CUPTI's own functions. They are not `PerProcess`, since a forked
/// child inherits the redirections.
static SUBSCRIBE: AtomicUsize = AtomicUsize::new(0);
static SUBSCRIBE_V2: AtomicUsize = AtomicUsize::new(0);
static REGISTER_BUFFERS: AtomicUsize = AtomicUsize::new(0);
static REGISTER_CLOCK: AtomicUsize = AtomicUsize::new(0);
static UNSUBSCRIBE: AtomicUsize = AtomicUsize::new(0);
static FINALIZE: AtomicUsize = AtomicUsize::new(0);

/// The time at which a tool last called one of the intercepted functions.
static LAST_CALL: AtomicU64 = AtomicU64::new(0);
static HAS_UNSUBSCRIBED: AtomicBool = AtomicBool::new(false);
static MUST_STAY_ATTACHED: AtomicBool = AtomicBool::new(false);

/// Redirects other tools' calls of CUPTI to the functions below. Later calls of this function do
/// nothing.
pub fn intercept_cupti(cupti: &Cupti) {
    static IS_INTERCEPTING: AtomicBool = AtomicBool::new(false);
    if IS_INTERCEPTING.swap(true, SeqCst) {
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
    // SAFETY: each of our functions has the signature of the one that it replaces, and neither
    // library is ever unloaded.
    if let Err(error) = unsafe { redirect(&redirections, &PROFILERS) } {
        log!(DEBUG, "the program's own profiler may find CUPTI taken: {error}");
    }
}

/// Returns whether the tool that last took CUPTI has stopped recording.
pub fn has_finished(now: Nanos) -> bool {
    LAST_CALL.load(SeqCst) + QUIET_TIME < now
        && (HAS_UNSUBSCRIBED.load(SeqCst) || kineto::is_idle())
}

/// Makes other tools' calls of `cuptiFinalize` do nothing. From now on, graphs may be launched with
/// CUPTI attached and its records off. They would fault on the GPU if another tool finalized CUPTI,
/// as JAX's profiler does when it stops.
pub fn keep_cupti_attached() {
    MUST_STAY_ATTACHED.store(true, SeqCst);
}

fn note_call(is_leaving: bool) {
    LAST_CALL.store(os::clock::now(), SeqCst);
    HAS_UNSUBSCRIBED.store(is_leaving, SeqCst);
}

/// Frees CUPTI for the tool that is calling, unless the call is our own.
fn give_way(other_can_share: bool) {
    if thread::is_ours() {
        return;
    }
    note_call(false);
    os::catch_panic((), || {
        let _borrowed = thread::Borrowed::this_thread();
        lifecycle::give_way(other_can_share);
    });
}

/// Returns the CUPTI function whose address is stored in `address`.
///
/// # Safety
/// `F` is the type of that function, and [`intercept_cupti`] has stored its address.
unsafe fn original<F>(address: &AtomicUsize) -> F {
    // SAFETY: the address is that of a function of type `F`. `intercept_cupti` stores it before it
    // redirects any call to us.
    unsafe { mem::transmute_copy(&std::ptr::with_exposed_provenance::<()>(address.load(SeqCst))) }
}

unsafe extern "C" fn subscribe(handle: Handle, callback: Handle, data: Handle) -> u32 {
    give_way(false);
    // SAFETY: this is the signature of CUPTI's function, and it gets the other tool's arguments
    // unchanged.
    unsafe { original::<unsafe extern "C" fn(_, _, _) -> u32>(&SUBSCRIBE)(handle, callback, data) }
}

unsafe extern "C" fn subscribe_v2(
    handle: Handle,
    callback: Handle,
    data: Handle,
    parameters: *const SubscriberParameters,
) -> u32 {
    // SAFETY: `parameters` is null or valid, as CUPTI requires of the other tool. This is the
    // signature of CUPTI's function, and it gets the arguments unchanged.
    unsafe {
        give_way(SubscriberParameters::allow_others(parameters));
        let function = original::<unsafe extern "C" fn(_, _, _, _) -> u32>(&SUBSCRIBE_V2);
        function(handle, callback, data, parameters)
    }
}

unsafe extern "C" fn register_buffers(request: Handle, complete: Handle) -> u32 {
    give_way(false);
    // SAFETY: this is the signature of CUPTI's function, and it gets the other tool's arguments
    // unchanged.
    unsafe { original::<unsafe extern "C" fn(_, _) -> u32>(&REGISTER_BUFFERS)(request, complete) }
}

unsafe extern "C" fn register_clock(clock: Handle) -> u32 {
    give_way(false);
    // SAFETY: this is the signature of CUPTI's function, and it gets the other tool's argument
    // unchanged.
    unsafe { original::<unsafe extern "C" fn(_) -> u32>(&REGISTER_CLOCK)(clock) }
}

/// Tools call this function and [`finalize`] from CUPTI's callbacks, so neither may take a lock of
/// ours.
unsafe extern "C" fn unsubscribe(handle: Handle) -> u32 {
    note_call(true);
    // SAFETY: this is the signature of CUPTI's function, and it gets the other tool's argument
    // unchanged.
    unsafe { original::<unsafe extern "C" fn(_) -> u32>(&UNSUBSCRIBE)(handle) }
}

unsafe extern "C" fn finalize() -> u32 {
    note_call(true);
    if MUST_STAY_ATTACHED.load(SeqCst) {
        return 0;
    }
    // SAFETY: this is the signature of `cuptiFinalize`, which takes no arguments.
    unsafe { original::<unsafe extern "C" fn() -> u32>(&FINALIZE)() }
}
