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

/// Asks for the two cache lines at `address`, to write to them. Any address will do.
#[inline]
#[allow(unsafe_code, unused_variables)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and cannot fault.
    unsafe {
        std::arch::asm!(
            "prefetchw [{0}]",
            "prefetchw [{0} + 64]",
            in(reg) address,
            options(readonly, nostack, preserves_flags),
        );
    }
}
