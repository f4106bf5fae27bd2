//! Reads objects that belong to other libraries in the process, such as CPython and PyTorch.
//!
//! We have no types for those objects, only the byte offsets of their fields.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

use super::library::c_bytes;

/// A pointer to another library's object. `Option<ForeignObject>` has the layout of a C pointer
/// that may be null.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ForeignObject(NonNull<u8>);

impl ForeignObject {
    pub fn address(self) -> usize {
        self.0.addr().get()
    }

    /// Clears the flags that some pointers carry in their two lowest bits.
    #[inline]
    pub fn untagged(self) -> Option<Self> {
        NonNull::new(self.0.as_ptr().map_addr(|address| address & !3)).map(Self)
    }

    /// Reads the field at `offset`.
    ///
    /// # Safety
    /// The object is alive, and has a `T` at `offset` bytes from its start.
    #[inline]
    pub unsafe fn read<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the object is alive, and a valid `T` lies at this offset inside it.
        unsafe { self.0.add(offset).cast().read() }
    }

    /// Borrows the atomic counter at `offset`.
    ///
    /// # Safety
    /// The object lives for `'a`, and has a 32-bit atomic at `offset` bytes from its start.
    #[inline]
    pub unsafe fn atomic_u32<'a>(self, offset: usize) -> &'a AtomicU32 {
        // SAFETY: a 32-bit atomic lies at this offset, and lives for `'a`.
        unsafe { self.0.add(offset).cast().as_ref() }
    }

    /// Borrows the array at `offset`.
    ///
    /// # Safety
    /// The object has `len` values of `T` at `offset` bytes from its start, and they stay alive and
    /// unchanged for `'a`.
    #[inline]
    pub unsafe fn slice<'a, T>(self, offset: usize, len: usize) -> &'a [T] {
        // SAFETY: `len` values of `T` lie at this offset, and nothing changes them during `'a`.
        unsafe { std::slice::from_raw_parts(self.0.add(offset).cast().as_ptr(), len) }
    }
}

/// Copies a few bytes from any address. Returns `None` where a plain read would fault, and also
/// when the process has no descriptors to spare. This is slow, because each call makes a pipe.
pub fn checked_read<const N: usize>(address: usize) -> Option<[u8; N]> {
    // An empty pipe takes this many bytes without blocking.
    const { assert!(N <= libc::PIPE_BUF) };
    // `process_vm_readv` would need no descriptors, but seccomp filters often forbid it.
    let (mut reader, writer) = io::pipe().ok()?;
    // SAFETY: the kernel does the reading, and fails with EFAULT at a bad address.
    let copied =
        unsafe { libc::write(writer.as_raw_fd(), ptr::with_exposed_provenance(address), N) };
    if usize::try_from(copied) != Ok(N) {
        return None;
    }
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).ok()?;
    Some(bytes)
}

/// Reads the pointer at `address`, as [`checked_read`] does.
pub fn checked_pointer(address: usize) -> Option<usize> {
    checked_read(address).map(usize::from_ne_bytes)
}

/// The dynamic class of a C++ object, held as the address of its vtable.
#[derive(Clone, Copy, Debug)]
pub struct CppClass(NonZeroUsize);

impl CppClass {
    /// Returns the class of `object`.
    ///
    /// # Safety
    /// `object` is alive and has virtual methods, its class has run-time type information, and
    /// its library is never unloaded.
    #[inline]
    pub unsafe fn of(object: ForeignObject) -> Self {
        // SAFETY: the first word of a live object with virtual methods points to its vtable.
        Self(unsafe { object.read(0) })
    }

    /// Returns the class of `object`, if the pointers that [`Self::mangled_name`] follows lead from
    /// there to a name. This cannot fault, whatever `object` is.
    pub fn checked(object: usize) -> Option<Self> {
        let vtable = checked_pointer(object)?;
        let type_info = checked_pointer(vtable.wrapping_sub(8))?;
        let [first] = checked_read(checked_pointer(type_info.wrapping_add(8))?)?;
        if first.is_ascii_graphic() { NonZeroUsize::new(vtable).map(Self) } else { None }
    }

    pub fn mangled_name(self) -> &'static [u8] {
        let vtable = ptr::with_exposed_provenance::<ForeignObject>(self.0.get());
        // SAFETY: the word before a vtable points to the class's `type_info`, whose second word
        // points to the name. The library that holds them is never unloaded.
        let name = unsafe { c_bytes(vtable.sub(1).read().read(8)) };
        // The compiler puts a star before the name of a class that is private to its file.
        name.strip_prefix(b"*").unwrap_or(name)
    }
}
