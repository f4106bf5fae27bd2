//! The primitives under the journal, in the shape that `loom` gives them.

use std::mem::MaybeUninit;
pub use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

#[repr(transparent)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<MaybeUninit<T>>);

impl<T> UnsafeCell<T> {
    pub fn with<R>(&self, read: impl FnOnce(*const MaybeUninit<T>) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut MaybeUninit<T>) -> R) -> R {
        write(self.0.get())
    }
}

/// Makes the cells valid. These are valid as they are; the model checker's are not.
pub fn prepare<T>(_cells: &mut [MaybeUninit<UnsafeCell<T>>]) {}
