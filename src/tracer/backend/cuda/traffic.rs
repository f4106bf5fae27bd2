//! What the program's threads are doing in CUDA, as far as finalizing CUPTI depends on it.
//! The callbacks report here from the moment that CUPTI attaches. Nothing here locks.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use super::transfers;
use crate::os;
use crate::trace::activity::Role;

const NOBODY: usize = 0;
const SEVERAL: usize = usize::MAX;

/// The thread that has launched or captured graphs, in any session so far.
static GRAPH_THREAD: AtomicUsize = AtomicUsize::new(NOBODY);
static HAS_CHANGED_CONTEXTS: AtomicBool = AtomicBool::new(false);
/// In parts, since threads that launch side by side would fight over one cache line.
static THREADS_INSIDE: [Part; 32] = [const { Part(AtomicU32::new(0)) }; 32];
static PARTS_GIVEN_OUT: AtomicUsize = AtomicUsize::new(0);
static HAS_BEEN_CALLED: AtomicBool = AtomicBool::new(false);
static OPEN_CAPTURES: AtomicU32 = AtomicU32::new(0);
/// Counts subscriptions. A call that outlasts one has no exit.
static WATCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The watch in which the thread entered its outermost call, and that call.
    static OUTERMOST: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
    static OWN_PART: &'static Part =
        &THREADS_INSIDE[PARTS_GIVEN_OUT.fetch_add(1, SeqCst) % THREADS_INSIDE.len()];
}

#[repr(align(128))]
struct Part(AtomicU32);

/// What a call's entry and exit have in common. The driver's side of a runtime call has the
/// same correlation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallId {
    pub domain: u32,
    pub correlation: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GraphUser {
    Nobody,
    ThisThread,
    Another,
    Several,
}

/// Must be called while no callbacks come.
pub fn begin_watch() {
    WATCH.fetch_add(1, SeqCst);
    THREADS_INSIDE.iter().for_each(|part| part.0.store(0, SeqCst));
    OPEN_CAPTURES.store(0, SeqCst);
    transfers::begin_watch();
}

#[inline]
pub fn on_entry(call: CallId, role: Role) {
    match role {
        Role::LaunchGraph | Role::BeginCapture => use_graphs(),
        Role::ChangeContext => on_context_change(),
        _ => {}
    }
    if outermost().is_none() {
        os::exit::watch_this_thread();
        OUTERMOST.set(Some((watch(), call)));
        OWN_PART.with(|part| part.0.fetch_add(1, SeqCst));
        if !has_been_called() {
            HAS_BEEN_CALLED.store(true, SeqCst);
        }
    }
}

/// Returns whether the thread has now left CUDA.
#[inline]
pub fn on_exit(call: CallId, role: Role, status: u32) -> bool {
    const INVALIDATED: u32 = 901;
    const UNJOINED: u32 = 904;
    if outermost() != Some(call) {
        return false;
    }
    match (role, status) {
        (Role::BeginCapture, 0) => _ = OPEN_CAPTURES.fetch_add(1, SeqCst),
        (Role::EndCapture, 0 | INVALIDATED | UNJOINED) => {
            _ = OPEN_CAPTURES.fetch_update(SeqCst, SeqCst, |open| open.checked_sub(1));
        }
        _ => {}
    }
    OUTERMOST.set(None);
    OWN_PART.with(|part| part.0.fetch_sub(1, SeqCst));
    true
}

/// This is the only sign of a capture that began before the watch.
pub fn on_captured_launch() {
    if OPEN_CAPTURES.compare_exchange(0, 1, SeqCst, SeqCst).is_ok() {
        use_graphs();
    }
}

/// Every program makes a context as it starts. That is no change, unless we come late to it.
pub fn on_context_created() {
    if outermost().is_none() || watch() > 1 {
        on_context_change();
    }
}

pub fn on_context_change() {
    HAS_CHANGED_CONTEXTS.store(true, SeqCst);
}

pub fn has_changed_contexts() -> bool {
    HAS_CHANGED_CONTEXTS.load(SeqCst)
}

/// Which subscription this is, counting from 1.
#[inline]
pub fn watch() -> u32 {
    WATCH.load(SeqCst)
}

/// Whether CUDA has been entered since [`forget_calls`].
#[inline]
pub fn has_been_called() -> bool {
    HAS_BEEN_CALLED.load(SeqCst)
}

pub fn forget_calls() {
    HAS_BEEN_CALLED.store(false, SeqCst);
}

pub fn is_anyone_inside() -> bool {
    THREADS_INSIDE.iter().any(|part| part.0.load(SeqCst) > 0)
}

#[inline]
pub fn is_capturing() -> bool {
    OPEN_CAPTURES.load(SeqCst) > 0
}

pub fn graph_user() -> GraphUser {
    match GRAPH_THREAD.load(SeqCst) {
        NOBODY => GraphUser::Nobody,
        SEVERAL => GraphUser::Several,
        thread if thread == this_thread() => GraphUser::ThisThread,
        _ => GraphUser::Another,
    }
}

fn use_graphs() {
    let this = this_thread();
    let _ = GRAPH_THREAD.fetch_update(SeqCst, SeqCst, |user| match user {
        NOBODY => Some(this),
        _ => (user != this && user != SEVERAL).then_some(SEVERAL),
    });
}

#[inline]
fn outermost() -> Option<CallId> {
    OUTERMOST.get().filter(|&(entered_in, _)| entered_in == watch()).map(|(_, call)| call)
}

/// Differs between living threads, and costs no system call.
fn this_thread() -> usize {
    OUTERMOST.with(|slot| std::ptr::from_ref(slot).addr())
}
