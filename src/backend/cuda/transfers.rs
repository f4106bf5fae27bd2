//! Keeps the program's copies and fills apart from the moment at which CUPTI's records go off.
//!
//! CUPTI follows a transfer in several steps, with state in the calling thread. If its records go
//! off between those steps, it takes that thread's later kernels for parts of the transfer. It then
//! frees their timestamps twice, and crashes the program in the next recording.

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
    /// The watch in which the thread entered a transfer, and that call.
    static OPEN: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
}

/// Must be called while no callbacks come. A call that outlasted the last watch has no exit.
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
pub struct Lull(());

/// Returns None if some thread was in a transfer throughout `patience`, as one is that waits for
/// a long kernel.
pub fn await_lull(patience: Duration) -> Option<Lull> {
    let mut lull = None;
    os::within(patience, || {
        lull = drain();
        lull.is_some()
    });
    lull
}

fn drain() -> Option<Lull> {
    IS_HOLDING.store(true, SeqCst);
    let (lull, deadline) = (Lull(()), Instant::now() + LONGEST_DRAIN);
    while UNDER_WAY.load(SeqCst) > 0 {
        if Instant::now() > deadline {
            return None;
        }
        thread::sleep(POLL);
    }
    Some(lull)
}

impl Drop for Lull {
    fn drop(&mut self) {
        IS_HOLDING.store(false, SeqCst);
    }
}
