//! Allocates CUPTI's table of callbacks beforehand, and has CUPTI's `calloc` return it.
//!
//! This works with any build, and leaves only a few instructions in which a thread can crash.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use crate::os::redirect::ImportSlot;

type Calloc = unsafe extern "C" fn(usize, usize) -> *mut c_void;

/// The table has an entry for each callback. CUPTI 12.9 has 1,350 of them, and 13.5 has 1,527.
const ENTRY_BYTES: usize = 4;
const ENTRY_COUNTS: RangeInclusive<usize> = 1024..=4096;

/// The address of the `calloc` that CUPTI calls without us.
static CUPTIS_CALLOC: AtomicUsize = AtomicUsize::new(0);
/// CUPTI 13 allocates two tables of one size: the subscriber's own, and then the one that matters.
/// These blocks are from that `calloc`, so CUPTI can free them as its own. A block that CUPTI does
/// not take waits here for the next subscription.
static READY_TABLES: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

thread_local! {
    /// Only the subscribing thread takes ready tables, so it needs no atomic exchange. An exchange
    /// would show CUPTI's mark to the other cores at once, ahead of the table's address.
    static IS_SUBSCRIBING: Cell<bool> = const { Cell::new(false) };
}

/// Calls `subscribe` with the table allocated already.
pub fn with_ready_table<T>(code_in_cupti: usize, subscribe: impl FnOnce() -> T) -> T {
    // SAFETY: we have loaded CUPTI, and never unload it.
    let Some(slot) = (unsafe { ImportSlot::find(code_in_cupti, c"calloc") }) else {
        return subscribe();
    };
    let ours = calloc_for_cupti as Calloc as usize;
    // A child that was forked during a subscription still has our function in the slot.
    if slot.target() == ours {
        return subscribe();
    }
    for table in READY_TABLES.iter().filter(|table| table.load(Relaxed).is_null()) {
        // SAFETY: the slot leads to `calloc`. Calling through it also makes the loader bind it.
        let block = unsafe { call_calloc(slot.target(), *ENTRY_COUNTS.end(), ENTRY_BYTES) };
        table.store(block, Relaxed);
    }
    let theirs = slot.target();
    CUPTIS_CALLOC.store(theirs, SeqCst);
    // SAFETY: both functions are a `calloc`, and neither libc nor this library is ever unloaded.
    // If the slot cannot be changed, subscribing is only as risky as it is for any other tool.
    let _ = unsafe { slot.set_target(ours) };
    IS_SUBSCRIBING.set(true);
    let result = subscribe();
    IS_SUBSCRIBING.set(false);
    if slot.target() == ours {
        // SAFETY: the slot holds our function, and gets back the `calloc` that it had.
        let _ = unsafe { slot.set_target(theirs) };
    }
    result
}

unsafe extern "C" fn calloc_for_cupti(count: usize, size: usize) -> *mut c_void {
    if size == ENTRY_BYTES && ENTRY_COUNTS.contains(&count) && IS_SUBSCRIBING.get() {
        for table in &READY_TABLES {
            let block = table.load(Relaxed);
            if !block.is_null() {
                table.store(ptr::null_mut(), Relaxed);
                return block;
            }
        }
    }
    // SAFETY: the address of CUPTI's `calloc` was stored before the slot led here.
    unsafe { call_calloc(CUPTIS_CALLOC.load(SeqCst), count, size) }
}

/// # Safety
/// `address` is that of a `calloc`.
unsafe fn call_calloc(address: usize, count: usize, size: usize) -> *mut c_void {
    // SAFETY: a `calloc` has this signature, and takes any sizes.
    unsafe {
        mem::transmute::<*const (), Calloc>(ptr::with_exposed_provenance(address))(count, size)
    }
}
