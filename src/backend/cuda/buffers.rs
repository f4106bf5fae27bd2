//! CUPTI's two buffer callbacks.
#![allow(unsafe_code)]

use super::CUPTI;
use super::cupti::{Handle, Version};
use super::decode::Decoder;
use crate::backend::lender::{Lender, hand_over};
use crate::os::per_process::PerProcess;
use crate::os::{self, library};

pub static LENDER: PerProcess<Lender<Decoder>> = PerProcess::empty();

/// # Safety
/// Only CUPTI calls this, with pointers to write to.
pub unsafe extern "C" fn on_request(
    buffer: *mut *mut u8,
    size: *mut usize,
    max_records: *mut usize,
) {
    let may_refuse = CUPTI.get().is_some_and(|cupti| cupti.version >= Version::CUDA_12_9);
    let lent = os::contain(None, || LENDER.get_or_init(Lender::default).lend(may_refuse));
    // SAFETY: the caller's promise.
    unsafe {
        hand_over(lent, buffer, size);
        max_records.write(0);
    }
}

/// # Safety
/// Only CUPTI calls this, with a buffer that it is done with.
pub unsafe extern "C" fn on_complete(_: Handle, _: u32, address: *mut u8, _: usize, valid: usize) {
    let (Some(cupti), Some(lender)) = (CUPTI.get(), LENDER.get()) else { return };
    // SAFETY: the caller's promise; and the address that the decoder follows is a kernel's name.
    unsafe {
        lender.take_back(
            address,
            valid,
            |buffer, offsets| cupti.record_offsets(buffer, offsets),
            |decoder, record, out| decoder.decode(record, |name| library::string_at(name), out),
        );
    }
}
