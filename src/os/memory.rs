//! Objects of other libraries in the process, which we know only by their layout.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

use super::library::c_bytes;

/// The address of such an object. `Option<Foreign>` is a pointer that may be null.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Foreign(NonNull<u8>);

impl Foreign {
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    /// Without the flags that some pointers carry in their two lowest bits.
    #[inline]
    pub fn untagged(self) -> Option<Self> {
        NonNull::new(self.0.as_ptr().map_addr(|address| address & !3)).map(Self)
    }

    /// # Safety
    /// The object is alive, and has a `T` this many bytes from its start.
    #[inline]
    pub unsafe fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(offset).cast().read() }
    }

    /// # Safety
    /// The object lives for `'a`, and has such an atomic this many bytes from its start.
    #[inline]
    pub unsafe fn atomic_u32<'a>(self, offset: usize) -> &'a AtomicU32 {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(offset).cast().as_ref() }
    }

    /// # Safety
    /// The object has `len` of `T` this many bytes from its start, unchanged for `'a`.
    #[inline]
    pub unsafe fn slice<'a, T>(self, offset: usize, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.0.add(offset).cast().as_ptr(), len) }
    }
}

/// The class of a C++ object, by its table of methods.
#[derive(Clone, Copy, Debug)]
pub struct Class(usize);

impl Class {
    /// # Safety
    /// `object` is alive and has virtual methods, and its library is never unloaded.
    #[inline]
    pub unsafe fn of(object: Foreign) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { object.read::<*const u8>(0) }.expose_provenance())
    }

    pub fn mangled_name(self) -> &'static [u8] {
        let methods = ptr::with_exposed_provenance::<Foreign>(self.0);
        // SAFETY: just before the table is its `type_info`, whose second word is the name.
        let name = unsafe { c_bytes(methods.sub(1).read().read(8)) };
        // The compiler marks a class that is private to its file.
        name.strip_prefix(b"*").unwrap_or(name)
    }
}
