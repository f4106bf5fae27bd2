//! Tracks what the program's threads are doing in CUDA, as far as it decides whether CUPTI can be
//! finalized safely. The callbacks report here from the moment that CUPTI attaches. All the state
//! is in atomics and thread-locals, so that they need no lock.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use super::guarded_calls;
use crate::os;
use crate::trace::activity::Role;

const NOBODY: usize = 0;
const SEVERAL: usize = usize::MAX;

/// The thread that has launched or captured graphs in any session so far, or `NOBODY`, or
/// `SEVERAL`.
static GRAPH_THREAD: AtomicUsize = AtomicUsize::new(NOBODY);
static HAS_CHANGED_CONTEXTS: AtomicBool = AtomicBool::new(false);
/// The number of threads that are inside a CUDA call. It is split into shards, since threads that
/// launch side by side would fight over one cache line.
static THREADS_IN_CUDA: [CounterShard; 32] = [const { CounterShard(AtomicU32::new(0)) }; 32];
static SHARDS_ASSIGNED: AtomicUsize = AtomicUsize::new(0);
static HAS_BEEN_CALLED: AtomicBool = AtomicBool::new(false);
static OPEN_CAPTURES: AtomicU32 = AtomicU32::new(0);
/// This number grows each time that we subscribe to CUPTI. A call that was entered under an older
/// value never gets its exit callback.
static SUBSCRIPTION_EPOCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The thread's outermost open call, with the subscription epoch in which it was entered.
    static OUTERMOST: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
    static OWN_SHARD: &'static CounterShard =
        &THREADS_IN_CUDA[SHARDS_ASSIGNED.fetch_add(1, SeqCst) % THREADS_IN_CUDA.len()];
}

/// One shard of a counter, on a cache line of its own.
#[repr(align(128))]
struct CounterShard(AtomicU32);

/// Identifies a call, so that its exit can be matched with its entry. The domain is needed because
/// a driver call inside a runtime call has the same correlation id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallId {
    pub domain: u32,
    pub correlation: u32,
}

/// Which threads have used graphs, from the point of view of the thread that asks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GraphUser {
    Nobody,
    ThisThread,
    Another,
    Several,
}

/// Starts a new subscription epoch, and forgets the calls and captures that were open. It must be
/// called while no callbacks can come.
pub fn begin_subscription() {
    SUBSCRIPTION_EPOCH.fetch_add(1, SeqCst);
    for shard in &THREADS_IN_CUDA {
        shard.0.store(0, SeqCst);
    }
    OPEN_CAPTURES.store(0, SeqCst);
    guarded_calls::begin_subscription();
}

/// Notes that the calling thread is entering a CUDA function.
#[inline]
pub fn on_entry(call: CallId, role: Role) {
    match role {
        Role::LaunchGraph | Role::BeginCapture => note_graph_use(),
        Role::ChangeContext => on_context_change(),
        _ => {}
    }
    if outermost().is_none() {
        os::exit::watch_this_thread();
        OUTERMOST.set(Some((subscription_epoch(), call)));
        OWN_SHARD.with(|shard| shard.0.fetch_add(1, SeqCst));
        if !has_been_called() {
            HAS_BEEN_CALLED.store(true, SeqCst);
        }
    }
}

/// Notes that a CUDA function is returning `status`. Returns whether it was the thread's outermost
/// call, so that the thread is now leaving CUDA.
#[inline]
pub fn on_exit(call: CallId, role: Role, status: u32) -> bool {
    // A capture also ends when ending it fails with one of these errors.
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
    OWN_SHARD.with(|shard| shard.0.fetch_sub(1, SeqCst));
    true
}

/// Notes that a launch was captured into a graph. This is the only sign of a capture that began
/// before we subscribed.
pub fn on_captured_launch() {
    if OPEN_CAPTURES.compare_exchange(0, 1, SeqCst, SeqCst).is_ok() {
        note_graph_use();
    }
}

/// Notes a new context. Every program makes one as it starts, so that does not count as a change of
/// contexts. It does count if we came late: in a later subscription, or in a call whose entry we
/// did not see.
pub fn on_context_created() {
    if outermost().is_none() || subscription_epoch() > 1 {
        on_context_change();
    }
}

pub fn on_context_change() {
    HAS_CHANGED_CONTEXTS.store(true, SeqCst);
}

pub fn has_changed_contexts() -> bool {
    HAS_CHANGED_CONTEXTS.load(SeqCst)
}

/// Returns the number of the current subscription, counting from 1.
#[inline]
pub fn subscription_epoch() -> u32 {
    SUBSCRIPTION_EPOCH.load(SeqCst)
}

/// Returns whether any thread has entered CUDA since [`reset_has_been_called`].
#[inline]
pub fn has_been_called() -> bool {
    HAS_BEEN_CALLED.load(SeqCst)
}

pub fn reset_has_been_called() {
    HAS_BEEN_CALLED.store(false, SeqCst);
}

pub fn is_any_thread_in_cuda() -> bool {
    THREADS_IN_CUDA.iter().any(|shard| shard.0.load(SeqCst) > 0)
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

fn note_graph_use() {
    let this = this_thread();
    let _ = GRAPH_THREAD.fetch_update(SeqCst, SeqCst, |user| match user {
        NOBODY => Some(this),
        _ if user == this || user == SEVERAL => None,
        _ => Some(SEVERAL),
    });
}

/// Returns the thread's outermost open call, unless it was entered under an earlier subscription.
#[inline]
fn outermost() -> Option<CallId> {
    let (entered_in, call) = OUTERMOST.get()?;
    if entered_in == subscription_epoch() { Some(call) } else { None }
}

/// Returns a number that differs between living threads, and that costs no system call.
fn this_thread() -> usize {
    OUTERMOST.with(|slot| std::ptr::from_ref(slot).addr())
}
