//! The atomics and cells that the journal is built on.
//!
//! They have the same interface as those of `loom`, so that the model checker can swap in its own.

use std::arch::asm;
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

/// Initializes the cells. These need no initialization, but the model checker's do.
pub fn prepare<T>(_cells: &mut [MaybeUninit<UnsafeCell<T>>]) {}

/// Starts bringing the cache lines of `*place` to this core. The address need not be valid.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch_for_writing<T>(place: *const T) {
    const LINE: usize = 64;
    // The compiler unrolls this loop, which it does not do for a chain of iterators.
    for line in 0..size_of::<T>().div_ceil(LINE) + 1 {
        let address = place.addr().wrapping_add((line * LINE).min(size_of::<T>() - 1));
        // SAFETY: a prefetch is a hint, which neither faults nor changes memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}
