//! What the program's threads are doing in CUDA, as far as finalizing CUPTI depends on it.
//! The callbacks report here from the moment that CUPTI attaches. Nothing here locks.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

use crate::activity::Role;
use crate::os;

const NOBODY: usize = 0;
const SEVERAL: usize = usize::MAX;

/// The thread that has used graphs or changed contexts, in any session so far.
static PILOT: AtomicUsize = AtomicUsize::new(NOBODY);
static THREADS_INSIDE: AtomicU32 = AtomicU32::new(0);
static OPEN_CAPTURES: AtomicU32 = AtomicU32::new(0);
/// Counts subscriptions. A call that outlasts one has no exit.
static WATCH: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The watch in which the thread entered its outermost call, and that call.
    static OUTERMOST: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
}

/// What a call's entry and exit have in common. The driver's side of a runtime call has the
/// same correlation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallId {
    pub domain: u32,
    pub correlation: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pilot {
    Nobody,
    ThisThread,
    Another,
    Several,
}

/// Must be called while no callbacks come.
pub fn begin_watch() {
    WATCH.fetch_add(1, SeqCst);
    THREADS_INSIDE.store(0, SeqCst);
    OPEN_CAPTURES.store(0, SeqCst);
}

#[inline]
pub fn on_entry(call: CallId, role: Role) {
    if matches!(role, Role::LaunchGraph | Role::BeginCapture | Role::ChangeContext) {
        become_pilot();
    }
    if outermost().is_none() {
        os::exit::watch_this_thread();
        OUTERMOST.set(Some((WATCH.load(SeqCst), call)));
        THREADS_INSIDE.fetch_add(1, SeqCst);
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
    THREADS_INSIDE.fetch_sub(1, SeqCst);
    true
}

/// This is the only sign of a capture that began before the watch.
pub fn on_captured_launch() {
    if OPEN_CAPTURES.compare_exchange(0, 1, SeqCst, SeqCst).is_ok() {
        become_pilot();
    }
}

/// Outside any call that we know of, this is the sign of one that began before the watch.
pub fn on_context_change() {
    if outermost().is_none() {
        become_pilot();
    }
}

/// Which subscription this is, counting from 1.
#[inline]
pub fn watch() -> u32 {
    WATCH.load(SeqCst)
}

pub fn is_anyone_inside() -> bool {
    THREADS_INSIDE.load(SeqCst) > 0
}

#[inline]
pub fn is_capturing() -> bool {
    OPEN_CAPTURES.load(SeqCst) > 0
}

pub fn pilot() -> Pilot {
    match PILOT.load(SeqCst) {
        NOBODY => Pilot::Nobody,
        SEVERAL => Pilot::Several,
        thread if thread == this_thread() => Pilot::ThisThread,
        _ => Pilot::Another,
    }
}

fn become_pilot() {
    let this = this_thread();
    let _ = PILOT.fetch_update(SeqCst, SeqCst, |pilot| match pilot {
        NOBODY => Some(this),
        _ => (pilot != this && pilot != SEVERAL).then_some(SEVERAL),
    });
}

#[inline]
fn outermost() -> Option<CallId> {
    OUTERMOST.get().filter(|&(watch, _)| watch == WATCH.load(SeqCst)).map(|(_, call)| call)
}

/// Differs between living threads, and costs no system call.
fn this_thread() -> usize {
    OUTERMOST.with(|slot| std::ptr::from_ref(slot).addr())
}
