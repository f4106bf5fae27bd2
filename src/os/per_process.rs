//! Global state that a forked child does not inherit.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Like `OnceLock`, but a fork handler can empty it: the child has none of
/// the parent's threads, so it must not touch their locks and queues.
pub struct PerProcess<T: 'static>(AtomicPtr<T>, PhantomData<&'static T>);

impl<T: Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or a leaked box, which is never freed.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    /// Racing threads may each call `make`; all get the one value that won.
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &'static T {
        if let Some(value) = self.get() {
            return value;
        }
        let made = Box::into_raw(Box::new(make()));
        match self.0.compare_exchange(ptr::null_mut(), made, Ordering::AcqRel, Ordering::Acquire) {
            // SAFETY: the box is leaked from here on.
            Ok(_) => unsafe { &*made },
            // SAFETY: ours was never shared, and the winner's is leaked.
            Err(winner) => unsafe {
                drop(Box::from_raw(made));
                &*winner
            },
        }
    }

    /// Leaks the value. Async-signal-safe.
    pub fn forget(&self) {
        self.0.store(ptr::null_mut(), Ordering::Release);
    }
}

/// Has `handler`, which must be async-signal-safe, run in every forked child.
pub fn on_fork(handler: extern "C" fn()) {
    // SAFETY: our library is never unloaded, so the handler stays valid.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Has `handler` run at `exit`, before all that was registered earlier.
pub fn on_exit(handler: extern "C" fn()) {
    // SAFETY: as in `on_fork`.
    unsafe { libc::atexit(handler) };
}
