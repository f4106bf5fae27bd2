//! Finalizes CUPTI after the last session, which is the only way to stop paying for it.
//!
//! `cuptiFinalize` waits for the GPU, stops other threads' calls meanwhile, and
//! races with threads that are inside CUPTI. So it runs only in a quiet moment:
//! at the exit of a call, in a program whose threads take turns with CUDA, or
//! on the worker if the program makes no calls at all. If no such moment comes,
//! CUPTI stays attached. Nobody ever waits for the program.
//!
//! ```text
//! Off --watch--> Watching --one thread wins--> Finalizing --> Finalized
//!  ^                |
//!  +--- withdraw ---+   (a new session, or no quiet moment)
//! ```

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::SeqCst};

use super::cupti::{Cupti, Subscriber};
use crate::activity::{MILLISECOND, Nanos, SECOND};
use crate::os::{self, clock, lock};

/// How long one thread must have been the only caller.
const ALONE: Nanos = MILLISECOND;
/// How long without any call before the program counts as idle, and without
/// two calls at once before its threads count as taking turns.
const QUIET: Nanos = 20 * MILLISECOND;
const GIVE_UP: Nanos = SECOND;

const OFF: u8 = 0;
const WATCHING: u8 = 1;
const FINALIZING: u8 = 2;
const FINALIZED: u8 = 3;

static STATE: AtomicU8 = AtomicU8::new(OFF);
/// Only the thread that wins the right to finalize takes this.
static SUBSCRIBER: Mutex<Option<Subscriber>> = Mutex::new(None);
static WATCHING_SINCE: AtomicU64 = AtomicU64::new(0);
static THREADS_INSIDE: AtomicU32 = AtomicU32::new(0);
static LAST_CALL: AtomicU64 = AtomicU64::new(0);
/// Whether two threads were inside CUDA at once during this watch.
static HAS_OVERLAPPED: AtomicBool = AtomicBool::new(false);
static LAST_CALLER: AtomicU64 = AtomicU64::new(0);
static SAME_CALLER_SINCE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// How deep in CUDA calls the thread is, and during which watch that was counted.
    static DEPTH: Cell<(u32, Nanos)> = const { Cell::new((0, 0)) };
}

pub enum Progress {
    Waiting,
    Finalized,
    /// No quiet moment came, and the watch was withdrawn.
    Busy,
}

/// Starts looking for a quiet moment. `subscriber` has to get every call from here on.
pub fn watch(subscriber: Subscriber) {
    let now = clock::now();
    *lock(&SUBSCRIBER) = Some(subscriber);
    THREADS_INSIDE.store(0, SeqCst);
    HAS_OVERLAPPED.store(false, SeqCst);
    for time in [&WATCHING_SINCE, &LAST_CALL, &SAME_CALLER_SINCE] {
        time.store(now, SeqCst);
    }
    STATE.store(WATCHING, SeqCst);
}

#[inline]
pub fn is_watching() -> bool {
    STATE.load(SeqCst) == WATCHING
}

/// Ends the watch, unless a thread is finalizing. Returns whether the subscription still stands.
pub fn withdraw() -> Result<bool, StillFinalizing> {
    match STATE.compare_exchange(WATCHING, OFF, SeqCst, SeqCst) {
        Err(FINALIZING) => Err(StillFinalizing),
        Err(FINALIZED) => Ok(false),
        _ => Ok(true),
    }
}

pub struct StillFinalizing;

/// Called by the worker until the answer is not `Waiting`.
pub fn poll(cupti: &Cupti) -> Progress {
    let now = clock::now();
    if THREADS_INSIDE.load(SeqCst) == 0 && now.saturating_sub(LAST_CALL.load(SeqCst)) > QUIET {
        finalize_if_first(cupti);
    }
    let is_hopeless = HAS_OVERLAPPED.load(SeqCst) || now - WATCHING_SINCE.load(SeqCst) > GIVE_UP;
    if STATE.load(SeqCst) == FINALIZED {
        Progress::Finalized
    } else if is_hopeless && matches!(withdraw(), Ok(true)) {
        Progress::Busy
    } else {
        Progress::Waiting
    }
}

/// Called on a program's thread as it enters or leaves any CUDA call.
pub fn on_call(cupti: &Cupti, is_exit: bool) {
    let now = clock::now();
    let watch = WATCHING_SINCE.load(SeqCst);
    let thread = DEPTH.with(|depth| std::ptr::from_ref(depth).addr() as u64);
    LAST_CALL.store(now, SeqCst);
    if LAST_CALLER.swap(thread, SeqCst) != thread {
        SAME_CALLER_SINCE.store(now, SeqCst);
    }
    let depth = Some(DEPTH.get())
        .filter(|&(_, counted_in)| counted_in == watch)
        .map_or(0, |(depth, _)| depth);
    DEPTH.set((if is_exit { depth.saturating_sub(1) } else { depth + 1 }, watch));
    match (is_exit, depth) {
        (false, 0) if THREADS_INSIDE.fetch_add(1, SeqCst) > 0 => {
            HAS_OVERLAPPED.store(true, SeqCst);
        }
        (true, 1) => {
            let was_last_inside = THREADS_INSIDE.fetch_sub(1, SeqCst) == 1;
            let is_alone = now.saturating_sub(SAME_CALLER_SINCE.load(SeqCst)) >= ALONE;
            if was_last_inside && is_alone && now.saturating_sub(watch) > QUIET {
                finalize_if_first(cupti);
            }
        }
        _ => {}
    }
}

fn finalize_if_first(cupti: &Cupti) {
    if HAS_OVERLAPPED.load(SeqCst)
        || STATE.compare_exchange(WATCHING, FINALIZING, SeqCst, SeqCst).is_err()
    {
        return;
    }
    let subscriber = lock(&SUBSCRIBER).take();
    let unsubscribed = subscriber.map_or(Ok(()), |subscriber| cupti.unsubscribe(subscriber));
    if let Err(error) = unsubscribed.and_then(|()| cupti.finalize()) {
        os::warn(&format!("CUPTI stays attached: {error}"));
    }
    STATE.store(FINALIZED, SeqCst);
}
