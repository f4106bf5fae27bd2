//! A mutex whose wait can be given a time limit, which that of `std::sync::Mutex` cannot.
//!
//! `parking_lot` has such a mutex, but all its waiters go through one global table, which has locks
//! of its own. A child that was forked while another thread held one of those would hang, even on a
//! mutex that the child had made itself. This mutex keeps all its state inside it.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::os::lock;

/// Guards a value by moving it into the guard, so the inner mutex is only ever held for a moment.
pub struct TimedMutex<T> {
    /// This is `None` while a guard has the value, and before [`Self::fill`].
    value: Mutex<Option<Box<T>>>,
    returned: Condvar,
}

/// Holds the value of a [`TimedMutex`], and gives it back when dropped.
pub struct TimedMutexGuard<'a, T> {
    mutex: &'a TimedMutex<T>,
    value: Option<Box<T>>,
}

impl<T> TimedMutex<T> {
    /// Makes a mutex that nobody can lock until [`Self::fill`] gives it a value.
    pub fn empty() -> Self {
        Self { value: Mutex::new(None), returned: Condvar::new() }
    }

    pub fn fill(&self, value: T) {
        drop(TimedMutexGuard { mutex: self, value: Some(Box::new(value)) });
    }

    /// Locks the mutex, or returns `None` if it does not become free within `timeout`.
    pub fn try_lock_for(&self, timeout: Duration) -> Option<TimedMutexGuard<'_, T>> {
        let waited =
            self.returned.wait_timeout_while(lock(&self.value), timeout, |value| value.is_none());
        let value = waited.unwrap_or_else(PoisonError::into_inner).0.take()?;
        Some(TimedMutexGuard { mutex: self, value: Some(value) })
    }
}

impl<T> Deref for TimedMutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only drop gives the value back")
    }
}

impl<T> DerefMut for TimedMutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only drop gives the value back")
    }
}

impl<T> Drop for TimedMutexGuard<'_, T> {
    fn drop(&mut self) {
        *lock(&self.mutex.value) = self.value.take();
        self.mutex.returned.notify_all();
    }
}
