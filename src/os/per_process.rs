//! Global state that a forked child does not inherit.
//!
//! A child has none of its parent's threads, so a lock that one of them held stays locked for
//! good. That goes for the locks inside `OnceLock` and `LazyLock` too, so our statics use
//! [`PerProcess`] instead.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};

/// How many forks lie between this process and the one that loaded us.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A value that is set once in each process. Unlike `OnceLock` it never waits, and a forked child
/// finds it empty.
pub struct PerProcess<T: 'static>(AtomicPtr<WithGeneration<T>>, PhantomData<&'static T>);

/// A value, with the [`GENERATION`] of the process that made it.
struct WithGeneration<T> {
    generation: u32,
    value: T,
}

impl<T: Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        Self::value_if_current(self.0.load(Ordering::Acquire))
    }

    /// Returns the value, making it if need be. Racing threads may each call `make`, but only one
    /// result is kept, and they all get that one.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &'static T {
        let found = self.0.load(Ordering::Acquire);
        if let Some(value) = Self::value_if_current(found) {
            return value;
        }
        count_generations();
        let generation = GENERATION.load(Ordering::Relaxed);
        let made = Box::into_raw(Box::new(WithGeneration { generation, value: make() }));
        match self.0.compare_exchange(found, made, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: the box is leaked from here on.
            Ok(_) => unsafe { &(*made).value },
            // SAFETY: our box was never shared, and the winner's box is never freed.
            Err(winner) => unsafe {
                drop(Box::from_raw(made));
                &(*winner).value
            },
        }
    }

    #[inline]
    fn value_if_current(stored: *const WithGeneration<T>) -> Option<&'static T> {
        // SAFETY: the pointer is null or a leaked box, which is never freed.
        let stored = unsafe { stored.as_ref() }?;
        if stored.generation == GENERATION.load(Ordering::Relaxed) {
            Some(&stored.value)
        } else {
            None
        }
    }
}

/// Makes every forked child raise [`GENERATION`]. Racing threads may each install the handler,
/// which does no harm.
fn count_generations() {
    static IS_COUNTING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    if !IS_COUNTING.load(Ordering::Acquire) {
        // SAFETY: the handler is async-signal-safe, and the C library drops it if we are unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_COUNTING.store(true, Ordering::Release);
    }
}
