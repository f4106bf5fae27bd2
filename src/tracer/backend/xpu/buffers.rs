//! PTI's one pair of buffer callbacks, shared with another tool.
//!
//! PTI hands a buffer to whichever callback it has at the time, and `torch.profiler` crashes on one
//! that it did not lend. So PTI only ever gets ours, which return each buffer to its lender.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{mem, ptr};

use super::PTI;
use super::decode::Decoder;
use super::pti::{BufferCompleted, BufferRequested};
use crate::os::per_process::PerProcess;
use crate::os::{self, library};
use crate::tracer::backend::lender::{Lender, hand_over};
use crate::tracer::backend::pool::Size;

pub static LENDER: PerProcess<Lender<Decoder>> = PerProcess::empty();

static DO_WE_LEND: AtomicBool = AtomicBool::new(false);
static OTHERS_REQUEST: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static OTHERS_COMPLETE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

pub fn set_others_callbacks(request: BufferRequested, complete: BufferCompleted) {
    OTHERS_COMPLETE.store(complete as *mut c_void, Ordering::SeqCst);
    OTHERS_REQUEST.store(request as *mut c_void, Ordering::SeqCst);
}

/// Chooses who is asked for new buffers: we, or the other tool.
pub fn set_lending(do_we_lend: bool) {
    DO_WE_LEND.store(do_we_lend, Ordering::SeqCst);
}

/// # Safety
/// Only PTI calls this, with pointers to write to.
pub unsafe extern "C" fn on_request(buffer: *mut *mut u8, size: *mut usize) {
    let others = OTHERS_REQUEST.load(Ordering::SeqCst);
    if !others.is_null() && !DO_WE_LEND.load(Ordering::SeqCst) {
        // SAFETY: it is the callback that the other tool gave for this.
        return unsafe { mem::transmute::<*mut c_void, BufferRequested>(others)(buffer, size) };
    }
    // PTI does not survive a refusal.
    let lent = os::contain(None, || LENDER.get_or_init(Lender::default).lend(Size::Small, false));
    // SAFETY: the caller's promise.
    unsafe { hand_over(lent, buffer, size) };
}

/// # Safety
/// Only PTI calls this, with a buffer that it is done with.
pub unsafe extern "C" fn on_complete(address: *mut u8, size: usize, valid: usize) {
    let others = OTHERS_COMPLETE.load(Ordering::SeqCst);
    match LENDER.get().filter(|lender| lender.has_lent(address)) {
        // SAFETY: the caller's promise; and the addresses that the decoder follows are names.
        Some(lender) => unsafe {
            lender.take_back(
                address,
                valid,
                |buffer, offsets| PTI.get().is_some_and(|pti| pti.record_offsets(buffer, offsets)),
                |decoder, record, out| decoder.decode(record, |name| library::string_at(name), out),
            );
        },
        None if others.is_null() => {}
        // SAFETY: it is the callback that the other tool gave for this, and the buffer is its own.
        None => unsafe {
            mem::transmute::<*mut c_void, BufferCompleted>(others)(address, size, valid);
        },
    }
}
