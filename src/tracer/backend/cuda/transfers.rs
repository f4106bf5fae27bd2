//! Keeps the program's copies and fills apart from the moment at which CUPTI's records go off.
//!
//! If the records go off during a transfer, CUPTI can crash the program in the next recording. The
//! likely cause is state that CUPTI keeps in the calling thread, which then makes it take later
//! kernels for parts of that transfer.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::traffic::{self, CallId};
use crate::os;

/// How long new transfers are held back while those that are under way return.
const LONGEST_DRAIN: Duration = Duration::from_millis(1);
/// A transfer goes ahead after this long, even if the switching thread has not finished.
const LONGEST_HOLD: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(50);

static UNDER_WAY: AtomicU32 = AtomicU32::new(0);
static IS_HOLDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The thread's open transfer, with the subscription in which it began. The outermost call that
    /// `traffic` keeps would not do: a session can switch that call's callbacks off before its exit.
    static OPEN: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
}

/// This must be called while no callbacks come. It forgets the transfers that outlasted the last
/// subscription, since they get no exit callback.
pub fn begin_watch() {
    UNDER_WAY.store(0, SeqCst);
}

pub fn on_entry(call: CallId) {
    let watch = traffic::watch();
    // The driver's side of a runtime call is the same transfer.
    if OPEN.get().is_some_and(|(entered_in, _)| entered_in == watch) {
        return;
    }
    UNDER_WAY.fetch_add(1, SeqCst);
    if IS_HOLDING.load(SeqCst) {
        await_release();
    }
    OPEN.set(Some((watch, call)));
}

#[cold]
fn await_release() {
    let deadline = Instant::now() + LONGEST_HOLD;
    while IS_HOLDING.load(SeqCst) && Instant::now() < deadline {
        count_out();
        thread::sleep(POLL);
        UNDER_WAY.fetch_add(1, SeqCst);
    }
}

pub fn on_exit(call: CallId) {
    if OPEN.get() == Some((traffic::watch(), call)) {
        OPEN.set(None);
        count_out();
    }
}

fn count_out() {
    let _ = UNDER_WAY.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

/// No transfer is under way for as long as this lives.
pub struct Quiescence(());

/// Waits until no thread is in a transfer, and holds new ones back. Returns None if that takes
/// longer than `patience`, as it does when a copy is waiting for a long kernel.
pub fn quiesce(patience: Duration) -> Option<Quiescence> {
    let mut quiescence = None;
    os::within(patience, || {
        quiescence = drain();
        quiescence.is_some()
    });
    quiescence
}

fn drain() -> Option<Quiescence> {
    IS_HOLDING.store(true, SeqCst);
    let (quiescence, deadline) = (Quiescence(()), Instant::now() + LONGEST_DRAIN);
    while UNDER_WAY.load(SeqCst) > 0 {
        if Instant::now() > deadline {
            return None;
        }
        thread::sleep(POLL);
    }
    Some(quiescence)
}

impl Drop for Quiescence {
    fn drop(&mut self) {
        IS_HOLDING.store(false, SeqCst);
    }
}
