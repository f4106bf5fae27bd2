//! Lets each launching thread tell the sampler when it last launched, and whether it is in a call.
//!
//! This is the only part of the sampler that runs on the program's threads. A call costs two or
//! three stores to the thread's own cache line.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::os;
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Interval, MILLISECOND, Nanos, Role, ThreadId};

/// At most this many launching threads are sampled at a time.
const MAX_LAUNCHERS: usize = 32;
/// A call this long explains the time that it took, so a stall can begin only after it.
const LONG_CALL: Nanos = MILLISECOND;

static IS_NOTING: AtomicBool = AtomicBool::new(false);
static LAUNCHERS: PerProcess<Launchers> = PerProcess::empty();

/// The threads of this process that have launched work.
pub struct Launchers {
    slots: [LauncherSlot; MAX_LAUNCHERS],
    /// The threads that found no free slot share this one. They end stalls, but are not sampled.
    overflow: LauncherSlot,
}

#[derive(Default)]
#[repr(align(128))]
struct LauncherSlot {
    /// The id of the slot's thread, or 0 if the slot is free.
    thread: AtomicU32,
    /// When the thread entered the call that it is in, or 0 if it is in none.
    in_call_since: AtomicU64,
    /// When the thread last returned from a launch or from a long call.
    last_progress: AtomicU64,
}

/// What the launching threads have noted, all together.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When any of them last returned from a launch or from a long call, or 0 if none has yet.
    pub last: Nanos,
    /// When the latest of the calls that have not returned began, or 0 if all have.
    pub in_call_since: Nanos,
}

thread_local! {
    /// The thread's slot. The table is kept too, since a forked child has a table of its own.
    static OWN: Cell<Option<(&'static Launchers, &'static LauncherSlot)>> = const { Cell::new(None) };
    static FREE_AT_EXIT: FreeAtExit = const { FreeAtExit };
}

/// Frees the thread's slot when the thread ends.
struct FreeAtExit;

impl Drop for FreeAtExit {
    fn drop(&mut self) {
        if let Some((_, slot)) = OWN.take() {
            slot.in_call_since.store(0, Relaxed);
            slot.thread.store(0, Relaxed);
        }
    }
}

pub fn start_noting() -> &'static Launchers {
    IS_NOTING.store(true, Relaxed);
    LAUNCHERS.get_or_init(Launchers::new)
}

pub fn stop_noting() {
    IS_NOTING.store(false, Relaxed);
}

/// Notes that the calling thread has entered a GPU call at `start`.
#[inline]
pub fn on_call_begin(start: Nanos) {
    if IS_NOTING.load(Relaxed)
        && let Some((_, slot)) = OWN.get()
    {
        slot.in_call_since.store(start, Relaxed);
    }
}

/// Notes that the calling thread is returning from a GPU call that took `time`.
#[inline]
pub fn on_call_end(role: Role, time: Interval) {
    if !IS_NOTING.load(Relaxed) {
        return;
    }
    let Some(launchers) = LAUNCHERS.get() else { return };
    let slot = match OWN.get() {
        Some((table, slot)) if ptr::eq(table, launchers) => slot,
        _ if role.launches() => launchers.claim_slot(),
        _ => return,
    };
    if role.launches() || time.duration() >= LONG_CALL {
        slot.last_progress.store(time.end, Relaxed);
    }
    slot.in_call_since.store(0, Relaxed);
}

impl Launchers {
    fn new() -> Self {
        Self {
            slots: std::array::from_fn(|_| LauncherSlot::default()),
            overflow: Default::default(),
        }
    }

    #[cold]
    fn claim_slot(&'static self) -> &'static LauncherSlot {
        // A thread whose destructors have run cannot keep a slot, since nothing would free it.
        if FREE_AT_EXIT.try_with(|_| ()).is_err() {
            return &self.overflow;
        }
        let id = os::thread::current().0;
        let claim =
            |slot: &&LauncherSlot| slot.thread.compare_exchange(0, id, Relaxed, Relaxed).is_ok();
        let slot = self.slots.iter().find(claim).unwrap_or(&self.overflow);
        OWN.set(Some((self, slot)));
        slot
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadId> {
        self.slots.iter().map(|slot| slot.thread.load(Relaxed)).filter(|&id| id != 0).map(ThreadId)
    }

    pub fn progress(&self) -> Progress {
        let slots = self.slots.iter().chain([&self.overflow]);
        slots.fold(Progress::default(), |all, slot| Progress {
            last: all.last.max(slot.last_progress.load(Relaxed)),
            in_call_since: all.in_call_since.max(slot.in_call_since.load(Relaxed)),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn threads_beyond_the_limit_share_a_slot_and_ended_threads_free_theirs() {
        let launchers: &Launchers = Box::leak(Box::new(Launchers::new()));
        let barrier = &Barrier::new(MAX_LAUNCHERS + 3);
        thread::scope(|scope| {
            let launch = || {
                launchers.claim_slot().last_progress.store(7, Relaxed);
                barrier.wait();
                barrier.wait();
            };
            let threads = Vec::from_iter((0..MAX_LAUNCHERS + 2).map(|_| scope.spawn(launch)));
            barrier.wait();
            assert_eq!(launchers.threads().count(), MAX_LAUNCHERS);
            barrier.wait();
            // Unlike the end of the scope, a join waits for the thread's destructors.
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
        assert_eq!((launchers.threads().count(), launchers.progress().last), (0, 7));
    }
}
