//! Finds out, with no lock, whether a module that a thread has cached is still loaded.
//!
//! A program that unloads a library often gets the next one at the same address. From 2.35, glibc
//! can say which module holds an address without a lock, so each walk asks it. With an older C
//! library, the worker looks for unloads on each tick, and the threads then empty their caches.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::os::library::Library;
use crate::os::loaded_object::{self, LoadedObject};

/// Every page has at least this many bytes.
const MIN_PAGE_BYTES: usize = 4096;

/// glibc's `struct dl_find_object`.
#[derive(Default)]
#[repr(C)]
struct FoundObject {
    flags: u64,
    start: usize,
    end: usize,
    link_map: usize,
    eh_frame_index: usize,
    reserved: [u64; 7],
}

/// Our view of the dynamic loader.
pub struct Loader {
    /// `_dl_find_object`, if the C library has it.
    find_object: Option<unsafe extern "C" fn(usize, *mut FoundObject) -> c_int>,
    /// How many unloads the worker has seen. This stays 0 if there is `find_object`.
    unloads: AtomicU64,
}

/// What tells a loaded module from another that takes its place.
#[derive(Clone, Copy)]
pub struct Fingerprint {
    /// Where the module starts and ends, and where its `.eh_frame_hdr` is.
    layout: [usize; 3],
    /// The address and the value of the start of its build id, if that is in its first page.
    build_id: Option<(usize, [u8; 8])>,
}

impl Loader {
    /// This takes the loader's lock.
    pub fn find() -> Self {
        // SAFETY: the field has the function's type.
        let find_object = unsafe { Library::program().function("_dl_find_object") }.ok();
        Self { find_object, unloads: AtomicU64::new(0) }
    }

    /// The worker calls this on each tick.
    pub fn look_for_unloads(&self) {
        if self.find_object.is_none() {
            self.unloads.store(loaded_object::unload_count(), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn unloads(&self) -> u64 {
        self.unloads.load(Ordering::Relaxed)
    }

    /// Returns the fingerprint of `object`, which holds `address`, if one can be checked later.
    pub fn fingerprint(&self, address: usize, object: &LoadedObject<'_>) -> Option<Fingerprint> {
        let layout @ [start, ..] = self.layout_at(address)?;
        let build_id =
            object.build_id().first_chunk().map(|id| (id.as_ptr().expose_provenance(), *id));
        let is_in_first_page =
            |&(at, id): &(usize, [u8; 8])| at + id.len() <= start + MIN_PAGE_BYTES;
        Some(Fingerprint { layout, build_id: build_id.filter(is_in_first_page) })
    }

    /// Returns whether the module with this fingerprint holds `return_address`, which is on the
    /// calling thread's stack.
    #[inline]
    pub fn is_loaded(&self, fingerprint: &Fingerprint, return_address: usize) -> bool {
        self.layout_at(return_address - 1) == Some(fingerprint.layout)
            && fingerprint.build_id.is_none_or(|(at, id)| {
                // SAFETY: a module starts where the old one did, so this address is in the page
                // that holds its headers. It stays loaded, since this thread is running its code.
                id == unsafe { ptr::with_exposed_provenance::<[u8; 8]>(at).read() }
            })
    }

    #[inline]
    fn layout_at(&self, address: usize) -> Option<[usize; 3]> {
        let mut found = FoundObject::default();
        // SAFETY: the function only compares the address, and fills in the struct.
        let status = unsafe { self.find_object?(address, &mut found) };
        if status == 0 { Some([found.start, found.end, found.eh_frame_index]) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::tracer::annotate::native::{OwnFrames, stack};

    #[test]
    fn on_an_older_c_library_the_caches_start_over_once_an_unload_is_seen() {
        let loader = Loader { find_object: None, unloads: AtomicU64::new(0) };
        let unload = || {
            // SAFETY: this part of the C library has no initializer.
            drop(unsafe { libloading::Library::new("libBrokenLocale.so.1") }.unwrap());
            loader.look_for_unloads();
        };
        // The compiler must not copy the loop's body, which would give a round a stack of its own.
        let rounds: &[&dyn Fn()] = &[&|| {}, &|| {}, &unload];
        let mut stacks = Vec::new();
        for before in std::hint::black_box(rounds) {
            before();
            stacks.push(stack(&loader, OwnFrames::Below(0)).unwrap());
        }
        assert!(Arc::ptr_eq(&stacks[0], &stacks[1]) && !Arc::ptr_eq(&stacks[1], &stacks[2]));
        assert!(stacks[1].frames().eq(stacks[2].frames()));
    }
}
