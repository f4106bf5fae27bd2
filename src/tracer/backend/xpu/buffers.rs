//! Shares PTI's one pair of buffer callbacks between gpufetto and another tool.
//!
//! PTI returns a buffer to whichever callback is set at the time, and `torch.profiler` crashes on a
//! buffer that it did not allocate. So PTI only ever gets our callbacks, and they return each
//! buffer to the tool that it came from.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::{mem, ptr};

use super::PTI;
use super::decode::Decoder;
use super::pti::{BufferCompleted, BufferRequested};
use crate::os::per_process::PerProcess;
use crate::os::{self, library};
use crate::tracer::backend::lender::{BufferLender, hand_over};
use crate::tracer::backend::pool::BufferSize;

pub static LENDER: PerProcess<BufferLender<Decoder>> = PerProcess::empty();

static USES_OUR_BUFFERS: AtomicBool = AtomicBool::new(false);
static OTHER_TOOL_REQUEST: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
static OTHER_TOOL_COMPLETE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

pub fn set_other_tool_callbacks(request: BufferRequested, complete: BufferCompleted) {
    OTHER_TOOL_COMPLETE.store(complete as *mut c_void, Ordering::SeqCst);
    OTHER_TOOL_REQUEST.store(request as *mut c_void, Ordering::SeqCst);
}

/// Chooses whether new buffers come from our pool or from the other tool.
pub fn use_our_buffers(uses_our_buffers: bool) {
    USES_OUR_BUFFERS.store(uses_our_buffers, Ordering::SeqCst);
}

/// # Safety
/// `buffer` and `size` are valid for writes.
pub unsafe extern "C" fn on_request(buffer: *mut *mut u8, size: *mut usize) {
    let theirs = OTHER_TOOL_REQUEST.load(Ordering::SeqCst);
    if !theirs.is_null() && !USES_OUR_BUFFERS.load(Ordering::SeqCst) {
        // SAFETY: the pointer was stored from the other tool's callback of this type.
        return unsafe { mem::transmute::<*mut c_void, BufferRequested>(theirs)(buffer, size) };
    }
    // PTI crashes if it gets no buffer, so the request is never refused.
    let lent = os::catch_panic(None, || {
        LENDER.get_or_init(BufferLender::default).lend(BufferSize::Small, false)
    });
    // SAFETY: PTI passes pointers that are valid for writes.
    unsafe { hand_over(lent, buffer, size) };
}

/// # Safety
/// `address` is a buffer from [`on_request`] that PTI has finished writing to.
pub unsafe extern "C" fn on_complete(address: *mut u8, size: usize, valid: usize) {
    let theirs = OTHER_TOOL_COMPLETE.load(Ordering::SeqCst);
    match LENDER.get().filter(|lender| lender.has_lent(address)) {
        // SAFETY: PTI has finished with the buffer. The decoder follows only the addresses of
        // names, which are terminated strings that live until this callback returns.
        Some(lender) => unsafe {
            lender.take_back(
                address,
                valid,
                |buffer, offsets| PTI.get().is_some_and(|pti| pti.record_offsets(buffer, offsets)),
                |decoder, record, out| decoder.decode(record, |name| library::string_at(name), out),
            );
        },
        None if theirs.is_null() => {}
        // SAFETY: the pointer was stored from the other tool's callback of this type, and a buffer
        // that is not ours came from that tool.
        None => unsafe {
            mem::transmute::<*mut c_void, BufferCompleted>(theirs)(address, size, valid);
        },
    }
}
