//! The two callbacks through which CUPTI asks for a buffer and returns it. Each has one form for a
//! sole client, and one for a client that shares CUPTI.
//!
//! CUPTI asks for a buffer on the launching thread. That request locks the pool for a short time,
//! and allocates if the pool has no free buffer.
#![allow(unsafe_code)]

use super::cupti::{Cupti, Handle, Version};
use super::decode::Decoder;
use super::layout::{Layouts, WHOLE_RECORDS};
use super::sharing::{self, BufferInfo};
use super::{CUPTI, buffer_size};
use crate::os::per_process::PerProcess;
use crate::os::{self, clock, library};
use crate::tracer::backend::lender::{BufferLender, hand_over};

pub static LENDER: PerProcess<BufferLender<Decoder>> = PerProcess::empty();

/// Lends CUPTI a buffer, with no limit on the number of records in it.
///
/// # Safety
/// `buffer`, `size` and `max_records` are valid for writes.
pub unsafe extern "C" fn on_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
) {
    let may_refuse = CUPTI.get().is_some_and(|cupti| cupti.version >= Version::CUDA_12_9);
    let lent = os::catch_panic(None, || {
        let size = buffer_size::for_this_thread(clock::now());
        LENDER.get_or_init(BufferLender::default).lend(size, may_refuse)
    });
    // SAFETY: the three pointers are valid for writes.
    unsafe {
        hand_over(lent, buffer, size);
        max_records.write(0);
    }
}

/// Lends a buffer to a CUPTI that we share.
///
/// # Safety
/// `buffer`, `size` and `max_records` are valid for writes.
pub unsafe extern "C" fn on_shared_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
    _: Handle,
) {
    // SAFETY: the three pointers are valid for writes.
    unsafe { on_request(buffer, size, max_records) }
}

/// Takes back a buffer of whole records.
///
/// # Safety
/// CUPTI has filled the buffer and is done with it.
pub unsafe extern "C" fn on_complete(_: Handle, _: u32, address: *mut u8, _: usize, valid: usize) {
    // SAFETY: CUPTI is done with the buffer, and a sole client's records are whole.
    unsafe { take_back(address, valid, &WHOLE_RECORDS, Cupti::record_offsets) }
}

/// Takes back a buffer from a CUPTI that we share. Its records have only the fields that we chose.
///
/// # Safety
/// CUPTI has filled the buffer and is done with it. `info` is null, or is CUPTI's description of
/// it.
pub unsafe extern "C" fn on_shared_complete(
    address: *mut u8,
    _: usize,
    valid: usize,
    info: *const BufferInfo,
) {
    // SAFETY: CUPTI is done with the buffer, and `info` is null or gives the layouts of its
    // records.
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
    // SAFETY: CUPTI is done with the buffer. The only address that the decoder follows is that of a
    // kernel's name, which lives until this callback returns.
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
