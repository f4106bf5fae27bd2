//! CUPTI's two buffer callbacks, for a sole client and for one that shares it.
#![allow(unsafe_code)]

use std::cell::Cell;

use super::CUPTI;
use super::cupti::{Cupti, Handle, Version};
use super::decode::Decoder;
use super::layout::{Layouts, WHOLE_RECORDS};
use super::sharing::{self, BufferInfo};
use crate::activity::{MILLISECOND, Nanos};
use crate::backend::lender::{Lender, hand_over};
use crate::backend::pool::Size;
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, library};

pub static LENDER: PerProcess<Lender<Decoder>> = PerProcess::empty();

/// Each full buffer wakes CUPTI's own thread, which gets in the way of the launch that filled it.
/// So a thread that needs one buffer after another gets a large one.
fn size_for_thread() -> Size {
    const QUICK_SUCCESSION: Nanos = 5 * MILLISECOND;
    thread_local!(static LAST_REQUEST: Cell<Nanos> = const { Cell::new(0) });
    let now = clock::now();
    if now - LAST_REQUEST.replace(now) < QUICK_SUCCESSION { Size::Large } else { Size::Small }
}

/// # Safety
/// Only CUPTI calls this, with pointers to write to.
pub unsafe extern "C" fn on_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
) {
    let may_refuse = CUPTI.get().is_some_and(|cupti| cupti.version >= Version::CUDA_12_9);
    let lent = os::contain(None, || {
        LENDER.get_or_init(Lender::default).lend(size_for_thread(), may_refuse)
    });
    // SAFETY: the caller's promise.
    unsafe {
        hand_over(lent, buffer, size);
        max_records.write(0);
    }
}

/// # Safety
/// As [`on_request`].
pub unsafe extern "C" fn on_shared_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
    _: Handle,
) {
    // SAFETY: the caller's promise.
    unsafe { on_request(buffer, size, max_records) }
}

/// # Safety
/// Only CUPTI calls this, with a buffer that it is done with.
pub unsafe extern "C" fn on_complete(_: Handle, _: u32, address: *mut u8, _: usize, valid: usize) {
    // SAFETY: the caller's promise.
    unsafe { take_back(address, valid, &WHOLE_RECORDS, Cupti::record_offsets) }
}

/// # Safety
/// Only CUPTI calls this, with a buffer that it is done with and what it says of it.
pub unsafe extern "C" fn on_shared_complete(
    address: *mut u8,
    _: usize,
    valid: usize,
    info: *const BufferInfo,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let layouts = info.as_ref().map_or(Layouts::EMPTY, |info| info.layouts());
        take_back(address, valid, &layouts, sharing::record_offsets);
    }
}

/// # Safety
/// CUPTI is done with the buffer, whose records have these `layouts`.
unsafe fn take_back(
    address: *mut u8,
    valid: usize,
    layouts: &Layouts,
    find_records: fn(&Cupti, &mut [u8], &mut Vec<usize>) -> bool,
) {
    let (Some(cupti), Some(lender)) = (CUPTI.get(), LENDER.get()) else { return };
    // SAFETY: the caller's promise; and the address that the decoder follows is a kernel's name.
    unsafe {
        lender.take_back(
            address,
            valid,
            |buffer, offsets| find_records(cupti, buffer, offsets),
            |decoder, record, out| {
                decoder.decode(record, layouts, |name| library::string_at(name), out)
            },
        );
    }
}
