//! A value that threads take turns with. Unlike with a `Mutex`, the wait for a turn can be bounded.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::os::lock;

pub struct Turns<T> {
    value: Mutex<Option<Box<T>>>,
    returned: Condvar,
}

pub struct Turn<'a, T> {
    turns: &'a Turns<T>,
    value: Option<Box<T>>,
}

impl<T> Turns<T> {
    /// Nobody gets a turn before [`Self::fill`].
    pub fn empty() -> Self {
        Self { value: Mutex::new(None), returned: Condvar::new() }
    }

    pub fn fill(&self, value: T) {
        drop(Turn { turns: self, value: Some(Box::new(value)) });
    }

    pub fn take(&self, patience: Duration) -> Option<Turn<'_, T>> {
        let waited = self.returned.wait_timeout_while(lock(&self.value), patience, |v| v.is_none());
        let value = waited.unwrap_or_else(PoisonError::into_inner).0.take()?;
        Some(Turn { turns: self, value: Some(value) })
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only drop gives the value back")
    }
}

impl<T> DerefMut for Turn<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only drop gives the value back")
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        *lock(&self.turns.value) = self.value.take();
        self.turns.returned.notify_all();
    }
}
