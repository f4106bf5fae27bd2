//! Keeps CUPTI's records from going off while a thread is in a call that needs them. We say that
//! such a call is guarded.
//!
//! Copies and fills are always guarded. If the records go off during one, CUPTI can crash the program
//! in the next recording. The likely cause is state that CUPTI keeps in the calling thread, which then
//! makes it take later kernels for parts of that transfer.
//!
//! Once a session has [sampled graphs](super::graph_sampling), launches are guarded too, since their
//! work would be lost.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::call_state::{self, CallId};
use crate::os;

/// New calls are held back for at most this long while those that are under way return.
const LONGEST_DRAIN: Duration = Duration::from_millis(1);
/// A call goes ahead after this long, even if the switching thread has not finished.
const LONGEST_HOLD: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(50);

/// The number of threads that are in a guarded call.
static UNDER_WAY: AtomicU32 = AtomicU32::new(0);
/// Whether new guarded calls have to wait.
static IS_HOLDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The thread's open guarded call, with the subscription in which it began. The outermost call that
    /// `call_state` keeps would not do: a session can switch that call's callbacks off before its
    /// exit.
    static OPEN: Cell<Option<(u32, CallId)>> = const { Cell::new(None) };
}

/// This must be called while no callbacks come. It forgets the calls that outlasted the last
/// subscription, since they get no exit callback.
pub fn begin_subscription() {
    UNDER_WAY.store(0, SeqCst);
}

/// Notes that the calling thread is entering a guarded call. It waits while such calls are held back.
pub fn on_entry(call: CallId) {
    let epoch = call_state::subscription_epoch();
    // A driver call inside a runtime call is the same call.
    if is_open() {
        return;
    }
    UNDER_WAY.fetch_add(1, SeqCst);
    if IS_HOLDING.load(SeqCst) {
        await_release();
    }
    OPEN.set(Some((epoch, call)));
}

/// Sleeps until guarded calls may go ahead. The thread does not count as being in one while it sleeps.
#[cold]
fn await_release() {
    let deadline = Instant::now() + LONGEST_HOLD;
    while IS_HOLDING.load(SeqCst) && Instant::now() < deadline {
        decrement_under_way();
        thread::sleep(POLL);
        UNDER_WAY.fetch_add(1, SeqCst);
    }
}

pub fn on_exit(call: CallId) {
    if OPEN.get() == Some((call_state::subscription_epoch(), call)) {
        OPEN.set(None);
        decrement_under_way();
    }
}

/// Returns whether the calling thread is in a guarded call, and no other thread is.
pub fn is_alone() -> bool {
    is_open() && UNDER_WAY.load(SeqCst) == 1
}

fn is_open() -> bool {
    OPEN.get().is_some_and(|(entered_in, _)| entered_in == call_state::subscription_epoch())
}

fn decrement_under_way() {
    let _ = UNDER_WAY.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

/// This holds new guarded calls back. None is under way while it lives, up to [`LONGEST_HOLD`].
pub struct CallHold(());

/// Waits until no thread is in a guarded call, and holds new ones back. Returns `None` if that takes
/// longer than `timeout`, as it does when a copy is waiting for a long kernel.
pub fn quiesce(timeout: Duration) -> Option<CallHold> {
    let mut hold = None;
    os::poll_until(timeout, || {
        hold = drain();
        hold.is_some()
    });
    hold
}

/// Makes one short try of [`quiesce`]. If it fails, dropping the hold lets new calls go ahead.
fn drain() -> Option<CallHold> {
    IS_HOLDING.store(true, SeqCst);
    let hold = CallHold(());
    let deadline = Instant::now() + LONGEST_DRAIN;
    while UNDER_WAY.load(SeqCst) > 0 {
        if Instant::now() > deadline {
            return None;
        }
        thread::sleep(POLL);
    }
    Some(hold)
}

impl Drop for CallHold {
    fn drop(&mut self) {
        IS_HOLDING.store(false, SeqCst);
    }
}
